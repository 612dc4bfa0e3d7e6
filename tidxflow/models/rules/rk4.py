"""The classical Runge-Kutta method."""

from ._runge_kutta import RungeKutta
from .base import RULES


@RULES.register
class RK4(RungeKutta):
    """Fourth order, with four applications of the block a step."""

    stage_times = (0.0, 0.5, 0.5, 1.0)
    tableau = ((0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6))
