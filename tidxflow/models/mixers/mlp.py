"""The position-wise MLP."""

import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from ...parts.options import option
from ..context import Activations, Cache, Context
from ..spec import BlockSpec
from ..tensors import Group, Weights, linear, linears, matrix, with_biases
from .base import MIXERS, Circuit, Mixer

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": lambda x: 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5)),
    "gelu_tanh": jax.nn.gelu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
    "swiglu": jax.nn.silu,  # Of a second map, which gates the first.
}


def gated_ratio(ungated_ratio: float, width: int) -> float:
    """The `mlp_ratio` at which SwiGLU's three matrices are about as large as an ungated MLP's two.

    The hidden size is a multiple of a power of two, which suits tiles and most meshes.
    """
    unit = math.gcd(width, max(8, 2 ** (width.bit_length() - 5)))
    hidden = unit * round(2 / 3 * ungated_ratio * width / unit)
    return hidden / width


@MIXERS.register
class MLP(Mixer):
    """Two linear maps around an activation."""

    class Options(Mixer.Options):
        mlp_ratio: float = option(
            4.0,
            "The MLP's hidden size, as a multiple of `model.width`. With the default recipe's "
            "`swiglu`, it is about two thirds of this unless you set it, for as many parameters.",
            above=0,
            limit=1_000,
        )
        mlp_bias: bool = option(False, "Add a bias to each of the MLP's linear maps.")
        activation: str = option(
            "swiglu",
            "The MLP's activation. `relu2` is squared ReLU; `swiglu` adds a gating matrix.",
            tuple(ACTIVATIONS),
        )

    config: Options
    kernels = ()
    cuts_at_examples = True
    can_be_bidirectional = True

    @property
    def is_gated(self) -> bool:
        """Whether a second map gates the first, as in SwiGLU."""
        return self.config.activation == "swiglu"

    def groups(self) -> dict[str, Group]:
        width = self.config.width
        biased = self.config.mlp_bias
        hidden = round(width * self.config.mlp_ratio)
        inputs = dict.fromkeys(("up", "gate") if self.is_gated else ("up",), matrix(width, hidden))
        return {
            "input": Group(with_biases(inputs, biased), joined=self.is_gated),
            "output": Group(with_biases({"down": self.output_matrix(hidden)}, biased)),
        }

    def __call__(
        self, weights: Weights, x: Activations, cache: Cache, context: Context
    ) -> tuple[Activations, Cache]:
        activation = ACTIVATIONS[self.config.activation]
        if self.is_gated:
            up, gate = linears(weights, ("up", "gate"), x)
            hidden = up * activation(gate)
        else:
            hidden = activation(linear(weights, "up", x))
        return linear(weights, "down", hidden), cache

    def init_cache(self, batch: int, length: int, dtype: jnp.dtype) -> Cache:
        return ()

    def circuits(self, weights: Weights) -> dict[str, Circuit]:
        return {"MLP": (np.asarray(weights["up"])[None], np.asarray(weights["down"])[None])}

    @classmethod
    def config_problems(cls, config: Options, block: BlockSpec) -> Iterator[str]:
        if round(config.width * config.mlp_ratio) < 1:
            yield f"model.mlp_ratio={config.mlp_ratio} leaves the MLP no hidden unit."
