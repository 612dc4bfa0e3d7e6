"""Low-rank terms for each layer: as a way of sharing, and as LoRA adapters."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...options import option
from ..fitting import Targets, factorise
from ..spec import BlockSpec
from ..tensors import Group, Tensor, Weights, assign, normal, params, values
from ..time import layer_index
from .base import SOURCES, Precomputed, Terms, WeightSource, layer_rows
from .none import Independent, PerLayer
from .shared import Shared


class Factors(NamedTuple):
    down: Weights
    up: Weights


class LowRankTerms(Precomputed):
    """A term A·B per layer and matrix, which starts at zero."""

    def __init__(self, group: Group, depth: int, rank: int) -> None:
        self.depth, shapes = depth, {name: t.shape for name, t in group.matrices.items()}
        self.down = params(
            {n: Tensor((depth, i, rank), normal(i**-0.5), "factor") for n, (i, _) in shapes.items()}
        )
        self.up = params(
            {n: Tensor((depth, rank, o), role="factor") for n, (_, o) in shapes.items()}
        )

    def precompute(self, times: np.ndarray) -> Factors:
        return Factors(*(layer_rows(values(f), times, self.depth) for f in (self.down, self.up)))

    def assemble(self, row: Factors) -> Weights:
        return {name: down @ row.up[name] for name, down in row.down.items()}

    def factors(self, t: float) -> dict[str, Terms]:
        i = layer_index(t, self.depth)
        return {name: [[self.down[name][i], self.up[name][i]]] for name in self.down}

    def flops(self) -> int:
        return sum(2 * math.prod(d.shape[1:]) * self.up[n].shape[2] for n, d in self.down.items())


class Ranked(WeightSource.Options):
    depth: int
    rank: int = option(
        8, "Of `low_rank`'s terms, or of every `basis`; 0 goes by `model.basis_keep`.", least=0
    )


@SOURCES.register
class LowRank(LowRankTerms):
    """Shared tensors plus a low-rank term for each layer."""

    class Options(Ranked):
        own_vectors: bool = option(False, "Each layer keeps its own norms, biases and the like.")

    accepts_any_t = False
    ties_matrices = has_factors = True
    size_option = "rank"

    def __init__(self, group: Group, config: Options) -> None:
        super().__init__(group, config.depth, config.rank)
        shared = group.matrices if config.own_vectors else group.tensors
        self.base = params(shared)
        own = {name: t for name, t in group.tensors.items() if name not in shared}
        self.layers = params({name: t.stacked(self.depth) for name, t in own.items()})

    def precompute(self, times: np.ndarray) -> tuple[Factors, Weights]:  # type: ignore[override]
        return super().precompute(times), layer_rows(values(self.layers), times, self.depth)

    def assemble(self, row: tuple[Factors, Weights]) -> Weights:  # type: ignore[override]
        base, terms = values(self.base), super().assemble(row[0])
        return base | row[1] | {name: base[name] + term for name, term in terms.items()}

    def factors(self, t: float) -> dict[str, Terms]:
        return {name: [[self.base[name][...]], *own] for name, own in super().factors(t).items()}

    def fit(self, targets: Targets) -> None:
        common = {name: targets.common(name) for name in self.base}
        assign(self.base, common)
        assign(self.layers, {name: targets.tensors[name] for name in self.layers})
        for name in self.down:
            down, up = np.array(self.down[name][...]), np.zeros(self.up[name].shape)
            for i, own in enumerate(targets.tensors[name]):
                a, b = factorise(own - common[name], targets.gram(name, i), up.shape[1])
                used = np.flatnonzero(b.any(1))  # The other terms start as a new model's do.
                down[i][:, used], up[i][used] = a[:, used], b[used]
            assign(self.down, {name: down})
            assign(self.up, {name: up})

    @classmethod
    def for_group(cls, group: Group, config: Options, slot: str) -> WeightSource:
        if group.matrices:
            return cls(group, config)
        return Independent(group, config) if config.own_vectors else Shared(group)  # type: ignore[arg-type]

    @classmethod
    def for_own_source(cls, make: Callable[[], WeightSource], config: Options) -> WeightSource:
        return PerLayer(make, config.depth) if config.own_vectors else make()

    @classmethod
    def config_problems(cls, config: Options, block: BlockSpec) -> Iterator[str]:
        if not config.rank:
            yield "model.rank must be at least 1. For no terms, use model.sharing=shared."
