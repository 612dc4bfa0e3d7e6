"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near 1.

It computes what `optax.contrib.scale_by_muon` does and has its state, in fewer products or
launches.
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from ..kernels.backends import pad_to, platform
from ..models import Params
from ..options import option
from .base import OPTIMIZERS, DecayingRule, Transformation

Matrices = Float[Array, "count rows columns"]  # With no more rows than columns.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_LAUNCH_BOUND = 512  # Up to this size, a product takes an accelerator no longer than its launch.


def _factor(gram: jax.Array) -> jax.Array:
    """One Newton-Schulz step multiplies X by this polynomial of XXᵀ."""
    a, b, c = _COEFFICIENTS
    eye = np.eye(gram.shape[-1], dtype=np.float32)
    return a * eye + (b * eye + c * gram) @ gram


def orthogonalise(x: Matrices) -> Matrices:
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8
    # Iterating on XXᵀ alone is cheaper for a wide X, but needs true float32 products.
    if platform() == "cpu" and x.shape[2] > 1.5 * x.shape[1]:
        gram = x @ x.mT
        total = factor = _factor(gram)
        for _ in range(_ITERATIONS - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            total = factor @ total
        return total @ x
    for _ in range(_ITERATIONS):
        x = _factor(x @ x.mT) @ x
    return x


def _together(stacks: list[Matrices]) -> list[Matrices]:
    """Matrices of one shape share each launch. Rows of zeros let a small one join square ones."""
    groups, results = collections.defaultdict(list), {}
    for i, (_, rows, columns) in enumerate(x.shape for x in stacks):
        groups[columns if columns <= _LAUNCH_BOUND else rows, columns].append(i)
    for (rows, _), members in groups.items():
        done = orthogonalise(jnp.concatenate([pad_to(stacks[i], 1, rows) for i in members]))
        for i in members:
            count, own_rows, _ = stacks[i].shape
            results[i], done = done[:count, :own_rows], done[count:]
    return [results[i] for i in range(len(stacks))]


def _orthogonalise_all(tensors: list[jax.Array]) -> list[jax.Array]:
    def turned(x: jax.Array, like: jax.Array) -> jax.Array:
        return x.mT if like.shape[-2] > like.shape[-1] else x

    stacks = [turned(x, x).reshape(-1, *sorted(x.shape[-2:])) for x in tensors]  # By layer.
    # On a CPU, a batch of them all leaves the cache, and takes longer.
    done = map(orthogonalise, stacks) if platform() == "cpu" else _together(stacks)
    return [
        max(1, x.shape[-1] / x.shape[-2]) ** 0.5 * turned(y, x).reshape(x.shape)
        for x, y in zip(tensors, done, strict=True)
    ]


def scale_by_muon(beta: float) -> Transformation:
    """With Nesterov momentum, on tensors whose last two axes are (inputs, outputs)."""

    def init(params: Params) -> optax.contrib.MuonState:
        zeros = optax.tree.zeros_like(params)
        return optax.contrib.MuonState(jnp.int32(0), zeros, jnp.array(_COEFFICIENTS))

    def update(
        grads: Params, state: optax.contrib.MuonState, params: Params | None = None
    ) -> tuple[Params, optax.contrib.MuonState]:
        count = optax.safe_increment(state.count)
        mu = optax.tree.update_moment(grads, state.mu, beta, 1)
        old, new = beta / (1 - beta ** (count + 1)), (1 - beta) / (1 - beta**count)
        ahead, tree = jax.tree.flatten(jax.tree.map(lambda m, g: old * m + new * g, mu, grads))
        return jax.tree.unflatten(tree, _orthogonalise_all(ahead)), state._replace(
            count=count, mu=mu
        )

    # A chain, because stored optimiser states have its paths.
    return optax.chain(Transformation(init, update), optax.identity())


@OPTIMIZERS.register
class Muon(DecayingRule):
    """Muon for block matrices, and Adam for the rest."""

    class Options(DecayingRule.Options):
        adam_ratio: float = option(0.3, "With Muon, Adam's rate over Muon's.", above=0)

    learning_rate = 0.02

    def for_matrices(self) -> Transformation:
        return self.decayed(scale_by_muon(self.config.beta1))

    def for_the_rest(self) -> Transformation:
        adam = optax.scale_by_adam(self.config.beta1, self.config.beta2)
        return optax.chain(adam, optax.scale(self.config.adam_ratio))
