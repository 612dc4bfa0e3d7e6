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
    core_cache: Cache
    coda_cache: dict[str, Cache]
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


def _changes(before: Cache, after: Cache) -> Cache:
    """Which entries a loop wrote. Attention's are known: those of the token's position."""
    return jax.tree.map(
        lambda x, y: None if _is_attention(x) else x != y, before, after, is_leaf=_is_attention
    )


def _inherited(cache: Cache, is_new: Cache, loops: jax.Array, start: jax.Array) -> Cache:
    """Gives the loops that did not run what the deepest wrote, and copies nothing else."""

    def spread(slots: jax.Array, is_new: jax.Array | bool = True) -> jax.Array:
        skipped = jnp.expand_dims(jnp.arange(len(slots)) >= loops, range(1, slots.ndim))
        return jnp.where(skipped & is_new, slots[loops - 1], slots)

    def at_start(slots: jax.Array) -> jax.Array:
        own = spread(lax.dynamic_slice_in_dim(slots, start, 1, -2))
        return lax.dynamic_update_slice_in_dim(slots, own, start, -2)

    def inherit(entry: Cache, is_new: jax.Array) -> Cache:
        return jax.tree.map(at_start, entry) if _is_attention(entry) else spread(entry, is_new)

    return jax.tree.map(inherit, cache, is_new, is_leaf=_is_attention)


def decode_until_settled(
    model: LanguageModel, token: Tokens, cache: Cache, start: jax.Array, threshold: jax.Array
) -> tuple[Logits, Cache, jax.Array]:
    """`decode` of one token, until KL(the last loop's ‖ this loop's) is below `threshold`.

    It also returns the loops that ran. Those that did not get the cache entries of the deepest.
    """
    core, context = model.segments["core"], Context(start)
    most = core.spec.loops

    def take_loop(state: tuple[_Progress, Cache]) -> tuple[_Progress, Cache]:
        p, before = state[0], _slot(state[0].core_cache, state[0].loops)
        carry, slot = core.one_loop(p.carry, p.loops, Loops(most, most), before, context)
        features, coda = model.read_loop(core.rule.finish(carry, Context()), cache, Context(start))
        log_probs = jax.nn.log_softmax(model.logits(features))
        change = divergence(p.log_probs, log_probs).max()
        filled = _with_slot(p.core_cache, p.loops, slot)
        return _Progress(p.loops + 1, carry, filled, coda, log_probs, change), _changes(
            before, slot
        )

    def goes_on(state: tuple[_Progress, Cache]) -> jax.Array:
        return (state[0].loops < most) & (state[0].change >= threshold)

    with model.spec.precision.products():
        x, prelude = model.through(["entry"], model.embed(token, start), cache, context)
        x, context.injected = core.injection.start(x, context)
        uniform = jnp.full((*token.shape, model.vocab_size), -math.log(model.vocab_size), "f4")
        coda = {name: cache[name] for name in cache.keys() & {"exit"}}
        first = _Progress(
            jnp.int32(0), core.rule.start(x), cache["core"], coda, uniform, jnp.float32(jnp.inf)
        )
        nothing = _changes(*[_slot(cache["core"], first.loops)] * 2)
        last, is_new = lax.while_loop(goes_on, take_loop, (first, nothing))
    slots = _inherited(last.core_cache, is_new, last.loops, start)
    return last.log_probs, prelude | {"core": slots} | last.coda_cache, last.loops
