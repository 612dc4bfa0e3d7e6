"""Heun's method."""

from ._runge_kutta import RungeKutta
from .base import RULES


@RULES.register
class Heun(RungeKutta):
    """Second order, with two applications of the block a step."""

    stage_times = (0.0, 1.0)
    tableau = ((0.0, 1 / 2), (1.0, 1 / 2))
