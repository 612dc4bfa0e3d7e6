"""A causal fixed-point solver, and gradients through its solution."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ..context import Activations


class Iterate(NamedTuple):
    step: jax.Array
    z: Activations
    image: Activations  # f of the previous z.
    residual: Activations
    done: Bool[Array, "batch time 1"]


def solve(
    f: Callable[[jax.Array], jax.Array],
    start: jax.Array,
    most_steps: int,
    tolerance: float,
    reverse: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Finds z = f(z) on [batch, time, width] by Anderson acceleration with one past iterate.

    Each token has its own mixing weight, and stops once it and all that it depends on have
    converged: the tokens before it, or with `reverse` those after it. So no token's result
    depends on a later one, even through the number of iterations.
    """

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return (a * b).sum(-1, keepdims=True)

    def iterate(state: Iterate) -> Iterate:
        step, z, last_image, last_residual, done = state
        image = f(z)
        residual = image - z
        close = dot(residual, residual) <= tolerance**2 * dot(image, image)
        done |= lax.cummin((close | done).astype(jnp.int8), 1, reverse=reverse) > 0
        change = residual - last_residual
        mix = dot(change, residual) / (dot(change, change) + 1e-30)
        mix = jnp.where(step > 0, jnp.clip(mix, -1, 1), 0)
        z = jnp.where(done, z, image - mix * (image - last_image))
        return Iterate(step + 1, z, image, residual, done)

    nothing_done = jnp.zeros_like(start[..., :1], bool)
    first = Iterate(jnp.int32(0), start, start, jnp.zeros_like(start), nothing_done)
    last = lax.while_loop(lambda s: (s.step < most_steps) & ~s.done.all(), iterate, first)
    return last.z, last.step


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def implicit_gradient(pull_back: Any, z: jax.Array, most_steps: int, tolerance: float) -> jax.Array:
    """Returns z. Its gradient g becomes the u that solves u = g + Jᵀu; `pull_back` applies Jᵀ."""
    return z


def _forward(pull_back: Any, z: jax.Array, *_: Any) -> tuple[jax.Array, Any]:
    return z, pull_back


def _backward(most_steps: int, tolerance: float, pull_back: Any, g: jax.Array) -> tuple[None, Any]:
    return None, solve(lambda u: g + pull_back(u)[0], g, most_steps, tolerance, reverse=True)[0]


implicit_gradient.defvjp(_forward, _backward)
