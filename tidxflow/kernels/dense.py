"""A block's dense operations, with gradients in fewer passes and launches than autodiff's."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .backends import platform

Signal = Float[Array, "batch time channels"]
Channels = Float[Array, " channels"]
Taps = tuple[Channels, ...]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def product(
    x: Float[Array, "*rows inputs"],
    matrix: Float[Array, "inputs outputs"],
    result_type: jnp.dtype | None = None,
) -> Float[Array, "*rows outputs"]:
    """x·matrix. All three products take the type of `x`; the matrix's gradient is float32."""
    return _product_forward(x, matrix, result_type)[0]


def _product_forward(
    x: jax.Array, matrix: jax.Array, result_type: jnp.dtype | None
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    rows, rounded = x.reshape(-1, x.shape[-1]), matrix.astype(x.dtype)
    y = jnp.matmul(rows, rounded, preferred_element_type=result_type)
    return y.reshape(*x.shape[:-1], -1), (rows, rounded)


def _product_backward(
    _: jnp.dtype | None, saved: tuple[jax.Array, jax.Array], d_y: jax.Array
) -> tuple[jax.Array, jax.Array]:
    rows, matrix = saved
    d_rows = d_y.reshape(len(rows), -1).astype(rows.dtype)
    if platform() != "cpu":  # Or XLA makes it again for each product.
        d_rows = lax.optimization_barrier(d_rows)
    d_matrix = jnp.einsum("ni,no->io", rows, d_rows, preferred_element_type=jnp.float32)
    return jnp.einsum("no,io->ni", d_rows, matrix).reshape(*d_y.shape[:-1], -1), d_matrix


product.defvjp(_product_forward, _product_backward)


def _windows(x: Signal, count: int, ahead: bool) -> list[Signal]:
    """For each tap, `x` moved back in time (or `ahead`) by that tap's lag, with zeros beyond."""
    reach, length = count - 1, x.shape[1]
    padded = jnp.pad(x, ((0, 0), (0, reach) if ahead else (reach, 0), (0, 0)))
    return [padded[:, i : i + length] for i in range(count)][:: -1 if ahead else 1]


def _weigh(taps: Taps, windows: list[Signal]) -> Signal:
    terms = zip(taps, windows, strict=True)
    return functools.reduce(jnp.add, (tap.astype(x.dtype) * x for tap, x in terms))


def _column_sums(terms: list[Signal]) -> list[Channels]:
    terms = [term.astype(jnp.float32) for term in terms]
    if platform() == "cpu":
        return [term.sum((0, 1)) for term in terms]
    zeros = [jnp.float32(0)] * len(terms)  # One launch for all of them.
    return lax.reduce(terms, zeros, lambda xs, ys: jax.tree.map(jnp.add, xs, ys), (0, 1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def convolve(x: Signal, scale: Channels, shift: Channels, taps: Taps, dtype: jnp.dtype) -> Signal:
    """The depthwise causal convolution of x·scale + shift. The last tap is on the current token."""
    return _weigh(taps, _windows((x * scale + shift).astype(dtype), len(taps), False))


def _convolve_backward(
    dtype: jnp.dtype, saved: tuple[Signal, Channels, Channels, Taps], d_y: Signal
) -> tuple[Signal, Channels, Channels, Taps]:
    """Shifts the gradient once for all results, where autodiff pads it once for each tap."""
    x, scale, shift, taps = saved
    windows, u = _windows(d_y, len(taps), True), x * scale + shift
    d_u = _weigh(taps, windows)
    d_scale, d_shift, *d_taps = _column_sums([d_u * x, d_u, *(u * window for window in windows)])
    return (d_u * scale).astype(x.dtype), d_scale, d_shift, tuple(d_taps)


convolve.defvjp(lambda *args: (convolve(*args), args[:4]), _convolve_backward)


def _turn(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    # Each half is broadcast over both results: a concatenation or a reversal is slower on a CPU.
    halves = x.reshape(*x.shape[:-1], 2, -1)
    from_first, from_second = jnp.stack([cos, sin], -2), jnp.stack([-sin, cos], -2)
    turned = halves[..., :1, :] * from_first + halves[..., 1:, :] * from_second
    return turned.reshape(x.shape).astype(x.dtype)


@jax.custom_vjp
def rotate_halves(
    x: Float[Array, "*rows time size"],
    cos: Float[Array, "time pairs"],
    sin: Float[Array, "time pairs"],
) -> Float[Array, "*rows time size"]:
    """Multiplies (first half + i·second half) by (cos + i·sin), which get no gradient."""
    return _turn(x, cos, sin)


rotate_halves.defvjp(
    lambda x, cos, sin: (_turn(x, cos, sin), (cos, sin)),
    lambda saved, d_y: (_turn(d_y, saved[0], -saved[1]), None, None),
)
