"""Early exit: a token's loops stop once its prediction has settled (Geiping et al. 2025)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .context import Cache, Context, Loops
from .language_model import LanguageModel, Logits, Tokens
from .mixers.attention import KeysAndValues
from .rules.base import Carry


class _Progress(NamedTuple):
    loops: jax.Array
    carry: Carry
    written: dict[str, Cache]  # By the core, in each loop, and by the coda.
    log_probs: Logits
    change: jax.Array


def divergence(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    """KL(p ‖ q), over the last axis."""
    return (jnp.exp(log_p) * (log_p - log_q)).sum(-1)


def _slot(cache: Cache, index: jax.Array) -> Cache:
    return jax.tree.map(lambda x: x[index], cache)


def _with_slot(cache: Cache, index: jax.Array, slot: Cache) -> Cache:
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, index, 0), cache, slot
    )


def _is_attention(entry: Cache) -> bool:
    return isinstance(entry, KeysAndValues)


def _token_part(cache: Cache, start: jax.Array) -> Cache:
    """What the token at `start` may change. A loop that held all the keys would copy them."""

    def part(entry: Cache) -> Cache:
        if not _is_attention(entry):
            return entry
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, 1, -2), entry)

    return jax.tree.map(part, cache, is_leaf=_is_attention)


def _with_token_part(cache: Cache, parts: Cache, start: jax.Array) -> Cache:
    def put(entry: Cache, part: Cache) -> Cache:
        if not _is_attention(entry):
            return part
        return jax.tree.map(
            lambda x, new: lax.dynamic_update_slice_in_dim(x, new, start, -2), entry, part
        )

    return jax.tree.map(put, cache, parts, is_leaf=_is_attention)


def decode_until_settled(
    model: LanguageModel, token: Tokens, cache: Cache, start: jax.Array, threshold: jax.Array
) -> tuple[Logits, Cache, jax.Array]:
    """`decode` of one token, until KL(the last loop's ‖ this loop's) is below `threshold`.

    It also returns the loops that ran. Those that did not get the cache entries of the deepest.
    """
    core, context = model.segments["core"], Context(start)
    most = core.spec.loops
    before = _token_part({name: cache[name] for name in cache.keys() - {"entry"}}, start)

    def take_loop(p: _Progress) -> _Progress:
        slot = _slot(cache["core"], p.loops)
        carry, slot = core.one_loop(p.carry, p.loops, Loops(most, most), slot, context)
        features, coda = model.read_loop(core.rule.finish(carry, Context()), cache, Context(start))
        log_probs = jax.nn.log_softmax(model.logits(features))
        slots = _with_slot(p.written["core"], p.loops, _token_part(slot, start))
        written = {"core": slots} | _token_part(coda, start)
        change = divergence(p.log_probs, log_probs).max()
        return _Progress(p.loops + 1, carry, written, log_probs, change)

    with model.spec.precision.products():
        x, prelude = model.through(["entry"], model.embed(token, start), cache, context)
        x, context.injected = core.injection.start(x, context)
        uniform = jnp.full((*token.shape, model.vocab_size), -math.log(model.vocab_size), "f4")
        first = _Progress(jnp.int32(0), core.rule.start(x), before, uniform, jnp.float32(jnp.inf))
        last = lax.while_loop(
            lambda p: (p.loops < most) & (p.change >= threshold), take_loop, first
        )

    def inherit(old: jax.Array, new: jax.Array) -> jax.Array:
        skipped = jnp.expand_dims(jnp.arange(most) >= last.loops, range(1, new.ndim))
        deepest = new[last.loops - 1]
        return jnp.where(skipped & (deepest != old[last.loops - 1]), deepest, new)

    written = last.written | {"core": jax.tree.map(inherit, before["core"], last.written["core"])}
    rest = _with_token_part({name: cache[name] for name in written}, written, start)
    return last.log_probs, prelude | rest, last.loops
