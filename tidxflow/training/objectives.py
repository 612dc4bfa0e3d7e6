"""Objectives: what a model is trained to lower."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..config import Config
from ..config.loops import Draw, LoopSampler
from ..data import Batch
from ..inference.loss import target_log_probs, teacher_divergence
from ..models import Context, LanguageModel, Params, with_parameters
from ..models.context import Loops
from ..models.language_model import Features

ByToken = Float[Array, "batch time"]
_SHORTCUT = 100  # Its dropout noise is no segment's.


class Given(NamedTuple):
    """What a step is handed besides its batch."""

    draw: Draw | None = None
    teacher: Params | None = None


class Losses(NamedTuple):
    """Each value by token is averaged over the scored tokens."""

    by_token: ByToken  # The cross-entropy, which is logged as the loss.
    trained: ByToken  # What is lowered.
    penalty: jax.Array  # Added to its mean.
    terms: dict[str, ByToken]  # For the log.
    metrics: dict[str, jax.Array]  # Each is logged as its mean.
    features: Features


Objective = Callable[[LanguageModel, Batch, Context, Given], Losses]
NOTHING = Given()


def _loss(model: LanguageModel, features: Features, batch: Batch) -> ByToken:
    return -target_log_probs(features, model.output_table, batch.targets)[0]


def _penalty(context: Context) -> jax.Array:
    """The parts' own losses."""
    own = [value.mean() for name, value in context.aux.items() if name.endswith("/loss")]
    return jnp.asarray(sum(own), jnp.float32)


def cross_entropy(
    model: LanguageModel, batch: Batch, context: Context, given: Given = NOTHING
) -> Losses:
    features = model.features(batch.inputs, context)
    loss = _loss(model, features, batch)
    return Losses(loss, loss, _penalty(context), {}, context.aux, features)


@dataclass(frozen=True)
class ExpectedLoss:
    """Ouro's: Σ pₜ·CEₜ - β·H(p), where p is the gate's distribution over loops."""

    entropy_weight: float

    def __call__(
        self, model: LanguageModel, batch: Batch, context: Context, given: Given
    ) -> Losses:
        _, features = model.by_loop(batch.inputs, context)
        losses = lax.map(lambda own: _loss(model, own, batch), features)
        logits = model.exit_logits(features)
        stays = jax.nn.log_sigmoid(-logits)
        log_p = jnp.cumsum(stays, 0) - stays + jax.nn.log_sigmoid(logits).at[-1].set(0)
        p, loops = jnp.exp(log_p), jnp.arange(1, len(logits) + 1)[:, None, None]
        terms = {"exit_entropy": -(p * log_p).sum(0), "exit_loop": (p * loops).sum(0)}
        trained = (p * losses).sum(0) - self.entropy_weight * terms["exit_entropy"]
        return Losses(losses[-1], trained, _penalty(context), terms, context.aux, features[-1])


@dataclass(frozen=True)
class WithDrawnLoops:
    inner: Objective
    loops: Loops  # Its number is the draw's, where there is one.
    is_fixed: bool

    def __call__(
        self, model: LanguageModel, batch: Batch, context: Context, given: Given
    ) -> Losses:
        loops = self.loops._replace(by_row=batch.loops)  # type: ignore[arg-type]
        if given.draw and not self.is_fixed:
            loops = loops._replace(number=given.draw.loops)  # type: ignore[arg-type]
        found = self.inner(model, batch, dataclasses.replace(context, loops=loops), given)
        return found._replace(metrics=found.metrics | {"loops": jnp.float32(loops.number)})


@dataclass(frozen=True)
class WithShortcut:
    """LoopFormer's: a second pass in fewer loops, whose features should be the first one's."""

    inner: Objective
    weight: float
    consistency_weight: float
    with_gradient: int

    def __call__(
        self, model: LanguageModel, batch: Batch, context: Context, given: Given
    ) -> Losses:
        found, own, draw = (
            self.inner(model, batch, context, given),
            context.child(_SHORTCUT),
            given.draw,
        )
        assert draw is not None
        most, bounds = model.spec.core.loops - 1, jnp.asarray(draw.shortcut_bounds)
        own.loops = Loops(jnp.asarray(draw.shortcut_loops), most, self.with_gradient, None, bounds)
        features = model.features(batch.inputs, own)
        distance = (lax.stop_gradient(found.features) - features).astype(jnp.float32)
        loss, consistency = _loss(model, features, batch), jnp.square(distance).mean(-1)
        return found._replace(
            trained=found.trained + self.weight * loss + self.consistency_weight * consistency,
            terms=found.terms | {"shortcut_loss": loss, "consistency": consistency},
        )


@dataclass(frozen=True)
class WithTeacher:
    """Adds KL(teacher ‖ model) of the next token."""

    inner: Objective
    teacher: LanguageModel
    weight: float

    def __call__(
        self, model: LanguageModel, batch: Batch, context: Context, given: Given
    ) -> Losses:
        assert given.teacher is not None
        found = self.inner(model, batch, context, given)
        teacher = with_parameters(self.teacher, given.teacher)
        features = teacher.features(batch.inputs, Context(positions=context.positions))
        rows = min(model.vocab_size, teacher.vocab_size)  # Either table may be padded.
        divergence = teacher_divergence(
            (features, teacher.output_table[:rows]), (found.features, model.output_table[:rows])
        )
        return found._replace(
            trained=found.trained + self.weight * divergence,
            terms=found.terms | {"teacher_kl": divergence},
        )


def build_objective(config: Config, teacher: LanguageModel | None = None) -> Objective:
    m, train, sampler = config.model, config.train, LoopSampler(config)
    objective: Objective = ExpectedLoss(train.exit_entropy) if m.exit_gate else cross_entropy
    if not sampler.is_fixed or 0 < train.backprop_loops < m.loops:
        loops = Loops(m.loops, sampler.most, train.backprop_loops)
        objective = WithDrawnLoops(objective, loops, sampler.is_fixed)
    if train.shortcut_weight:
        weights = train.shortcut_weight, train.consistency_weight
        objective = WithShortcut(objective, *weights, train.backprop_loops)
    return WithTeacher(objective, teacher, train.distill_weight) if teacher else objective
