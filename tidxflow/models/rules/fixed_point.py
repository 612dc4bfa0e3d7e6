"""A deep equilibrium (Bai et al. 2019)."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from ...parts.options import option
from ..auxiliary import Aux
from ..context import Activations
from ..depth import Index
from ..sources import SOURCES
from ..spec import BlockSpec
from ._solver import Iterate, anderson_step, with_implicit_gradient
from .base import RULES, Apply, DepthRule, EquilibriumRule

_UNPENALISED_GAIN = 0.6
_NUDGE = 0.05  # Of the solution's norm.


@RULES.register
class FixedPoint(EquilibriumRule):
    """Solves z = x + block(z), with implicit gradients."""

    class Options(DepthRule.Options):
        expansion_cost: float = option(
            1.0,
            "Weight of the auxiliary loss that keeps a fixed-point block contracting, so that the "
            "solver converges.",
            least=0,
            inherited=False,
        )
        solver_steps: int = option(
            12,
            "Maximum iterations of the fixed-point solver, in the forward and the backward pass.",
            least=1,
            limit=10_000,
            inherited=False,
        )
        solver_tolerance: float = option(
            0.01,
            "Relative residual below which the fixed-point solver stops.",
            above=0,
            inherited=False,
        )

    config: Options

    @property
    def max_steps(self) -> int:
        return self.config.solver_steps

    def start(self, x: Activations) -> Iterate:
        return Iterate.first(x)

    def step(self, carry: Iterate, block: Apply, index: Index) -> Iterate:
        return anderson_step(block, carry, index, self.config.solver_tolerance)

    def has_converged(self, carry: Iterate) -> jax.Array:
        return carry.done.all()

    def attach_gradient(
        self, mapping: Partial, carry: Iterate, steps: Index
    ) -> tuple[Activations, Aux]:
        solution = carry.z
        z, block_aux = mapping(solution)
        residual = jnp.linalg.norm(lax.stop_gradient(z) - solution) / jnp.linalg.norm(solution)
        solver_aux = Aux(
            losses={("loss",): self._expansion_cost(mapping, solution, z)},
            metrics={("solver_residual",): residual, ("solver_steps",): jnp.float32(steps)},
        )
        frozen = lax.stop_gradient(mapping)
        _, pull_back = jax.vjp(lambda y: frozen(y)[0], solution)
        z = with_implicit_gradient(z, pull_back, self.max_steps, self.config.solver_tolerance)
        return z, block_aux | solver_aux

    def _expansion_cost(self, mapping: Partial, z: Activations, image: Activations) -> jax.Array:
        """Penalises the map's gain along the residual, the direction that converges slowest.

        Without it, training soon leaves the solver no fixed point to find.
        """
        residual = image - z
        size = _NUDGE * jnp.linalg.norm(z)
        nudge = lax.stop_gradient(size * residual / (jnp.linalg.norm(residual) + 1e-20))
        moved = mapping(z + nudge)[0] - image
        gain = jnp.sqrt((moved * moved).sum() + 1e-20) / size
        return self.config.expansion_cost * jax.nn.relu(gain - _UNPENALISED_GAIN) ** 2

    def advance(
        self, x: Activations, block: Apply, index: Index, injected: Activations
    ) -> Activations:
        return injected + block(x)

    def summed_updates(self, loops: int) -> int:
        return 36  # So that it starts as a contraction.

    def analysed_steps(self, loops: int) -> int:
        return self.max_steps

    def forward_passes(self, loops: int) -> int:
        """With the solver run to its limit."""
        return self.max_steps

    def training_passes(self, loops: int) -> int:
        """With both solvers run to their limit."""
        return 2 * self.max_steps + 6

    @classmethod
    def config_problems(cls, config: Options, block: BlockSpec) -> Iterator[str]:
        if not block.source.part.is_constant:
            constant = SOURCES.naming(lambda source: source.is_constant)
            yield f"A fixed point needs the same block at every iteration: set {constant}."
