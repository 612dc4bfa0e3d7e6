"""Reads a batch of prompts of any lengths into a decoding cache, in one call to the device."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from ..kernels.execution import platform_of
from ..models import Context, LanguageModel, Params, with_parameters
from ..models.cache import SEGMENT_BATCH_AXIS
from ..models.context import Cache
from ..models.decoding import has_cache, unrolled_cache
from ..models.programs import once_per_architecture
from ..runtime.sharding import on_mesh
from .scoring import power_of_two

Item = TypeVar("Item")
_SHORTEST_CACHE = 256
_SHORT_CHUNK = 32
_LONG_CHUNK = 128
# Tokens × width in one pass: enough to keep the device busy.
_CPU_ACTIVATIONS = 2**17
_ACCELERATOR_ACTIVATIONS = 2**22


class PrefillShape(NamedTuple):
    """How a prefill is cut up. One pass of the model reads `chunk` tokens of `rows` prompts."""

    rows: int
    chunk: int  # 0 if there is nothing to read.
    is_unrolled: bool  # Whether the cache is for unrolled weights.


def prefill(
    model: LanguageModel,
    tokens: Int[Array, "batch time"],
    lengths: Int[Array, " batch"],
    shape: PrefillShape,
) -> Cache:
    """A cache as long as `tokens` that holds the first `lengths` tokens of each row.

    Each group of `shape.rows` rows is read only as far as its longest prompt, so a short prompt
    does not pay for a long one. A model with no cache gets the tokens themselves.
    """
    batch, capacity = tokens.shape
    empty = model.init_cache(shape.rows, capacity)
    if empty is None:
        return tokens

    def read_group(group: tuple[jax.Array, jax.Array]) -> Cache:
        tokens, lengths = group

        def read_chunk(index: jax.Array, cache: Cache) -> Cache:
            start = index * shape.chunk
            chunk = lax.dynamic_slice_in_dim(tokens, start, shape.chunk, 1)
            context = Context(start, lengths=jnp.clip(lengths - start, 0, shape.chunk))
            return model.forward(chunk, context, cache).cache

        chunks = (lengths.max() + shape.chunk - 1) // shape.chunk
        return lax.fori_loop(0, chunks, read_chunk, empty)

    def join_groups(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 0, SEGMENT_BATCH_AXIS)
        return lax.collapse(x, SEGMENT_BATCH_AXIS, SEGMENT_BATCH_AXIS + 2)

    if not shape.chunk:
        cache = model.init_cache(batch, capacity)
    elif shape.rows == batch:
        cache = read_group((tokens, jnp.asarray(lengths)))
    else:
        groups = (tokens.reshape(-1, shape.rows, capacity), lengths.reshape(-1, shape.rows))
        cache = jax.tree.map(join_groups, lax.map(read_group, groups))
    return unrolled_cache(model, cache) if shape.is_unrolled else cache


def _jitted_prefill(model: LanguageModel, mesh: Mesh | None) -> Callable[..., Cache]:
    def run_prefill(params: Params, *arguments: Any) -> Cache:
        return prefill(with_parameters(model, params), *arguments)

    return on_mesh(run_prefill, mesh, static_argnums=3)


class Prefill:
    """Calls `prefill` with few distinct shapes, since each one compiles a program."""

    def __init__(
        self,
        model: LanguageModel,
        length: int,
        mesh: Mesh | None = None,
        min_tokens_per_pass: int = 1,
    ) -> None:
        """`length` is that of the longest context."""
        self.has_cache = has_cache(model)
        self._length = length
        self._longest_chunk = min(_LONG_CHUNK, _power_of_two_below(length))
        activations = _CPU_ACTIVATIONS if platform_of(mesh) == "cpu" else _ACCELERATOR_ACTIVATIONS
        tokens_per_pass = max(activations // model.spec.width, min_tokens_per_pass)
        self._tokens_per_pass = _power_of_two_below(tokens_per_pass)
        self._on_device = once_per_architecture(_jitted_prefill, model, mesh)

    def capacity(self, needed: int, shortest: int = _SHORTEST_CACHE) -> int:
        """The length of a cache for `needed` tokens, or for the longest context if that is less."""
        longest = self._length
        if self.has_cache:  # The last chunk must fit whole.
            longest = math.ceil(longest / self._longest_chunk) * self._longest_chunk
        return min(max(power_of_two(needed), shortest), longest)

    def __call__(
        self,
        params: Params,
        prompts: Sequence[Sequence[int]],
        capacity: int,
        is_unrolled: bool = False,
    ) -> Cache:
        """A cache of the prompts, which should be in order of length, and then of empty rows.

        Its number of rows is a power of two.
        """
        batch = power_of_two(len(prompts))
        tokens = np.zeros((batch, capacity), np.int32)
        lengths = np.zeros(batch, np.int32)
        for i, prompt in enumerate(prompts):
            tokens[i, : len(prompt)] = prompt
            lengths[i] = len(prompt)

        # Short chunks waste less on padding. Long ones read the weights and the cache less often.
        chunk = self._longest_chunk
        if lengths.max() <= min(2 * _SHORT_CHUNK * batch, _SHORTEST_CACHE):
            chunk = min(chunk, _SHORT_CHUNK)
        rows = min(max(self._tokens_per_pass // chunk, 1), batch)
        shape = PrefillShape(rows, chunk if lengths.any() else 0, is_unrolled)
        return self._on_device(params, tokens, lengths, shape)


def equal_batches(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """The fewest batches of at most `most` items. With equal sizes, they share their programs."""
    count = math.ceil(len(items) / most)
    return [items[len(items) * i // count : len(items) * (i + 1) // count] for i in range(count)]


def _power_of_two_below(most: int) -> int:
    """The largest power of two up to `most`, and at least 1."""
    return 1 << (max(most, 1).bit_length() - 1)
