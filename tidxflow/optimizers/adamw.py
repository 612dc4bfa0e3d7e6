"""AdamW (Loshchilov and Hutter 2019)."""

from .adam import Adam
from .base import OPTIMIZERS, DecayingRule


@OPTIMIZERS.register
class AdamW(DecayingRule, Adam):
    """Adam, with decoupled weight decay."""
