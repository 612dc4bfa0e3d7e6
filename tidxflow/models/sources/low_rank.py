"""Low-rank terms for each layer: as a way of sharing, and as LoRA adapters."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...options import option
from ..spec import BlockSpec
from ..tensors import Group, Tensor, Weights, normal, params, values
from .base import SOURCES, Precomputed, WeightSource, layer_rows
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

    def flops(self) -> int:
        return sum(2 * math.prod(d.shape[1:]) * self.up[n].shape[2] for n, d in self.down.items())


@SOURCES.register
class LowRank(LowRankTerms):
    """Shared tensors plus a low-rank term for each layer."""

    class Options(WeightSource.Options):
        depth: int
        rank: int = option(
            8, "Of `low_rank`'s terms, or of every `basis`; 0 goes by `model.basis_keep`.", least=0
        )

    accepts_any_t = False
    ties_matrices = has_factors = True

    def __init__(self, group: Group, config: Options) -> None:
        super().__init__(group, config.depth, config.rank)
        self.base = params(group.tensors)

    def assemble(self, row: Factors) -> Weights:
        base = values(self.base)
        return base | {name: base[name] + term for name, term in super().assemble(row).items()}

    @classmethod
    def for_group(cls, group: Group, config: Options, slot: str) -> WeightSource:
        return cls(group, config) if group.matrices else Shared(group)

    @classmethod
    def config_problems(cls, config: Options, block: BlockSpec) -> Iterator[str]:
        if not config.rank:
            yield "model.rank must be at least 1. For no terms, use model.sharing=shared."
