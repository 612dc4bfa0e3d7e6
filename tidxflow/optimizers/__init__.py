"""Optimisers, each a file here, and the clipping and schedule around them."""

from .base import OPTIMIZERS, UpdateRule
from .optimizer import Optimizer, OptimizerSpec, Schedule

__all__ = ["OPTIMIZERS", "Optimizer", "OptimizerSpec", "Schedule", "UpdateRule"]
