"""A segment: blocks, a depth rule, an injection, and the loop over depth that every rule uses."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
from .conditioning import Modulation, StepConditioning
from .context import Activations, Cache, Context, Loops
from .drawn import run_drawn
from .norms import norm_group, normalise
from .rules.base import Apply, Carry, Index
from .sources.shared import Shared
from .spec import SegmentSpec
from .time import Time

_MOST_UNROLLED = 6


def _unstack(tree: Tree, count: int) -> list[Tree]:
    leaves, structure = jax.tree.flatten(tree)
    rows = [jnp.unstack(jnp.asarray(leaf)) for leaf in leaves]
    return [jax.tree.unflatten(structure, [row[i] for row in rows]) for i in range(count)]


def _stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _joins(cache: Cache) -> bool:
    """Fewer, larger launches for an accelerator. On a CPU the copies cost more than they save."""
    return platform() != "cpu" and cache is None and not splits_tensors()


class Row(NamedTuple):
    """What is precomputed for an application of the blocks."""

    blocks: list[Rows]
    modulation: Modulation | None


class Segment(nnx.Module):
    block: Block  # The first.

    def __init__(self, spec: SegmentSpec) -> None:
        self.spec, self.rule = spec, spec.rule.part(spec.rule.options)
        self.injection = spec.injection.part(spec.injection.options, spec.block)
        self.block_names = ("block", *(f"block_{i + 1}" for i in range(1, spec.blocks)))
        updates = spec.blocks * self.rule.summed_updates(spec.loops)
        for name in self.block_names:
            setattr(self, name, Block(spec.block, spec.loops, updates))
        sizes = (spec.block.norm.width, spec.blocks, len(spec.block.mixers))
        self.conditioning = StepConditioning(*sizes) if spec.block.conditioned else None
        self.loop_norm = Shared(norm_group(spec.block.norm)) if spec.loop_norm else None

    @property
    def blocks(self) -> list[Block]:
        return [getattr(self, name) for name in self.block_names]

    def times(self, loops: int | None = None) -> np.ndarray:
        """The t of each application of the blocks, as [loop, stage]."""
        loops = loops or self.spec.loops
        return (np.arange(loops)[:, None] + np.array(self.rule.stage_times)) / loops

    def __call__(self, x: Activations, cache: Cache, context: Context) -> tuple[Activations, Cache]:
        x, context.injected = self.injection.start(x, context)
        x, cache = self.rule.run(self, x, cache, context)
        return self.injection.finish(x), cache

    def loop(self, carry: Carry, cache: Cache, context: Context) -> tuple[Carry, Cache]:
        """Takes the rule's steps, and stacks their caches and `aux`."""
        if context.loops:
            return run_drawn(self, carry, context.loops, context), None
        spec, on_accelerator = self.spec, platform() != "cpu"
        is_short = self.times().size * spec.blocks <= _MOST_UNROLLED and cache is None
        unrolled = is_short if spec.unrolled is None else spec.unrolled
        rows, assemble = self._rows(), functools.partial(self._assemble, join=_joins(cache))
        if on_accelerator and is_short and not spec.remat:
            rows, assemble = jax.vmap(jax.vmap(assemble))(rows), lambda weights: weights  # type: ignore[assignment]

        def body(carry: Carry, inputs: Any) -> tuple[Carry, Any]:
            index, row, cache = inputs
            own = context.child(index)
            carry, cache = self._step(
                lambda apply: self.rule.step(carry, apply, index), assemble, row, cache, own
            )
            if context.keeps_states:
                own.aux["states"] = self.rule.finish(carry, Context())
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

    def one_loop(
        self, carry: Carry, index: Index, loops: Loops, cache: Cache, context: Context
    ) -> tuple[Carry, Cache]:
        """Step `index` of `loops`, for a loop whose length is not known when it is compiled."""
        start, size = index / loops.number, 1 / loops.number
        if loops.bounds is not None:
            start, size = loops.bounds[index], loops.bounds[index + 1] - loops.bounds[index]
        row = self._precompute(start + size * jnp.array(self.rule.stage_times), start, size)
        rule = self.rule.with_depth(loops.number)
        assemble = functools.partial(self._assemble, join=_joins(cache))
        return self._step(
            lambda apply: rule.step(carry, apply, index), assemble, row, cache, context
        )

    def _precompute(self, times: Any, starts: Time, size: Time) -> Row:
        """`times` is flat, with the stages of each loop together."""
        rows = [block.precompute(times) for block in self.blocks]
        if not self.conditioning:
            return Row(rows, None)
        starts = jnp.repeat(jnp.atleast_1d(starts), len(self.rule.stage_times))
        return Row(rows, self.conditioning(starts, size))

    def _rows(self) -> Row:
        times, loops = self.times(), self.spec.loops
        rows = self._precompute(times.ravel(), np.arange(loops) / loops, 1 / loops)
        return jax.tree.map(lambda x: x.reshape(*times.shape, *x.shape[1:]), rows)

    def _assemble(self, row: Row, join: bool = False) -> list[BlockWeights]:
        return [
            block.assemble(row.blocks[i], join, row.modulation[i] if self.conditioning else None)  # type: ignore[index]
            for i, block in enumerate(self.blocks)
        ]

    def at(self, t: float, size: float) -> list[BlockWeights]:
        """Each block's plain tensors, in a step of `size` that ends at t."""
        row = self._precompute(np.array([t]), t - size, size)
        return self._assemble(jax.tree.map(lambda x: x[0], row))

    def _change(
        self, weights: list[BlockWeights], x: Activations, cache: Cache, context: Context
    ) -> tuple[Activations, Cache]:
        """What one pass through the injection, the blocks and the loop's norm adds to `x`."""
        y, caches = self.injection(x, context.injected), []
        for i, block in enumerate(self.blocks):
            own = context.child(len(block.slots) + i) if i else context  # Past its mixers' keys.
            change, own_cache = block(weights[i], y, cache and cache[i], own)
            y = y + change
            caches.append(own_cache)
            context.aux.update({f"{i + 1}/{name}": v for name, v in own.aux.items()} if i else {})
        if self.loop_norm:
            y = normalise(self.loop_norm.at(1.0), y, self.spec.block.norm)
        is_one_sum = self.spec.blocks == 1 and not (self.loop_norm or self.injection.injects)
        return change if is_one_sum else y - x, cache and caches

    def _step(
        self,
        step: Callable[[Apply], Carry],
        assemble: Callable[[Row], list[BlockWeights]],
        row: Row,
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
            change, cache = self._change(assemble(row), x, cache, own)
            caches.append(cache)
            context.aux.update(own.aux)
            return change

        carry = step(apply)
        if len(caches) < len(stages):
            raise mismatch
        return carry, _stack(caches)

    def layer_map(
        self, index: Index, x: Activations, first: Activations, context: Context
    ) -> Activations:
        """One depth step alone, for analysis. `first` is the segment's input."""
        is_first = index == 0
        state, context.injected = self.injection.start(jnp.where(is_first, x, first), context)

        def step(apply: Apply) -> Activations:
            return self.rule.advance(jnp.where(is_first, state, x), apply, index, first)

        row = jax.tree.map(lambda rows: rows[index % len(rows)], self._rows())
        y = self._step(step, self._assemble, row, None, context)[0]
        return jnp.where(index == self.spec.loops - 1, self.injection.finish(y), y)

    def init_cache(self, batch: int, length: int) -> Cache:
        """One for each application of each block."""
        cache = self.block.init_cache(batch, length) if self.rule.has_fixed_depth else None
        caches = cache and [cache] * self.spec.blocks
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (*self.times().shape, *x.shape)), caches)

    def training_flops(self, batch: int, length: int, loops: Loops | None = None) -> int:
        count = int(loops.number) if loops else self.spec.loops
        kept = min(loops and loops.with_gradient or count, count)
        passes = self.rule.training_passes(kept) + (count - kept) * len(self.rule.stage_times)
        once, each = (batch * length * flops for flops in self.injection.flops())
        return 3 * once + passes * (each + self.spec.blocks * self.block.flops(batch, length))
