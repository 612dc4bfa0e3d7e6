"""What the attentions that take linear time share. docs/models.md derives them."""

import jax
import jax.numpy as jnp

from ...kernels.attention import Heads
from ...kernels.backends import pad_to
from ...options import option
from .attention import Attention

_CHUNK = 64


class FeatureOptions(Attention.Options):
    features: int = option(
        64, "Performer's random features, or Linformer's projected length.", least=1
    )


def causal_product(
    q: Heads, k: Heads, v: Heads, state: jax.Array | None
) -> tuple[Heads, jax.Array | None]:
    """y[i] = q[i]·(state + Σ_{j≤i} k[j]ᵀv[j]), linear in time."""
    length = q.shape[2]
    size = min(length, _CHUNK)
    q, k, v = (
        pad_to(x.astype(jnp.float32), 2, size).reshape(*x.shape[:2], -1, size, x.shape[-1])
        for x in (q, k, v)
    )
    sums = k.swapaxes(-1, -2) @ v
    first = jnp.zeros_like(sums[:, :, :1]) if state is None else state[:, :, None]
    before = jnp.cumsum(jnp.concatenate([first, sums], 2), 2)
    y = jnp.tril(q @ k.swapaxes(-1, -2)) @ v + q @ before[:, :, :-1]
    y = y.reshape(*y.shape[:2], -1, y.shape[-1])[:, :, :length]
    return y, None if state is None else before[:, :, -1]


def product_flops(length: int, keys: int, values: int) -> int:
    return 2 * min(length, _CHUNK) * (keys + values) + 4 * keys * values
