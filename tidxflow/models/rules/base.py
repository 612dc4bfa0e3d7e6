"""What every depth rule is given and must provide."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
from flax import nnx
from jax.tree_util import Partial

from ...aliases import Settings
from ...parts.registry import Part, PartConfig, Registry
from ..auxiliary import Aux
from ..context import Activations, Context
from ..depth import Index
from ..sources import SOURCES
from ..spec import BlockSpec

Apply = Callable[[Activations], Activations]  # The block: from a state to what it would add.
Carry = Any  # A rule's own tree of arrays, each with a row for every token.


class DepthRule(nnx.Module, Part):
    """Moves the state from t = 0 to t = 1, one step per loop. A subclass needs `step`.

    One that carries more than the state also gives `start` and `finish`. It may declare
    parameters in `__init__`, each as `Tensor(...).param()`. It must treat each token alone.
    `self.config.loops` is the number of steps, and is an array when the loop count is sampled.
    """

    class Options(Part.Options):
        width: int
        loops: int
        depth: int  # The same number: a part is configured as if its block were the whole model.

    # For each call of the block in a step, its t as a share of the step. 1 is l/L, as published.
    stage_times: tuple[float, ...] = (1.0,)
    has_fixed_depth: ClassVar[bool] = True  # Otherwise it has neither a loop count nor a cache.

    def __init__(self, config: PartConfig) -> None:
        self.config = config

    def start(self, x: Activations) -> Carry:
        """The carry before the first step."""
        return x

    def step(self, carry: Carry, block: Apply, index: Index) -> Carry:
        """Takes step `index`, from 0. `block(x)` returns the block's update of x."""
        raise NotImplementedError

    def injects_at(self, stage: int) -> bool:
        """Whether the step's call of the block with this number, from 0, gets the core's input."""
        return True

    def finish(self, carry: Carry, context: Context) -> Activations:
        """The segment's output. A value in `context.aux["loss"]` is added to the training loss."""
        return carry

    def advance(
        self, x: Activations, block: Apply, index: Index, injected: Activations
    ) -> Activations:
        """A step as a map of the state alone, for analysis. `injected` is the segment's input."""
        return self.step(x, block, index)

    def with_loops(self, loops: Index) -> "DepthRule":
        """A copy for another number of steps, which may be sampled."""
        rule = nnx.merge(*nnx.split(self))
        rule.config = dataclasses.replace(self.config, loops=loops, depth=loops)
        return rule

    @property
    def can_advance(self) -> bool:
        """Whether `advance` works: the carry is the state, or the rule defines it."""
        kind = type(self)
        return kind.start is DepthRule.start or kind.advance is not DepthRule.advance

    @property
    def step_size(self) -> float | None:
        """h, if a step is x + h·block(x), so that the model unrolls into plain layers."""
        return None

    def summed_updates(self, loops: int) -> int:
        """How many of the block's updates add up. They start smaller by its square root."""
        return loops

    def analysed_steps(self, loops: int) -> int:
        """How many calls of `advance` analysis follows."""
        return loops

    def forward_passes(self, loops: int) -> int:
        """The cost of inference, in forward passes of the block."""
        return loops * len(self.stage_times)

    def training_passes(self, loops: int) -> int:
        """The cost of a training step, in forward passes of the block."""
        return 3 * loops * len(self.stage_times)

    @classmethod
    def settings_for_loops(cls, config: PartConfig, loops: int) -> Settings:
        """The keys to change so that `loops` steps cover the same time as before."""
        return {}

    @classmethod
    def config_problems(cls, config: PartConfig, block: BlockSpec) -> Iterator[str]:
        if set(cls.stage_times) != {1.0} and not block.source.part.accepts_any_t:
            yield (
                f"This model.step needs weights between layers, and model.sharing="
                f"{block.source.name} has them only at layers. "
                f"Use {SOURCES.naming(lambda source: source.accepts_any_t)}."
            )


class EquilibriumRule(DepthRule):
    """A rule that iterates until it converges, and is differentiated implicitly.

    The `block` that its `step` is given is the whole map whose fixed point it seeks.
    """

    has_fixed_depth = False

    @property
    def max_steps(self) -> int:
        """The limit on the iterations."""
        raise NotImplementedError

    def has_converged(self, carry: Carry) -> jax.Array:
        """Whether to stop iterating."""
        raise NotImplementedError

    def attach_gradient(self, mapping: Partial, carry: Carry, steps: Index) -> tuple[Carry, Aux]:
        """The solution, differentiable in all that `mapping` holds. `mapping(z)` is (f(z), aux)."""
        raise NotImplementedError


RULES = Registry(DepthRule, __package__, "model.step={}")
