"""Adam (Kingma and Ba 2015)."""

import optax

from .base import OPTIMIZERS, Transformation, UpdateRule


@OPTIMIZERS.register
class Adam(UpdateRule):
    """Adam, with no weight decay."""

    learning_rate = 2e-3

    def for_the_rest(self) -> Transformation:
        return optax.scale_by_adam(self.config.beta1, self.config.beta2)
