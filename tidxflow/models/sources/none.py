"""No sharing."""

from collections.abc import Callable
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..fitting import Targets
from ..tensors import Group, Tensor, Weights, assign, params, values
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

    @classmethod
    def holding(cls, stacks: Weights) -> "Independent":
        """One that holds these tensors, which are stacked by layer."""
        group = Group({name: Tensor(x.shape[1:]) for name, x in stacks.items()})
        source = cls(group, SimpleNamespace(depth=len(next(iter(stacks.values())))))  # type: ignore[arg-type]
        assign(source.layers, stacks)
        return source

    def precompute(self, times: np.ndarray) -> Weights:
        return layer_rows(values(self.layers), times, self.depth)

    def fit(self, targets: Targets) -> None:
        assign(self.layers, targets.tensors)

    @classmethod
    def for_own_source(cls, make: Callable[[], WeightSource], config: Options) -> WeightSource:
        return PerLayer(make, config.depth)
