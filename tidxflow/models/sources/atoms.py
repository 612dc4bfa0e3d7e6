"""A mix of whole matrices (MASA; Zhussip et al. 2025), with coefficients from t."""

import jax
import jax.numpy as jnp
import numpy as np

from ...options import option
from ..tensors import Group, Weights, params, values
from ..time import EMBEDDING, TimeNetwork
from .base import SOURCES, Precomputed, Terms, WeightSource
from .shared import Shared


@SOURCES.register
class Atoms(Precomputed):
    """W(t) = Σ cₛ(t)·Dₛ, with atoms D and coefficients c of its own for each matrix."""

    class Options(WeightSource.Options):
        time_features: str
        atoms: int = option(2, "Whole matrices that each layer's is a mix of.", least=1)

    ties_matrices = True

    def __init__(self, group: Group, config: Options) -> None:
        self.count, self.names = config.atoms, tuple(group.matrices)
        self.atoms = params({name: t.stacked(self.count) for name, t in group.matrices.items()})
        self.base = params({n: t for n, t in group.tensors.items() if n not in self.names})
        self.time = TimeNetwork(config.time_features, EMBEDDING, len(self.names) * self.count)

    def precompute(self, times: np.ndarray) -> jax.Array:
        found = self.time(times).reshape(len(times), len(self.names), self.count)
        return (1 + found) * self.count**-0.5

    def assemble(self, row: jax.Array) -> Weights:
        atoms = values(self.atoms)
        mixed = {name: jnp.tensordot(row[i], atoms[name], 1) for i, name in enumerate(self.names)}
        return values(self.base) | mixed

    def factors(self, t: float) -> dict[str, Terms]:
        rows = zip(self.names, self.precompute(np.array([t]))[0], strict=True)
        return {n: [[self.atoms[n][i], c] for i, c in enumerate(row)] for n, row in rows}

    def flops(self) -> int:
        return 2 * sum(atoms.tensor.size for atoms in self.atoms.values())

    @classmethod
    def for_group(cls, group: Group, config: Options, slot: str) -> WeightSource:
        return cls(group, config) if group.matrices else Shared(group)
