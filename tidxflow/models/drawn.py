"""A training pass whose number of loops is drawn, or whose gradients stop early."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from .context import Context, Loops
from .rules.base import Carry, Index

if TYPE_CHECKING:
    from .segment import Segment


def _where(condition: jax.Array, chosen: Carry, other: Carry) -> Carry:
    """`condition` is one value, or one for each row."""

    def choose(x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(condition.reshape(-1, *[1] * (x.ndim - 1)), x, y)

    return jax.tree.map(choose, chosen, other)


def run_drawn(segment: "Segment", carry: Carry, loops: Loops, context: Context) -> Carry:
    """One program serves every draw, and runs only the loops that were drawn."""
    kept = min(loops.with_gradient or loops.most, loops.most)
    first = jnp.maximum(loops.number - kept, 0)  # The first loop with a gradient.

    def step(segment: "Segment", context: Context, carry: Carry, index: Index) -> tuple[Carry, Any]:
        own = context.child(index)
        moved, _ = segment.one_loop(carry, index, loops, None, own)
        if loops.by_row is not None:
            moved = _where(index >= loops.number - loops.by_row, moved, carry)
        return moved, own.aux

    if kept < loops.most:  # With nothing to differentiate, these loops store nothing.
        graph, state = nnx.split(segment)
        state, injected, start = lax.stop_gradient((state, context.injected, carry))
        frozen = nnx.merge(graph, state), dataclasses.replace(context, injected=injected)
        early = lax.fori_loop(0, first, lambda i, carry: step(*frozen, carry, i)[0], start)
        # A row that has not yet begun keeps its path to the input.
        unbegun = 0 if loops.by_row is None else loops.number - loops.by_row
        carry = _where(first > unbegun, early, carry)

    def taken(carry: Carry, index: Index) -> tuple[Carry, Any]:
        return step(segment, context, carry, index)

    def if_drawn(carry: Carry, index: Index) -> tuple[Carry, Any]:
        no_aux = jax.tree.map(jnp.zeros_like, jax.eval_shape(taken, carry, index)[1])
        return lax.cond(index < loops.number, taken, lambda c, _: (c, no_aux), carry, index)

    # A loop that may be skipped is made again in the backward pass. Stored, its activations
    # would have to be written, as zeros, even when it does not run.
    may_skip = not isinstance(loops.number, int)
    body = if_drawn if may_skip else taken
    if may_skip or segment.spec.remat:
        body = jax.checkpoint(body, prevent_cse=False)
    carry, aux = lax.scan(body, carry, first + jnp.arange(kept))
    context.aux.update({name: x.sum(0) / (loops.number - first) for name, x in aux.items()})
    return carry
