"""Scores windows of tokens, and turns the summed loss into the figures that are reported."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from ..config import Config
from ..data import Split
from ..data.windows import evaluation_windows, gather, spread
from ..errors import UserError
from ..models import LanguageModel, Params, with_parameters
from ..sharding import batch_shards, on_mesh
from .loss import target_log_probs

# Tokens × width per device and call: enough to keep it busy, and on CPU to stay in its cache.
_CPU_ACTIVATIONS, _ACCELERATOR_ACTIVATIONS = 2**17, 2**22


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def loss_figures(loss: float, stats: dict[str, Any]) -> dict[str, float]:
    """From nats per token, by the split's own numbers of tokens, bytes and words."""
    total = loss * stats["scored_tokens"]
    return {
        "loss": loss,
        "perplexity": _exp(loss),
        "bits_per_byte": total / max(stats["bytes"], 1) / math.log(2),
        "word_perplexity": _exp(total / max(stats["words"], 1)),
    }


class Scorer:
    def __init__(self, model: LanguageModel, config: Config, mesh: Mesh | None = None) -> None:
        self.length, self.mesh = config.data.seq_len, mesh
        shards = batch_shards(mesh) if mesh else 1
        on_cpu = jax.default_backend() == "cpu"
        activations = _CPU_ACTIVATIONS if on_cpu else _ACCELERATOR_ACTIVATIONS
        self.batch_size = shards * max(activations // (self.length * config.model.width), 1)

        def score(params: Params, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
            loaded = with_parameters(model, params)
            features = loaded.features(tokens[:, :-1])
            with model.spec.precision.products():
                return target_log_probs(features, loaded.output_table, tokens[:, 1:])

        self._score = on_mesh(score, mesh)

    def log_probs(self, params: Params, tokens: np.ndarray, windows: np.ndarray) -> tuple[Any, Any]:
        """For each scored target in order: its log-probability, and if it was the likeliest."""
        size = self.batch_size if self.mesh else min(self.batch_size, len(windows))
        padded = np.pad(windows, ((0, -len(windows) % size), (0, 0))).reshape(-1, size, 3)
        results: list[Any] = []
        for rows in tqdm(padded, "scoring", leave=False, delay=2, disable=None, unit="batch"):
            batch, scored = gather(tokens, rows, self.length)
            results.append((self._score(params, batch), scored[:, 1:]))
            if len(results) > 1:  # One batch behind, so that the device never waits.
                results[-2] = jax.device_get(results[-2])
        return tuple(
            np.concatenate([np.asarray(out[i])[mask] for out, mask in results]) for i in (0, 1)
        )  # type: ignore[return-value]

    def evaluate(
        self, params: Params, split: Split, stride: int = 0, limit: int = 0
    ) -> dict[str, Any]:
        """Scores a whole split, or `limit` evenly spread windows of it."""
        if not 0 <= stride <= self.length:
            raise UserError(f"--stride must be from 1 to the run's data.seq_len, {self.length}.")
        windows = evaluation_windows(split, self.length, stride)
        if not len(windows):
            raise UserError("The split has no token to score.")
        windows = spread(windows, limit) if limit else windows
        log_probs, likeliest = self.log_probs(params, split.tokens, windows)
        result: dict[str, Any] = loss_figures(-float(log_probs.mean(dtype=np.float64)), split.stats)
        result |= {"tokens": len(log_probs), "comparable": split.stats["lossless"]}
        if split.examples is not None and not limit:
            # Greedy decoding gives the completion exactly when each token is the likeliest.
            owners = np.searchsorted(split.examples[:, 2], windows[:, 2])
            missed = np.repeat(owners, windows[:, 2] - windows[:, 1])[~likeliest]
            result["exact_match"] = 1 - len(np.unique(missed)) / len(np.unique(owners))
        return result
