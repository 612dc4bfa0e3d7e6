"""A run's whole optimiser: clipping, the chosen rule and the schedule."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ..errors import UserError
from ..kernels.backends import platform
from ..models import Params, Tensor
from ..parts import Choice
from .base import DecayingRule, Transformation, UpdateRule

_SMALL = 2**16  # On a GPU, summing a tensor of this size takes no longer than the launch.


@dataclass(frozen=True)
class Schedule:
    """The share of the peak rate at each step, from 1. It is never zero."""

    steps: int
    warmup: float
    decay: float | None  # The share of the steps with a linear fall. None: a cosine.

    def __call__(self, step: jax.Array | int) -> jax.Array:
        warmup = max(self.warmup * self.steps, 1)
        if self.decay is None:
            cosine = optax.cosine_decay_schedule(1.0, self.steps + 1 - warmup, alpha=1e-4)
            return jnp.minimum(step / warmup, cosine(jnp.maximum(step - warmup, 0)))
        fall = (self.steps + 1 - step) / max(self.decay * self.steps, 1)
        return jnp.minimum(1.0, jnp.minimum(step / warmup, fall))


@dataclass(frozen=True)
class OptimizerSpec:
    rule: Choice[UpdateRule] | Callable[..., Transformation]  # Ours, or a user's function.
    clip: float
    schedule: Schedule
    adapters_only: bool


def _global_norm(tree: Params) -> jax.Array:
    """On an accelerator, the small tensors are joined first, to save launches."""
    small = {name: x for name, x in tree.items() if x.size <= _SMALL and platform() != "cpu"}
    large = [x for name, x in tree.items() if name not in small]
    return optax.tree.norm([ravel_pytree(small)[0], *large])


def _clip(most: float) -> Transformation:
    """By one factor: `optax.clip_by_global_norm` divides each tensor, in a pass of its own."""

    def clip(grads: Params, _: Params) -> Params:
        return optax.tree.scale(most / jnp.maximum(_global_norm(grads), most), grads)

    return optax.stateless(clip) if most else optax.identity()


class Optimizer:
    def __init__(self, spec: OptimizerSpec, tensors: dict[str, Tensor]) -> None:
        self.spec, options = spec, spec.rule.options if isinstance(spec.rule, Choice) else None
        by_role = {"matrix": "matrices"}
        if getattr(options, "factors_as_matrices", False):
            by_role["factor"] = "matrices"
        if getattr(options, "decay_generators", False):
            by_role["generator"] = "generators"
        self.labels = {
            name: by_role.get(tensor.role, "rest")
            for name, tensor in tensors.items()
            if not spec.adapters_only or ".adapters." in name
        }

    def _chain(self, rate: jax.Array | float) -> Transformation:
        chosen, clip = self.spec.rule, _clip(self.spec.clip)
        if not isinstance(chosen, Choice):
            return optax.chain(clip, chosen(learning_rate=rate))
        rule = chosen.part(chosen.options)
        rules = {"matrices": rule.for_matrices(), "rest": rule.for_the_rest()}
        if isinstance(rule, DecayingRule):
            rules["generators"] = rule.decayed(rule.for_the_rest())
        used = {label: rules[label] for label in sorted(set(self.labels.values()))}
        return optax.chain(
            clip, optax.partition(used, self.labels), optax.scale_by_learning_rate(rate)
        )

    def trainable(self, params: Params) -> Params:
        return {name: params[name] for name in self.labels}

    def init(self, params: Params) -> optax.OptState:
        return self._chain(1.0).init(self.trainable(params))

    def update(
        self,
        params: Params,
        state: optax.OptState,
        grads: Params,
        step: jax.Array,
        peak_rate: jax.Array,
    ) -> tuple[Params, optax.OptState, dict[str, jax.Array]]:
        own, rate = self.trainable(params), peak_rate * self.spec.schedule(step)
        updates, state = self._chain(rate).update(grads, state, own)
        metrics = {"gradient_norm": _global_norm(grads), "learning_rate": rate}
        return params | optax.apply_updates(own, updates), state, metrics


def checked_function(name: str, function: object) -> Callable[..., Transformation]:
    """A user's optimiser, once it is known to be what `Optimizer` will call."""
    try:
        if callable(function) and isinstance(
            function(learning_rate=1.0), optax.GradientTransformation
        ):
            return function
        problem = "it gives something else"
    except TypeError as error:
        problem = str(error)
    raise UserError(
        f"optimizer.name={name} must be a function that takes learning_rate and returns an optax "
        f"optimiser: {problem}."
    )
