"""A deep equilibrium (Bai et al. 2019)."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from ...options import option
from ..context import Activations, Cache, Context
from ..sources import SOURCES
from ..spec import BlockSpec
from ._solver import implicit_gradient, solve
from .base import RULES, Apply, DepthRule, Index

if TYPE_CHECKING:
    from ..segment import Segment

_UNPENALISED_GAIN = 0.6


@RULES.register
class FixedPoint(DepthRule):
    """Solves z = x + block(z), with implicit gradients."""

    class Options(DepthRule.Options):
        expansion_cost: float = option(
            1.0, "Weight of the penalty that keeps the map contracting.", least=0, inherited=False
        )
        solver_steps: int = option(
            12, "Most iterations of the fixed-point solver.", least=1, inherited=False
        )
        solver_tolerance: float = option(
            0.01, "Relative residual at which the solver stops.", above=0, inherited=False
        )

    config: Options
    has_fixed_depth = False

    def run(
        self, segment: "Segment", x: Activations, cache: Cache, context: Context
    ) -> tuple[Activations, None]:
        block, limits = segment.block, (self.config.solver_steps, self.config.solver_tolerance)
        weights = block.at(1.0)
        frozen_weights, frozen_x = lax.stop_gradient((weights, x))

        def frozen(z: Activations) -> Activations:
            # One dropout mask for all iterations, or there would be no fixed point.
            return frozen_x + block(frozen_weights, z, None, context.child(0))[0]

        solution, steps = solve(frozen, frozen_x, *limits)
        own = context.child(0)
        z = x + block(weights, solution, None, own)[0]
        residual = jnp.linalg.norm(lax.stop_gradient(z) - solution) / jnp.linalg.norm(solution)
        context.aux.update(own.aux, solver_residual=residual, solver_steps=steps * 1.0)
        context.aux["loss"] = self._expansion_cost(
            lambda y: block(weights, y, None, context.child(0))[0], solution, z - x, z - solution
        )
        return implicit_gradient(jax.vjp(frozen, solution)[1], z, *limits), None

    def _expansion_cost(
        self, block: Apply, z: Activations, change: Activations, residual: Activations
    ) -> jax.Array:
        """Penalises the block's gain along the residual, the direction that converges slowest.

        Without it, training soon leaves the solver no fixed point to find.
        """
        size = 0.05 * jnp.linalg.norm(z)
        nudge = lax.stop_gradient(size * residual / (jnp.linalg.norm(residual) + 1e-20))
        moved = block(z + nudge) - change
        gain = jnp.sqrt((moved * moved).sum() + 1e-20) / size
        return self.config.expansion_cost * jax.nn.relu(gain - _UNPENALISED_GAIN) ** 2

    def advance(
        self, x: Activations, block: Apply, index: Index, injected: Activations
    ) -> Activations:
        return injected + block(x)

    def summed_updates(self, loops: int) -> int:
        return 36  # So that it starts as a contraction.

    def analysed_steps(self, loops: int) -> int:
        return self.config.solver_steps

    def training_passes(self, loops: int) -> int:
        """With both solvers run to their limit."""
        return 2 * self.config.solver_steps + 6

    @classmethod
    def config_problems(cls, config: Options, block: BlockSpec) -> Iterator[str]:
        if not block.source.part.is_constant:
            constant = SOURCES.naming(lambda source: source.is_constant)
            yield f"A fixed point needs the same block at every iteration: set {constant}."
