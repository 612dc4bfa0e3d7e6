"""Least-squares fits of shared weights to those of several layers.

The error of a matrix W is tr(ΔᵀGΔ): that of its outputs, where G is its inputs' Gram matrix.
"""

from typing import NamedTuple

import numpy as np

_RIDGE = 1e-4  # Of a system's mean diagonal, for directions that the inputs never took.


class Targets(NamedTuple):
    """What a source should give. Each array has a row for each of `times`."""

    times: np.ndarray
    tensors: dict[str, np.ndarray]
    grams: dict[str, list[np.ndarray]]  # By matrix. With none, the bare weights are fitted.

    def gram(self, name: str, layers: int | slice = slice(None)) -> np.ndarray:
        """Summed over some layers."""
        if name not in self.grams:
            count = np.size(self.times[layers])
            return count * np.eye(self.tensors[name].shape[1])
        found = self.grams[name][layers]
        return (
            np.asarray(found, np.float64)
            if isinstance(layers, int)
            else sum(found, np.zeros(found[0].shape))
        )

    def common(self, name: str) -> np.ndarray:
        """The one tensor that serves all layers best (RegMean; Jin et al. 2023)."""
        mean = self.tensors[name].mean(0, np.float64)
        if name not in self.grams:
            return mean
        pull = sum(self.gram(name, i) @ (own - mean) for i, own in enumerate(self.tensors[name]))
        return mean + damped_solve(self.gram(name), np.asarray(pull))


def _damped(matrix: np.ndarray, ridge: float = _RIDGE) -> np.ndarray:
    return matrix + (ridge * np.diag(matrix).mean() or 1.0) * np.eye(len(matrix))


def damped_solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.linalg.solve(_damped(matrix), right)


def factorise(matrix: np.ndarray, gram: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The best A·B of at most that rank: a whitened SVD, as in SVD-LLM (Wang et al. 2025).

    A = W·V and B = Vᵀ need no inverse, so at full rank they are exact. Then each column of A and
    its row of B get one size, so that both train.
    """
    matrix, gram = np.asarray(matrix, np.float64), _damped(gram, _RIDGE / 100)
    if len(matrix) >= matrix.shape[1]:
        directions = np.linalg.eigh(matrix.T @ gram @ matrix)[1][:, ::-1][:, :rank]
    else:
        values, vectors = np.linalg.eigh(gram)
        whitened = (vectors * np.sqrt(np.abs(values))).T @ matrix
        directions = np.linalg.svd(whitened, full_matrices=False)[2][:rank].T
    first = matrix @ directions
    sizes = np.sqrt(np.linalg.norm(first, axis=0))
    return first / np.where(sizes > 0, sizes, 1), (directions * sizes).T


def affine_fit(inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A kernel and a bias. Outputs that do not vary give a kernel of zero."""
    x, y = (np.asarray(z, np.float64) for z in (inputs, outputs))
    centred = x - x.mean(0)
    kernel = damped_solve(centred.T @ centred, centred.T @ (y - y.mean(0)))
    return kernel, y.mean(0) - x.mean(0) @ kernel
