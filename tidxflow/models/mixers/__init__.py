"""Mixers: what a block mixes its activations with. Each is a file here."""

from .base import MIXERS, Mixer

__all__ = ["MIXERS", "Mixer"]
