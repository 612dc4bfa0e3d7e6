"""What every injection is given and must provide."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ...kernels.dense import product
from ...options import option
from ...parts import Part, PartConfig, Registry
from ..context import Activations, Context
from ..spec import BlockSpec

_CUT = 3.0  # Standard deviations.


class Injection(nnx.Module, Part):
    """By itself it does nothing: the input is the first state, and does not enter again."""

    injects: ClassVar[bool] = False

    def __init__(self, config: PartConfig, block: BlockSpec) -> None:
        self.config, self.block = config, block

    def start(self, e: Activations, context: Context) -> tuple[Activations, Activations | None]:
        """The first state, and what `__call__` needs of the input `e`."""
        return e, None

    def __call__(self, state: Activations, injected: Activations | None) -> Activations:
        """What the blocks read in one loop."""
        return state

    def finish(self, state: Activations) -> Activations:
        return state

    def flops(self) -> tuple[int, int]:
        """Forward FLOPs per token: once, and in each loop."""
        return 0, 0


class Additive(Injection):
    """The blocks read carried(state) + embedded(e), from a state that starts without `e`."""

    class Options(Injection.Options):
        width: int
        initial_state: str = option(
            "zero", "The state before the first loop, with an injection.", ("zero", "random")
        )

    config: Options
    injects = True

    def embedded(self, e: Activations) -> Activations:
        return e

    def carried(self, state: Activations) -> Activations:
        return state

    @property
    def noise_scale(self) -> float:
        return math.sqrt(2 / 5)

    def fixed_state(self) -> np.ndarray:
        """Outside training every token starts from it, so that scores repeat."""
        draw = np.random.RandomState(0).standard_normal(self.config.width).clip(-_CUT, _CUT)
        return (self.noise_scale * draw * (self.config.initial_state == "random")).astype("f4")

    def start(self, e: Activations, context: Context) -> tuple[Activations, Activations]:
        state = jnp.broadcast_to(self.fixed_state(), e.shape)
        if self.config.initial_state == "random" and context.dropout_key is not None:
            state = self.noise_scale * context.draw(
                lambda key, shape: jax.random.truncated_normal(key, -_CUT, _CUT, shape), e
            )
        return state, self.embedded(e)

    def __call__(self, state: Activations, injected: Activations | None) -> Activations:
        assert injected is not None
        return self.carried(state) + injected

    def times(self, x: Activations, matrix: nnx.Param[jax.Array]) -> Activations:
        return product(x.astype(self.block.precision.dtype), matrix[...], jnp.dtype("float32"))


INJECTIONS = Registry(Injection, __package__, "model.inject={}")
