"""Checks that a model with a user's part cannot see the future."""

import jax
import numpy as np

from ..config import Config, build_model
from ..errors import UserError
from ..models import Context, Params, initial_values, with_parameters

_VOCABULARY = 64
_TOLERANCE = 1e-4  # Of the logits' size. A causal convolution by FFT leaks rounding errors.


def refuse_if_not_causal(config: Config) -> None:
    """Changes the tokens from several positions on, at the run's own length."""
    exact = config.model.replace(dtype="float32", backend="xla", remat=False)
    model, length = build_model(exact, _VOCABULARY), config.data.seq_len
    rng = np.random.default_rng(0)
    # With noise, so that a tensor that starts at zero hides nothing.
    params = {
        name: value + np.float32(config.model.width**-0.5) * rng.standard_normal(value.shape, "f4")
        for name, value in initial_values(model, 0)
    }

    @jax.jit
    def forward(params: Params, tokens: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        loaded = with_parameters(model, params)
        return loaded.logits(loaded.features(tokens, Context(positions=positions)))

    params, tokens = jax.device_put(params), rng.integers(_VOCABULARY, size=(1, length), dtype="i4")
    before = np.asarray(forward(params, tokens))[0]
    for position in sorted(
        {1, 2, length // 2, length // 2 + 1, length - 1} & set(range(1, length))
    ):
        changed = (tokens + (np.arange(length) >= position)).astype("i4") % _VOCABULARY
        moved = np.abs(np.asarray(forward(params, changed))[0] - before)[:position].max(-1)
        if moved.max() > _TOLERANCE * np.abs(before).mean():
            raise UserError(
                f"The model with {' and '.join(config.plugins('model.'))} is not causal: changing "
                f"the tokens from position {position} on moved the logits at {moved.argmax()} by "
                f"{moved.max():.2g}.\nIts loss would mean nothing. A position may read only "
                "itself and earlier ones."
            )
    if config.data.pack:
        is_first, half = np.arange(length) < length // 2, length // 2
        positions = np.array([np.arange(length) - half * ~is_first], "i4")
        ends = [
            np.asarray(forward(params, x, positions))[0, half:]
            for x in (tokens, tokens * ~is_first)
        ]
        if np.abs(ends[0] - ends[1]).max() > _TOLERANCE * np.abs(before).mean():
            raise UserError(
                f"With data.pack, the model with {' and '.join(config.plugins('model.'))} lets an "
                "example see the one before it. Its parts must heed context.positions."
            )
