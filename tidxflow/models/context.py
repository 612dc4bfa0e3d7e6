"""What a call needs besides weights, and the side channel out of it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

Activations = Float[Array, "batch time width"]
Cache = Any  # A part's own tree of arrays; None except in decoding.


class Shard(NamedTuple):
    """Which of a batch's equal parts a call is given."""

    number: jax.Array | int = 0
    total: int = 1


@dataclass
class Context:
    """
    Attributes:
        start: The position of the first token; above 0 only with a cache.
        dropout_key: None outside training.
        inspect: Whether to put attention maps in `aux`.
        aux: Arrays for the caller. One named "loss" is added to the training loss.
        positions: In a packed row, each token's position in its own example; otherwise None.
    """

    start: jax.Array | int = 0
    dropout_key: jax.Array | None = None
    inspect: bool = False
    aux: dict[str, jax.Array] = field(default_factory=dict)
    positions: Int[Array | np.ndarray, "batch time"] | None = None
    shard: Shard = Shard()
    masks_drawn: int = 0

    @property
    def notes(self) -> dict[str, jax.Array]:
        """The first release's name for `aux`."""
        return self.aux

    def child(self, index: jax.Array | int) -> "Context":
        """A context with dropout noise and `aux` of its own."""
        key = None if self.dropout_key is None else jax.random.fold_in(self.dropout_key, index)
        return dataclasses.replace(self, dropout_key=key, aux={}, masks_drawn=0)

    def dropout(self, x: jax.Array, rate: float) -> jax.Array:
        """Each call draws a new mask, which is the same however the batch is split."""
        if self.dropout_key is None or not rate:
            return x
        key, (number, total) = self.dropout_key, self.shard
        if self.masks_drawn:  # From the top, away from the children's indices.
            key = jax.random.fold_in(key, 2**31 - self.masks_drawn)
        self.masks_drawn += 1
        kept = jax.random.bernoulli(key, 1 - rate, (total * len(x), *x.shape[1:]))
        return jnp.where(kept.reshape(total, *x.shape)[number], x / (1 - rate), 0)
