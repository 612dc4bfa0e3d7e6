"""Log-probabilities of targets, without ever holding all the logits of a large vocabulary."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..kernels.backends import pad_to
from ..kernels.dense import product

VOCABULARY_CHUNK = 4096
Head = tuple[Float[Array, "batch time features"], Float[Array, "vocabulary features"]]
Summary = tuple[jax.Array, ...]


def _by_chunk(summarise: Callable[..., Summary], *heads: Head) -> Summary:
    """Stacks `summarise(ids, each head's logits)` over chunks of the vocabulary."""
    (features, tables), size = zip(*heads, strict=True), len(heads[0][1])

    def logits_of(rows: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            product(x, own.T, jnp.dtype("float32")) for x, own in zip(features, rows, strict=True)
        ]

    if size <= VOCABULARY_CHUNK:
        return tuple(x[None] for x in summarise(jnp.arange(size), *logits_of(tables)))

    @jax.checkpoint  # The backward pass makes each chunk's logits again.
    def chunk(inputs: tuple[list[jax.Array], jax.Array]) -> Summary:
        rows, ids = inputs
        return summarise(ids, *(jnp.where(ids < size, x, -1e30) for x in logits_of(rows)))

    count = -(-size // VOCABULARY_CHUNK)
    width = -(-size // (128 * count)) * 128
    chunks = [pad_to(table, 0, count * width).reshape(count, width, -1) for table in tables]
    return lax.map(chunk, (chunks, jnp.arange(count * width).reshape(count, width)))


def _total(log_sums: jax.Array) -> jax.Array:
    return log_sums[0] if len(log_sums) == 1 else jax.nn.logsumexp(log_sums, 0)


def target_log_probs(
    features: Float[Array, "batch time features"],
    table: Float[Array, "vocabulary features"],
    targets: Int[Array | np.ndarray, "batch time"],
) -> tuple[Float[Array, "batch time"], Bool[Array, "batch time"]]:
    """Returns each target's log-probability, and whether it is the most likely token."""

    def summarise(ids: jax.Array, logits: jax.Array) -> Summary:
        own = jnp.where(ids == targets[..., None], logits, 0).sum(-1)
        return own, jax.nn.logsumexp(logits, -1), lax.stop_gradient(logits).max(-1)

    own, totals, tops = _by_chunk(summarise, (features, table))
    return own.sum(0) - _total(totals), own.sum(0) >= tops.max(0)


def teacher_divergence(teacher: Head, student: Head) -> Float[Array, "batch time"]:
    """KL(teacher ‖ student) at each position."""

    def summarise(_: jax.Array, theirs: jax.Array, ours: jax.Array) -> Summary:
        gap = (jax.nn.softmax(theirs) * (theirs - ours)).sum(-1)
        return gap, jax.nn.logsumexp(theirs, -1), jax.nn.logsumexp(ours, -1)

    gaps, theirs, ours = _by_chunk(summarise, teacher, student)
    return (jax.nn.softmax(theirs, 0) * gaps).sum(0) - _total(theirs) + _total(ours)
