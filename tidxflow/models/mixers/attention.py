"""Causal softmax attention."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...errors import divisors
from ...kernels.attention import Heads, attention_weights, causal_attention, is_fused
from ...kernels.dense import rotate_halves
from ...options import option
from ...sharding import per_device
from ..context import Activations, Cache, Context
from ..norms import rms_normalise
from ..spec import BlockSpec
from ..tensors import Group, Weights, linear, linears, matrix, with_biases
from .base import MIXERS, Mixer, Product

ROTARY_BASE = 10_000.0
QKV = ("query", "key", "value")


class KeysAndValues(NamedTuple):
    keys: Heads
    values: Heads


def rotate(x: Heads, start: jax.Array | int, base: float = ROTARY_BASE) -> Heads:
    """Rotary positions, pairing the two halves of a head as GPT-NeoX does."""
    length, size = x.shape[2:]
    rates = base ** (-np.arange(0, size, 2) / size)
    # Constant tables where possible: XLA would compute them again for every row and head.
    xp = np if isinstance(start, int) else jnp
    angles = (start + xp.arange(length))[:, None] * rates
    return rotate_halves(x, jnp.float32(xp.cos(angles)), jnp.float32(xp.sin(angles)))


@MIXERS.register
class Attention(Mixer):
    """Multi-head softmax attention."""

    class Options(Mixer.Options):
        positions: str
        heads: int = option(4, "Attention heads.", least=1)
        kv_heads: int = option(
            0, "Heads of keys and values, each shared by a group of queries; 0 is all.", least=0
        )
        rotary_base: float = option(ROTARY_BASE, "Base of the rotary wavelengths.", above=1)
        qk_norm: bool = option(False, "RMS-normalise queries and keys.")
        attention_bias: bool = option(False, "Biases in attention.")

    config: Options
    applies_rotary = splits_by_head = cuts_at_examples = True

    @property
    def head_size(self) -> int:
        return self.config.width // self.config.heads

    @property
    def kv_heads(self) -> int:
        return self.config.kv_heads or self.config.heads

    def for_each_query(self, x: Heads) -> Heads:
        """Repeats each head of keys or values for its group."""
        return jnp.repeat(x, self.config.heads // self.kv_heads, 1)

    def groups(self) -> dict[str, Group]:
        width, biased = self.config.width, self.config.attention_bias
        qkv = dict.fromkeys(QKV, matrix(width, self.kv_heads * self.head_size))
        qkv["query"] = matrix(width, width)
        return {
            "input": Group(with_biases(qkv, biased), joined=True),
            "output": Group(with_biases({"out": self.output_matrix(width)}, biased), "outputs"),
        }

    def __call__(
        self, weights: Weights, x: Activations, cache: Cache, context: Context
    ) -> tuple[Activations, Cache]:
        q, k, v = (
            part.reshape(*x.shape[:2], -1, self.head_size).swapaxes(1, 2)
            for part in linears(weights, QKV, x)
        )
        if self.config.qk_norm:
            q, k = rms_normalise(q), rms_normalise(k)
        if self.config.positions == "rotary":
            q, k = (rotate(x, context.start, self.config.rotary_base) for x in (q, k))
        y, cache = self.attend(weights, q * self.head_size**-0.5, k, v, cache, context)
        return linear(weights, "out", y.swapaxes(1, 2).reshape(x.shape).astype(x.dtype)), cache

    def attend(
        self, weights: Weights, q: Heads, k: Heads, v: Heads, cache: Cache, context: Context
    ) -> tuple[Heads, Cache]:
        """`q` is already scaled."""
        if cache is None and not context.inspect and context.positions is None:
            kernel = functools.partial(causal_attention, backend=self.config.backend)
            k, v = self.for_each_query(k), self.for_each_query(v)
            return per_device(kernel, ("bctd",) * 3, "bctd", q, k, v), None
        if cache is not None:
            k = lax.dynamic_update_slice_in_dim(cache.keys, k, context.start, 2)
            v = lax.dynamic_update_slice_in_dim(cache.values, v, context.start, 2)
            cache = KeysAndValues(k, v)
        k, v = self.for_each_query(k), self.for_each_query(v)
        maps = attention_weights(q, k, context.start, context.positions)
        if context.inspect:
            context.aux["attention"] = maps
        return maps.astype(v.dtype) @ v, cache

    def init_cache(self, batch: int, length: int, dtype: jnp.dtype) -> Cache:
        zeros = jnp.zeros((batch, self.kv_heads, length, self.head_size), dtype)
        return KeysAndValues(zeros, zeros)

    def flops(self, length: int) -> int:
        return super().flops(length) + 4 * length * self.config.width

    def stored_scores(self, length: int, dtype: jnp.dtype) -> int:
        is_plain = type(self).attend is Attention.attend
        stores = is_plain and not is_fused(self.config.backend, dtype, self.head_size)
        return self.config.heads * length * stores

    def circuits(self, weights: Weights) -> dict[str, Product]:
        def by_head(reads: jax.Array, writes: jax.Array) -> Product:
            parts = (np.asarray(x).T.reshape(-1, self.head_size, len(x)) for x in (reads, writes.T))
            first, second = (np.repeat(x, self.config.heads // len(x), 0) for x in parts)
            return first.mT, second

        return {
            "QK": by_head(weights["query"], weights["key"].T),
            "OV": by_head(weights["value"], weights["out"]),
        }

    @classmethod
    def unused_options(cls, config: Options) -> dict[str, str]:
        return {} if config.positions == "rotary" else {"rotary_base": "model.positions=rotary"}

    @classmethod
    def config_problems(cls, config: Options, block: BlockSpec) -> Iterator[str]:
        width, heads = config.width, config.heads
        if width % heads:
            yield f"model.heads={heads} must divide model.width={width}: {divisors(width)}."
        if heads % (config.kv_heads or heads):
            yield f"model.kv_heads={config.kv_heads} must divide model.heads: {divisors(heads)}."
        if config.positions == "rotary" and width // heads % 2:
            yield "Rotary positions need an even head size; change model.width or model.heads."
