"""A segment: blocks that are applied over the depth time t, under a depth rule and an injection."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float

from ..aliases import Tree
from .auxiliary import Aux
from .block import BlockWeights
from .cache import FirstLoop, LaterLoop, Write, write_loop
from .context import Activations, Cache, Context
from .depth import (
    FULL,
    Backprop,
    DepthResult,
    Implicit,
    Index,
    Save,
    Schedule,
    row_of,
    run_depth,
    select_rows,
    stack,
)
from .kv_sharing import (
    SharedCache,
    empty_cache,
    run_sharing_keys,
    sharing_layers,
    split_keys,
    with_keys,
)
from .loop_body import LoopBody, LoopOutputs
from .rules.base import Apply, Carry, EquilibriumRule


class SegmentOutput(NamedTuple):
    """What a segment returns."""

    x: Activations
    cache: Cache
    aux: Aux
    carry: Carry  # The rule's last state.
    states: Float[Array, "loops batch time width"] | None  # The hidden state after each loop.


class Segment(LoopBody):
    """Runs its loops: on a fixed or sampled schedule, from a cache, or to an equilibrium."""

    # For decoding, each block's weights as [loop][stage][block]. See `models/decoding.py`.
    unrolled_weights: list[list[list[BlockWeights]]] | None = None

    # The forward pass, from the outside in.

    def __call__(
        self,
        x: Activations,
        cache: Cache,
        context: Context,
        *,
        schedule: Schedule | None = None,
        gradient: Backprop = FULL,
        carry: Carry | None = None,
        restart: Bool[Array, " batch"] | None = None,
        save_states: bool = False,
    ) -> SegmentOutput:
        """Runs the loops. The keywords are those of `LanguageModel.forward`."""
        context = context.replace(plan=self.spec.block.plan)
        if isinstance(self.rule, EquilibriumRule):
            return self._solve(self.rule, x, carry, context, save_states)

        state, injected = self.injection.start(x, context)
        aux = Aux.take(context).under("injection")
        if carry is None:
            carry = self.rule.start(state)
        elif restart is not None:
            carry = select_rows(restart, self.rule.start(state), carry)
        save = self.hidden_state if save_states else None

        is_own_schedule = schedule is None and gradient == FULL
        assert cache is None or is_own_schedule, "Only the model's own loops have a cache."
        schedule = schedule or Schedule.fixed(self.spec.loops)
        write = functools.partial(write_loop, start=context.start, length=x.shape[1])
        if cache is not None and self.unrolled_weights is not None:
            assert save is None
            result, cache = self._run_unrolled(carry, injected, cache, context)
        elif self.spec.shares_keys:
            result, cache = self._run_sharing_keys(
                carry, injected, cache, write, context, schedule, gradient, save
            )
        elif cache is not None:
            result, cache = self._run_cached(carry, injected, cache, write, context, save)
        elif is_own_schedule:
            result = self._run_own_loops(carry, injected, context, save)
        else:
            result = self._run_schedule(carry, injected, context, schedule, gradient, save)

        aux |= result.outputs.aux.mean_over_loops(result.loops_with_outputs)
        state = self.rule.finish(result.state, context)
        aux |= Aux.take(context)
        return SegmentOutput(self.injection.finish(state), cache, aux, result.state, result.saved)

    def _run_own_loops(
        self, carry: Carry, injected: Tree, context: Context, save: Save | None
    ) -> DepthResult:
        """The fixed schedule, whose times are known, so all its weights are prepared at once."""
        plan = self.spec.block.plan
        is_short = plan.is_short(self.times().size * self.spec.blocks)
        stages: Tree = self._precompute_own_loops()
        assemble: Callable[[Tree], Tree] = self._assembler(None)
        if is_short and plan.batches_small_ops and not plan.remat:
            stages = jax.vmap(jax.vmap(assemble))(stages)
            assemble = _already_assembled

        def step(carry: Carry, index: Index, stages: Tree) -> tuple[Carry, LoopOutputs]:
            def move(block: Apply) -> Carry:
                return self.rule.step(carry, block, jnp.asarray(index))

            return self._loop(move, assemble, stages, injected, None, context.child(index))

        return run_depth(
            step,
            carry,
            Schedule.fixed(self.spec.loops),
            save=save,
            inputs=stages,
            unroll=is_short if plan.unroll is None else plan.unroll,
            remat=plan.remat,
        )

    def _run_cached(
        self,
        carry: Carry,
        injected: Tree,
        cache: Cache,
        write: Write,
        context: Context,
        save: Save | None,
    ) -> tuple[DepthResult, Cache]:
        """The fixed schedule for some new tokens. Each loop updates the cache in place."""
        all_stages = self._precompute_own_stages()

        def step(state: Tree, index: Index, _: None) -> tuple[Tree, LoopOutputs]:
            carry, cache = state
            stages = self._stages_of_loop(all_stages, index)

            def move(block: Apply) -> Carry:
                return self.rule.step(carry, block, jnp.asarray(index))

            carry, outputs = self._loop(
                move, self._assemble, stages, injected, row_of(cache, index), context.child(index)
            )
            return (carry, write(cache, index, outputs.cache)), LoopOutputs(None, outputs.aux)

        result = run_depth(
            step,
            (carry, cache),
            Schedule.fixed(self.spec.loops),
            save=None if save is None else lambda state: save(state[0]),
            unroll=bool(self.spec.block.plan.unroll),
        )
        carry, cache = result.state
        return result._replace(state=carry), cache

    def _run_unrolled(
        self, carry: Carry, injected: Tree, cache: Cache, context: Context
    ) -> tuple[DepthResult, Cache]:
        """`_run_cached` on `unrolled_weights`, and on a cache that is a list [loop][stage]."""
        assert self.unrolled_weights is not None

        @jax.jit  # So that it is traced once, and not for each loop.
        def step(carry: Carry, index: jax.Array, weights: Tree, cache: Cache) -> Tree:
            def move(block: Apply) -> Carry:
                return self.rule.step(carry, block, index)

            return self._stages(move, weights, injected, cache, context.child(index))

        shares_keys = self.spec.shares_keys
        keys = cache.keys[0] if shares_keys else None
        caches = []
        auxes = []
        for index, loop_cache in enumerate(cache.states if shares_keys else cache):
            if shares_keys:
                loop_cache = with_keys(loop_cache, keys, LaterLoop if index else FirstLoop)
            carry, loop_cache, aux = step(carry, index, self.unrolled_weights[index], loop_cache)
            if shares_keys and index == 0:
                keys, loop_cache = split_keys(loop_cache)
            caches.append(loop_cache)
            auxes.append(aux)
        loops = self.spec.loops
        result = DepthResult(carry, loops, None, LoopOutputs(None, stack(auxes)), loops)
        return result, SharedCache([keys], caches) if shares_keys else caches

    def _run_sharing_keys(
        self,
        carry: Carry,
        injected: Tree,
        cache: SharedCache | None,
        write: Write,
        context: Context,
        schedule: Schedule,
        gradient: Backprop,
        save: Save | None,
    ) -> tuple[DepthResult, Cache]:
        """Any schedule, with or without a cache, in which later loops read the first one's keys."""

        def loop(
            segment: Segment, injected: Tree, carry: Carry, index: Index, cache: Cache
        ) -> tuple[Carry, LoopOutputs]:
            index = jnp.asarray(index)
            return segment.one_loop(carry, index, schedule, injected, cache, context.child(index))

        plan = self.spec.block.plan
        unroll = plan.unroll
        if unroll is None:
            applications = schedule.max_loops * len(self.rule.stage_times) * self.spec.blocks
            unroll = cache is None and plan.is_short(applications)
        result, new_cache = run_sharing_keys(
            Partial(loop, self, injected),
            carry,
            empty_cache(self.blocks) if cache is None else cache,
            _write_nothing if cache is None else write,
            schedule,
            gradient,
            save,
            unroll=unroll and not schedule.is_sampled,
            remat=plan.remat and cache is None,
        )
        result = result._replace(outputs=LoopOutputs(None, result.outputs))
        return result, None if cache is None else new_cache

    def _run_schedule(
        self,
        carry: Carry,
        injected: Tree,
        context: Context,
        schedule: Schedule,
        gradient: Backprop,
        save: Save | None,
    ) -> DepthResult:
        """Sampled or truncated loops, each of which prepares its own weights."""

        def step(
            segment: Segment, injected: Tree, carry: Carry, index: Index, _: None
        ) -> tuple[Carry, LoopOutputs]:
            return segment.one_loop(carry, index, schedule, injected, None, context.child(index))

        remat = self.spec.block.plan.remat
        return run_depth(
            Partial(step, self, injected), carry, schedule, gradient, save, remat=remat
        )

    def _solve(
        self,
        rule: EquilibriumRule,
        x: Activations,
        guess: Activations | None,
        context: Context,
        save_states: bool,
    ) -> SegmentOutput:
        """Iterates to the z with z = x + block(z), from `guess` or from x."""

        def image(weights: BlockWeights, x: Activations, z: Activations) -> tuple[Activations, Aux]:
            # One dropout mask for all iterations, or there would be no fixed point.
            change, _, aux = self.block(weights, z, None, context.child(0))
            return x + change, aux

        def step(mapping: Partial, carry: Carry, index: Index, _: None) -> tuple[Carry, None]:
            return rule.step(carry, lambda z: mapping(z)[0], index), None

        mapping = Partial(image, self.block.at(1.0), x)
        result = run_depth(
            Partial(step, mapping),
            rule.start(x if guess is None else guess),
            Schedule.fixed(rule.max_steps),
            Implicit(functools.partial(rule.attach_gradient, mapping)),
            stop=rule.has_converged,
        )
        z = result.state
        return SegmentOutput(z, None, result.outputs, z, z[None] if save_states else None)

    # For analysis, decoding and accounting.

    def layer_map(
        self, index: Index, x: Activations, segment_input: Activations, context: Context
    ) -> tuple[Activations, Aux]:
        """Depth step `index` alone, as a map of the state `x`."""
        assert not self.spec.shares_keys, "Such a step also reads the first loop's keys."
        context = context.replace(plan=self.spec.block.plan)
        is_first = index == 0
        first_state, injected = self.injection.start(jnp.where(is_first, x, segment_input), context)
        state = jnp.where(is_first, first_state, x)

        def move(block: Apply) -> Activations:
            return self.rule.advance(state, block, index, segment_input)

        stages = row_of(self._precompute_own_loops(), index % self.spec.loops)
        y, outputs = self._loop(move, self._assemble, stages, injected, None, context)
        is_last = index == self.spec.loops - 1
        return jnp.where(is_last, self.injection.finish(y), y), outputs.aux

    def init_cache(self, batch: int, length: int) -> Cache:
        """Each block's empty cache, stacked as [loop, stage]; None if a part has no cache."""
        if not self.rule.has_fixed_depth:
            return None
        cache = self.block.init_cache(batch, length)
        if cache is None:
            return None

        def stacked(cache: Cache, loops: int) -> Cache:
            leading = (loops, len(self.rule.stage_times))
            caches = [cache] * self.spec.blocks
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (*leading, *x.shape)), caches)

        if not self.spec.shares_keys:
            return stacked(cache, self.spec.loops)
        keys, states = split_keys(cache)
        return SharedCache(stacked(keys, 1), stacked(states, self.spec.loops))

    def training_flops(
        self, batch: int, length: int, loops: int | None = None, gradient: Backprop = FULL
    ) -> int:
        """The FLOPs of a forward and backward pass, without any recomputation."""
        loops = loops or self.spec.loops
        with_gradient = gradient.loops_with_gradient(loops)
        if self.spec.shares_keys:  # The keys' gradient always reaches the first loop.
            with_gradient = min(with_gradient + 1, loops)
        forward_only = (loops - with_gradient) * len(self.rule.stage_times)
        passes = self.rule.training_passes(with_gradient) + forward_only
        later_passes = passes - self.rule.training_passes(1)
        return self._flops(batch, length, passes, later_passes, setup_passes=3)

    def forward_flops(self, batch: int, length: int, loops: int | None = None) -> int:
        """The FLOPs of a forward pass."""
        passes = self.rule.forward_passes(loops or self.spec.loops)
        later_passes = passes - self.rule.forward_passes(1)
        return self._flops(batch, length, passes, later_passes, setup_passes=1)

    def _flops(
        self, batch: int, length: int, passes: int, later_passes: int, setup_passes: int
    ) -> int:
        """Of the core's `passes`, `later_passes` follow the first loop. The setup precedes it."""
        injection_once, injection_per_pass = self.injection.flops()
        tokens = batch * length
        per_pass = tokens * injection_per_pass + self.spec.blocks * self.block.flops(batch, length)
        flops = setup_passes * tokens * injection_once + passes * per_pass
        for attention in sharing_layers(self.block).values():
            change = attention.later_loop_flops(length) - attention.flops(length)
            flops += later_passes * self.spec.blocks * tokens * change
        return flops


def _write_nothing(cache: Cache, loop: Index, new: Cache) -> Cache:
    return cache


def _already_assembled(weights: list[BlockWeights]) -> list[BlockWeights]:
    return weights
