"""Muon (Jordan et al. 2024): momentum whose singular values are all brought near 1.

It computes what `optax.contrib.scale_by_muon` does and has its state, in fewer matmuls or
launches. On a mesh, each device orthogonalises only its share of the matrices.
"""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from ..aliases import Settings
from ..kernels.backends import pad_to
from ..kernels.execution import CPU_PLAN, ExecutionPlan
from ..models import Params
from ..parts.options import option
from ._whole_matrices import Matrices, has_several_devices, map_over_devices
from .base import OPTIMIZERS, DecayingRule, Transformation

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_LAUNCH_BOUND = 512  # Up to this size, a matmul takes an accelerator no longer than its launch.


def _factor(gram: jax.Array) -> jax.Array:
    """One Newton-Schulz step multiplies X by this polynomial of XXᵀ."""
    a, b, c = _COEFFICIENTS
    eye = np.eye(gram.shape[-1], dtype=np.float32)
    return a * eye + (b * eye + c * gram) @ gram


def orthogonalise(x: Matrices, plan: ExecutionPlan) -> Matrices:
    """Brings the singular values of wide or square matrices near 1, by Newton-Schulz iteration."""
    x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8
    # Iterating on XXᵀ alone is cheaper for a wide X, but needs true float32 matmuls.
    if not plan.rounds_matmuls and x.shape[2] > 1.5 * x.shape[1]:
        wide = lax.optimization_barrier(x)  # If XLA folds a transpose in, a CPU is slower.
        gram = wide @ wide.mT
        factor = _factor(gram)
        total = factor
        for _ in range(_ITERATIONS - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            total = factor @ total
        return total @ x
    for _ in range(_ITERATIONS):
        x = _factor(x @ x.mT) @ x
    return x


def _orthogonalise_in_batches(stacks: list[Matrices], plan: ExecutionPlan) -> list[Matrices]:
    """Matrices of one shape share each launch. Rows of zeros let a small one join square ones."""
    batches = collections.defaultdict(list)
    for i, stack in enumerate(stacks):
        _, rows, columns = stack.shape
        padded_rows = columns if columns <= _LAUNCH_BOUND else rows
        batches[padded_rows, columns].append(i)

    results = {}
    for (padded_rows, _), members in batches.items():
        padded = [pad_to(stacks[i], 1, padded_rows) for i in members]
        batch = jnp.concatenate(padded)
        if has_several_devices():
            remaining = map_over_devices(functools.partial(orthogonalise, plan=plan), batch)
        else:
            remaining = orthogonalise(batch, plan)
        for i in members:
            count, rows, _ = stacks[i].shape
            results[i] = remaining[:count, :rows]
            remaining = remaining[count:]
    return [results[i] for i in range(len(stacks))]


def _orthogonalise_all(tensors: list[jax.Array], plan: ExecutionPlan) -> list[jax.Array]:
    """Treats each index of the leading axes, such as layers or experts, as a matrix of its own."""

    def transposed_if_tall(x: jax.Array, like: jax.Array) -> jax.Array:
        return x.mT if like.shape[-2] > like.shape[-1] else x

    stacks = [transposed_if_tall(x, x).reshape(-1, *sorted(x.shape[-2:])) for x in tensors]
    if plan.batches_small_ops or has_several_devices():
        results = _orthogonalise_in_batches(stacks, plan)
    else:  # On a CPU, a batch of them all would not fit the cache.
        results = [orthogonalise(stack, plan) for stack in stacks]
    return [
        max(1, x.shape[-1] / x.shape[-2]) ** 0.5 * transposed_if_tall(y, x).reshape(x.shape)
        for x, y in zip(tensors, results, strict=True)
    ]


def scale_by_muon(beta: float, plan: ExecutionPlan = CPU_PLAN) -> Transformation:
    """Muon with Nesterov momentum, on tensors whose last two axes are (inputs, outputs)."""

    def init(params: Params) -> optax.contrib.MuonState:
        zeros = optax.tree.zeros_like(params)
        return optax.contrib.MuonState(jnp.int32(0), zeros, jnp.array(_COEFFICIENTS))

    def update(
        grads: Params, state: optax.contrib.MuonState, params: Params | None = None
    ) -> tuple[Params, optax.contrib.MuonState]:
        count = optax.safe_increment(state.count)
        momentum = optax.tree.update_moment(grads, state.mu, beta, 1)
        momentum_weight = beta / (1 - beta ** (count + 1))
        gradient_weight = (1 - beta) / (1 - beta**count)
        nesterov = jax.tree.map(
            lambda m, g: momentum_weight * m + gradient_weight * g, momentum, grads
        )
        leaves, structure = jax.tree.flatten(nesterov)
        updates = jax.tree.unflatten(structure, _orthogonalise_all(leaves, plan))
        return updates, state._replace(count=count, mu=momentum)

    # A chain, because stored optimiser states have its paths.
    return optax.chain(Transformation(init, update), optax.identity())


@OPTIMIZERS.register
class Muon(DecayingRule):
    """Muon for block matrices, and Adam for the rest."""

    class Options(DecayingRule.Options):
        adam_ratio: float = option(
            1.0,
            "With Muon, the learning rate of the tensors that Adam updates (embeddings, norms and "
            "gates), as a multiple of `optimizer.learning_rate`.",
            above=0,
        )

    learning_rate = 0.02
    orthogonalises = True

    @classmethod
    def config_defaults(cls, section: Any) -> Settings:
        return super().config_defaults(section) | {"beta1": 0.8}

    def for_matrices(self) -> Transformation:
        return self.decayed(scale_by_muon(self.config.beta1, self.plan))

    def for_the_rest(self) -> Transformation:
        adam = optax.scale_by_adam(self.config.beta1, self.config.beta2)
        return optax.chain(adam, optax.scale(self.config.adam_ratio))
