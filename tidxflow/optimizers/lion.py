"""Lion (Chen et al. 2023)."""

import optax

from .base import OPTIMIZERS, DecayingRule, Transformation


@OPTIMIZERS.register
class Lion(DecayingRule):
    """The sign of the momentum."""

    learning_rate = 3e-4

    def for_the_rest(self) -> Transformation:
        return optax.scale_by_lion(self.config.beta1, self.config.beta2)
