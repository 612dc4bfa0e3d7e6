"""Weight sources: where a group of tensors comes from at depth t. Each is a file here."""

from .base import SOURCES, WeightSource

__all__ = ["SOURCES", "WeightSource"]
