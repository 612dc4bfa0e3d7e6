"""Depth rules: how one loop moves the state, and when to stop. Each is a file here."""

from .base import RULES, DepthRule

__all__ = ["RULES", "DepthRule"]
