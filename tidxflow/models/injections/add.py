"""Input injection (Yang et al. 2024)."""

from .base import INJECTIONS, Additive


@INJECTIONS.register
class Add(Additive):
    """h + e."""
