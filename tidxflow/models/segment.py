"""A segment: a block, a depth rule, and the one loop over depth that every rule uses."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from ..aliases import Tree
from ..errors import UserError
from ..kernels.backends import platform
from ..sharding import splits_tensors
from .block import Block, BlockWeights, Rows
from .context import Activations, Cache, Context
from .rules.base import Apply, Carry
from .spec import SegmentSpec

_MOST_UNROLLED = 6


def _unstack(tree: Tree, count: int) -> list[Tree]:
    leaves, structure = jax.tree.flatten(tree)
    rows = [jnp.unstack(jnp.asarray(leaf)) for leaf in leaves]
    return [jax.tree.unflatten(structure, [row[i] for row in rows]) for i in range(count)]


def _stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


class Segment(nnx.Module):
    def __init__(self, spec: SegmentSpec) -> None:
        self.spec, self.rule = spec, spec.rule.part(spec.rule.options)
        self.block = Block(spec.block, spec.loops, self.rule.summed_updates(spec.loops))

    def times(self, loops: int | None = None) -> np.ndarray:
        """The t of each application of the block, as [loop, stage]."""
        loops = loops or self.spec.loops
        return (np.arange(loops)[:, None] + np.array(self.rule.stage_times)) / loops

    def __call__(self, x: Activations, cache: Cache, context: Context) -> tuple[Activations, Cache]:
        return self.rule.run(self, x, cache, context)

    def loop(self, carry: Carry, cache: Cache, context: Context) -> tuple[Carry, Cache]:
        """Takes the rule's steps, and stacks their caches and `aux`."""
        spec, on_accelerator = self.spec, platform() != "cpu"
        is_short = self.times().size <= _MOST_UNROLLED and cache is None
        unrolled = is_short if spec.unrolled is None else spec.unrolled
        # Fewer, larger launches for an accelerator. On a CPU the copies cost more than they save.
        join = on_accelerator and cache is None and not splits_tensors()
        rows, assemble = self._rows(), functools.partial(self.block.assemble, join=join)
        if on_accelerator and is_short and not spec.remat:
            rows, assemble = jax.vmap(jax.vmap(assemble))(rows), lambda weights: weights  # type: ignore[assignment]

        def body(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
            index, row, cache = inputs
            own = context.child(index)
            carry, cache = self._step(
                lambda apply: self.rule.step(carry, apply, index), assemble, row, cache, own
            )
            return carry, (cache, own.aux)

        inputs = (jnp.arange(spec.loops), rows, cache)
        if spec.remat:
            body = jax.checkpoint(body, prevent_cse=unrolled)
        if unrolled:
            outputs = []
            for row in _unstack(inputs, spec.loops):
                carry, output = body(carry, row)
                outputs.append(output)
            cache, aux = _stack(outputs)
        else:
            carry, (cache, aux) = lax.scan(body, carry, inputs)
        context.aux.update(aux)
        return carry, cache

    def _rows(self) -> Rows:
        times = self.times()
        rows = self.block.precompute(times.ravel())
        return jax.tree.map(lambda x: x.reshape(*times.shape, *x.shape[1:]), rows)

    def _step(
        self,
        step: Callable[[Apply], Carry],
        assemble: Callable[[Rows], BlockWeights],
        row: Rows,
        cache: Cache,
        context: Context,
    ) -> tuple[Carry, Cache]:
        """Gives `step` a block whose nth call has the nth stage's weights and cache."""
        stages, caches = _unstack((row, cache), len(self.rule.stage_times)), list[Cache]()
        mismatch = UserError(
            f"{self.spec.rule.name} must call the block once for each of its stage_times."
        )

        def apply(x: Activations) -> Activations:
            if len(caches) == len(stages):
                raise mismatch
            (row, cache), own = stages[len(caches)], context.child(len(caches))
            change, cache = self.block(assemble(row), x, cache, own)
            caches.append(cache)
            context.aux.update(own.aux)
            return change

        carry = step(apply)
        if len(caches) < len(stages):
            raise mismatch
        return carry, _stack(caches)

    def layer_map(
        self, index: jax.Array | int, x: Activations, injected: Activations, context: Context
    ) -> Activations:
        """One depth step alone, for analysis. `injected` is the input at t = 0."""

        def step(apply: Apply) -> Activations:
            return self.rule.advance(x, apply, index, injected)

        row = jax.tree.map(lambda rows: rows[index % len(rows)], self._rows())
        return self._step(step, self.block.assemble, row, None, context)[0]

    def init_cache(self, batch: int, length: int) -> Cache:
        """One for each application of the block."""
        cache = self.block.init_cache(batch, length) if self.rule.has_fixed_depth else None
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*self.times().shape, *x.shape)), cache)

    def training_flops(self, batch: int, length: int) -> int:
        return self.rule.training_passes(self.spec.loops) * self.block.flops(batch, length)
