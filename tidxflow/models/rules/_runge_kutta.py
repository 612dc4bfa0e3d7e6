"""Integrators of dx/dt = block(x, t) in which each stage starts from the previous slope."""

from typing import ClassVar

from ..context import Activations
from .base import Apply, DepthRule, Index


class RungeKutta(DepthRule):
    # For each stage: the share of the previous slope that it starts from, and its own weight.
    tableau: ClassVar[tuple[tuple[float, float], ...]]

    def step(self, x: Activations, block: Apply, index: Index) -> Activations:
        size, slope, result = 1 / self.config.depth, x, x
        for share, weight in self.tableau:
            slope = block(x + size * share * slope if share else x)
            result += size * weight * slope
        return result

    def summed_updates(self, loops: int) -> int:
        return 1  # Each is already scaled by 1/L.
