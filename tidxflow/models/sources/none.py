"""No sharing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..tensors import Group, Weights, params, values
from .base import SOURCES, Precomputed, WeightSource, layer_rows


class PerLayer(Precomputed):
    """A separate source of one kind for each layer."""

    def __init__(self, make: Callable[[], WeightSource], depth: int) -> None:
        self.layers = nnx.List([make() for _ in range(depth)])

    def precompute(self, times: np.ndarray) -> Weights:
        depth = len(self.layers)
        weights = [layer.at((i + 1) / depth) for i, layer in enumerate(self.layers)]
        return layer_rows(jax.tree.map(lambda *xs: jnp.stack(xs), *weights), times, depth)

    def flops(self) -> int:
        return self.layers[0].flops()


@SOURCES.register
class Independent(Precomputed):
    """Separate tensors for each layer."""

    class Options(WeightSource.Options):
        depth: int

    accepts_any_t = False

    def __init__(self, group: Group, config: Options) -> None:
        self.depth = config.depth
        self.layers = params({name: t.stacked(self.depth) for name, t in group.tensors.items()})

    def precompute(self, times: np.ndarray) -> Weights:
        return layer_rows(values(self.layers), times, self.depth)

    @classmethod
    def for_own_source(cls, make: Callable[[], WeightSource], config: Options) -> WeightSource:
        return PerLayer(make, config.depth)
