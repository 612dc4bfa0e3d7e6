"""The depthwise causal convolution, with its cache."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..kernels.dense import Signal, convolve
from .context import Context
from .norms import scale_and_shift
from .tensors import Weights

Past = Float[Array, "batch reach channels"]


def causal_conv(
    taps: jax.Array,
    x: Signal,
    past: Past | None,
    dtype: jnp.dtype,
    context: Context,
    norm: Weights | None = None,
) -> tuple[Signal, Past | None]:
    """The last tap is on the current token. `norm` scales and shifts `x` first, in one pass."""
    ones, length = jnp.ones(x.shape[-1]), x.shape[1]
    affine = {"scale": ones, "shift": 0 * ones} | (norm or {})
    if (positions := context.positions) is not None:
        u, lags = scale_and_shift(affine, x).astype(dtype), enumerate(taps.astype(dtype)[::-1])
        terms = (
            tap * jnp.where(positions[..., None] >= lag, jnp.roll(u, lag, 1), 0)
            for lag, tap in lags
        )
        return functools.reduce(jnp.add, terms), None
    if past is None:
        return convolve(x, affine["scale"], affine["shift"], tuple(taps), dtype), None
    joined = jnp.concatenate([past, scale_and_shift(affine, x).astype(dtype)], 1)
    return causal_conv(taps, joined, None, dtype, context)[0][:, -length:], joined[:, length:]
