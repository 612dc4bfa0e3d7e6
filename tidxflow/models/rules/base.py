"""What every depth rule is given and must provide."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import jax
from flax import nnx

from ...aliases import Settings
from ...parts import Part, PartConfig, Registry
from ..context import Activations, Cache, Context
from ..sources import SOURCES
from ..spec import BlockSpec

if TYPE_CHECKING:
    from ..segment import Segment

Apply = Callable[[Activations], Activations]  # The block: from a state to what it would add.
Carry = Any  # A rule's own tree of arrays, each with a row for every token.
Index = jax.Array | int


class DepthRule(nnx.Module, Part):
    """Moves the state from t = 0 to t = 1. A subclass needs `step`.

    One that carries more than the state also gives `start` and `finish`. It may declare
    parameters in `__init__`, each as `Tensor(...).param()`. It must treat each token alone.
    """

    class Options(Part.Options):
        width: int
        depth: int

    # For each call of the block in a step, its t as a share of the step. 1 is l/L, as published.
    stage_times: ClassVar[tuple[float, ...]] = (1.0,)
    has_fixed_depth: ClassVar[bool] = True  # Otherwise it has neither a depth nor a cache.

    def __init__(self, config: PartConfig) -> None:
        self.config = config

    def start(self, x: Activations) -> Carry:
        """The carry before the first step."""
        return x

    def step(self, carry: Carry, block: Apply, index: Index) -> Carry:
        """Takes step `index`, from 0. `block(x)` returns the block's update of x."""
        raise NotImplementedError

    def finish(self, carry: Carry, context: Context) -> Activations:
        """The segment's output. A value in `context.aux["loss"]` is added to the training loss."""
        return carry

    def run(
        self, segment: "Segment", x: Activations, cache: Cache, context: Context
    ) -> tuple[Activations, Cache]:
        carry, cache = segment.loop(self.start(x), cache, context)
        return self.finish(carry, context), cache

    def advance(
        self, x: Activations, block: Apply, index: Index, injected: Activations
    ) -> Activations:
        """A step as a map of the state alone, for analysis."""
        return self.step(x, block, index)

    def with_depth(self, depth: Index) -> "DepthRule":
        """A copy whose `config.depth` is a number of loops that may have been drawn."""
        rule = nnx.merge(*nnx.split(self))
        rule.config = dataclasses.replace(self.config, depth=depth)
        return rule

    @property
    def can_advance(self) -> bool:
        kind = type(self)
        return kind.start is DepthRule.start or kind.advance is not DepthRule.advance

    @property
    def step_size(self) -> float | None:
        """h, if a step is x + h·block(x), so that the model unrolls into plain layers."""
        return None

    def summed_updates(self, loops: int) -> int:
        """How many of the block's updates add up. They start smaller by its root."""
        return loops

    def analysed_steps(self, loops: int) -> int:
        return loops

    def training_passes(self, loops: int) -> int:
        """The cost of a training step, in forward passes of the block."""
        return 3 * loops * len(self.stage_times)

    @classmethod
    def at_depth(cls, config: PartConfig, depth: int) -> Settings:
        """The keys to change so that `depth` steps cover the same time as before."""
        return {}

    @classmethod
    def config_problems(cls, config: PartConfig, block: BlockSpec) -> Iterator[str]:
        if set(cls.stage_times) != {1.0} and not block.source.part.accepts_any_t:
            yield (
                f"This model.step needs weights between layers, and model.sharing="
                f"{block.source.name} has them only at layers. "
                f"Use {SOURCES.naming(lambda source: source.accepts_any_t)}."
            )


RULES = Registry(DepthRule, __package__, "model.step={}")
