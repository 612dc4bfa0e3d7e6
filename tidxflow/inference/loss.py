"""Log-probabilities of targets, without ever holding all the logits of a large vocabulary."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..kernels.backends import pad_to
from ..kernels.dense import product

VOCABULARY_CHUNK = 4096


def target_log_probs(
    features: Float[Array, "batch time features"],
    table: Float[Array, "vocabulary features"],
    targets: Int[Array | np.ndarray, "batch time"],
) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
    """Returns each target's log-probability, and whether it is the most likely token."""
    size = len(table)

    def logits_of(rows: jax.Array) -> jax.Array:
        return product(features, rows.T, jnp.dtype("float32"))

    def summarise(logits: jax.Array, ids: jax.Array) -> tuple[jax.Array, ...]:
        own = jnp.where(ids == targets[..., None], logits, 0).sum(-1)
        return own, jax.nn.logsumexp(logits, -1), lax.stop_gradient(logits).max(-1)

    if size <= VOCABULARY_CHUNK:
        own, total, top = summarise(logits_of(table), jnp.arange(size))
        return own - total, own >= top

    @jax.checkpoint  # The backward pass makes each chunk's logits again.
    def chunk(inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        rows, ids = inputs
        return summarise(jnp.where(ids < size, logits_of(rows), -1e30), ids)

    count = -(-size // VOCABULARY_CHUNK)
    width = -(-size // (128 * count)) * 128
    chunks = pad_to(table, 0, count * width).reshape(count, width, -1)
    own, totals, tops = lax.map(chunk, (chunks, jnp.arange(count * width).reshape(count, width)))
    return own.sum(0) - jax.nn.logsumexp(totals, 0), own.sum(0) >= tops.max(0)
