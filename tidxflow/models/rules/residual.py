"""The transformer's step."""

from ...options import option
from ..context import Activations
from .base import RULES, Apply, DepthRule, Index


@RULES.register
class Residual(DepthRule):
    """x + h·block(x), with h = 1 unless the depth has changed."""

    class Options(DepthRule.Options):
        residual_scale: float = option(
            1.0,
            "Size of a residual step. Unless it is set, a change of depth multiplies it by old "
            "depth / new depth.",
            above=0,
        )

    config: Options

    @property
    def step_size(self) -> float:
        return self.config.residual_scale

    def step(self, x: Activations, block: Apply, index: Index) -> Activations:
        return x + self.step_size * block(x)

    @classmethod
    def at_depth(cls, config: Options, depth: int) -> dict[str, float]:
        return {"residual_scale": config.residual_scale * (config.depth / depth)}
