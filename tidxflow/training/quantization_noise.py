"""Noise on the weights of the size that a quantised export's rounding will have.

A model that trains on such weights learns to depend less on their exact values (Défossez et al.
2021, arXiv 2104.09987).
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ..inference.compression import BLOCK, LEVELS, is_compressible
from ..models import Params, Tensor


def _noise(value: jax.Array, kind: str, key: jax.Array) -> jax.Array:
    """Uniform within half a quantisation step, which each block of values has its own of."""
    blocks = jnp.pad(value.ravel(), (0, -value.size % BLOCK)).reshape(-1, BLOCK)
    steps = jnp.abs(blocks).max(1, keepdims=True) / LEVELS[kind]
    noise = steps * jax.random.uniform(key, blocks.shape, value.dtype, -0.5, 0.5)
    return noise.ravel()[: value.size].reshape(value.shape)


def with_quantization_noise(
    params: Params, tensors: Mapping[str, Tensor], kind: str, key: jax.Array
) -> Params:
    """Adds noise to each stored tensor that an export rounds, so all loops see the same error."""
    names = sorted(name for name in params if is_compressible(tensors[name]))
    keys = jax.random.split(key, len(names))
    noisy = {
        name: params[name] + _noise(params[name], kind, own_key)
        for name, own_key in zip(names, keys, strict=True)
    }
    return params | noisy
