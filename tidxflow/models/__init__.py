"""A model is an embedding, a schedule of segments, and a head. Start at `segment.py`."""

from .context import Context
from .injections import INJECTIONS
from .language_model import LanguageModel
from .mixers import MIXERS, Mixer
from .parameters import (
    Params,
    count_parameters,
    declared,
    initial_values,
    parameters,
    with_parameters,
)
from .rules import RULES, DepthRule
from .sources import SOURCES, WeightSource
from .tensors import Group, Tensor, matrix
from .unroll import Layer, unroll

__all__ = [
    "INJECTIONS",
    "MIXERS",
    "RULES",
    "SOURCES",
    "Context",
    "DepthRule",
    "Group",
    "LanguageModel",
    "Layer",
    "Mixer",
    "Params",
    "Tensor",
    "WeightSource",
    "count_parameters",
    "declared",
    "initial_values",
    "matrix",
    "parameters",
    "unroll",
    "with_parameters",
]
