"""No injection."""

from .base import INJECTIONS, Injection


@INJECTIONS.register
class NoInjection(Injection):
    """The input is the first state."""
