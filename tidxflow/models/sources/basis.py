"""Basis Sharing (Wang et al. 2024)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...options import option
from ..fitting import Targets, factorise
from ..tensors import Group, Tensor, Weights, assign, normal, params, values
from ..time import layer_index
from .base import SOURCES, Precomputed, Terms, WeightSource, layer_rows
from .low_rank import Ranked
from .none import PerLayer


class Family(NamedTuple):
    """Matrices with one basis. It has the first one's name."""

    names: tuple[str, ...]
    layers: int  # Neighbours that share it.
    rank: int


@SOURCES.register
class Basis(Precomputed):
    """W = B·C: neighbouring layers share B, and each keeps its own C and other tensors."""

    class Options(Ranked):
        basis_group: int = option(2, "Neighbouring layers that share a basis.", least=1)
        basis_keep: float = option(
            0.5, "Size of the bases and coefficients, over that of the whole matrices.", above=0
        )

    accepts_any_t = False
    has_factors = True
    size_option = "basis_keep"

    def __init__(self, group: Group, config: Options) -> None:
        self.depth, matrices = config.depth, group.matrices
        together = (
            [tuple(matrices)] if group.joined and matrices else [(name,) for name in matrices]
        )
        self.families = tuple(self._family(names, matrices, config) for names in together)
        bases, own = {}, {n: t.stacked(self.depth) for n, t in group.tensors.items()}
        for names, layers, rank in self.families:
            inputs = matrices[names[0]].shape[0]
            shape = (math.ceil(self.depth / layers), inputs, rank)
            bases[names[0]] = Tensor(shape, normal(rank**-0.5), "factor", ("fsdp", None))
            for name in names:  # B·C then starts at the size that the whole matrix would.
                shape = (self.depth, rank, matrices[name].shape[1])
                own[name] = dataclasses.replace(own[name], shape=shape, role="factor")
        self.bases, self.layers = params(bases), params(own)

    @staticmethod
    def _family(names: tuple[str, ...], matrices: dict[str, Tensor], config: Options) -> Family:
        inputs, outputs = matrices[names[0]].shape[0], sum(matrices[n].shape[1] for n in names)
        # As published for GPT-2: a matrix that narrows, such as the MLP's last, is alone.
        layers = 1 if inputs > outputs else min(config.basis_group, config.depth)
        whole = config.depth * inputs * outputs
        per_rank = math.ceil(config.depth / layers) * inputs + config.depth * outputs
        rank = config.rank or max(math.floor(config.basis_keep * whole / per_rank), 1)
        return Family(names, layers, min(rank, inputs, layers * outputs))

    def precompute(self, times: np.ndarray) -> tuple[Any, Weights]:
        return layer_index(times, self.depth), layer_rows(values(self.layers), times, self.depth)

    def assemble(self, row: tuple[Any, Weights]) -> Weights:
        layer, weights = row[0], dict(row[1])
        for names, layers, _ in self.families:
            basis = jnp.asarray(self.bases[names[0]][...])[layer // layers]
            weights |= {name: basis @ weights[name] for name in names}
        return weights

    def factors(self, t: float) -> dict[str, Terms]:
        i = layer_index(t, self.depth)
        return {
            name: [[self.bases[names[0]][i // layers], self.layers[name][i]]]
            for names, layers, _ in self.families
            for name in names
        }

    def fit(self, targets: Targets) -> None:
        own = dict(targets.tensors)
        for names, layers, rank in self.families:
            whole = np.concatenate([targets.tensors[name] for name in names], -1)
            bases, coefficients = np.array(self.bases[names[0]][...]), []
            for i, basis in enumerate(bases):
                near = slice(i * layers, (i + 1) * layers)
                a, b = factorise(np.hstack([*whole[near]]), targets.gram(names[0], near), rank)
                basis[:, : len(b)] = a
                coefficients += np.hsplit(np.pad(b, ((0, rank - len(b)), (0, 0))), len(whole[near]))
            ends = np.cumsum([targets.tensors[name].shape[-1] for name in names[:-1]], dtype=int)
            own |= dict(zip(names, np.split(np.stack(coefficients), ends, -1), strict=True))
            assign(self.bases, {names[0]: bases})
        assign(self.layers, own)

    def flops(self) -> int:
        return sum(
            2 * self.bases[names[0]].shape[1] * rank * self.layers[name].shape[2]
            for names, _, rank in self.families
            for name in names
        )

    @classmethod
    def for_own_source(cls, make: Callable[[], WeightSource], config: Options) -> WeightSource:
        return PerLayer(make, config.depth)

    @classmethod
    def config_defaults(cls, section: Any) -> dict[str, int]:
        return {"rank": 0}

    @classmethod
    def unused_options(cls, config: Options) -> dict[str, str]:
        return {"basis_keep": "model.rank=0"} if config.rank else {}
