import jax.numpy as jnp

import tidxflow


class Momentum(tidxflow.DepthRule):
    """A heavy-ball step: the block pushes a velocity, and the velocity moves the state."""

    class Options(tidxflow.DepthRule.Options):
        friction: float = tidxflow.option(0.5, "Share of velocity lost a step.", least=0, most=1)

    def start(self, x):
        return x, jnp.zeros_like(x)

    def step(self, carry, block, index):
        x, velocity = carry
        velocity = (1 - self.config.friction) * velocity + block(x)
        return x + velocity, velocity

    def finish(self, carry, context):
        return carry[0]
