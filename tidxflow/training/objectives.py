"""Objectives: what a model is trained to lower."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..data import Batch
from ..inference.loss import target_log_probs
from ..models import Context, LanguageModel


class Losses(NamedTuple):
    by_token: Float[Array, "batch time"]  # Averaged over the scored tokens, as the loss.
    penalty: jax.Array  # Added to that mean.
    metrics: dict[str, jax.Array]  # Each is logged as its mean.


Objective = Callable[[LanguageModel, Batch, Context], Losses]


def cross_entropy(model: LanguageModel, batch: Batch, context: Context) -> Losses:
    """With the parts' own losses as the penalty."""
    features = model.features(batch.inputs, context)
    log_probs, _ = target_log_probs(features, model.output_table, batch.targets)
    own = [value.mean() for name, value in context.aux.items() if name.endswith("/loss")]
    return Losses(-log_probs, jnp.asarray(sum(own), jnp.float32), context.aux)
