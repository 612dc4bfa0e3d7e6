"""Scores windows of tokens, and turns the summed loss into the figures that are reported."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from ..aliases import JsonObject
from ..config import Config
from ..data import AnySplit, Batch, Generated, Mixture
from ..data.examples import HELD_OUT_EXAMPLES
from ..data.windows import evaluation_windows, gather, spread
from ..errors import UserError
from ..models import LanguageModel, Params, with_parameters
from ..sharding import batch_shards, on_mesh
from .loss import target_log_probs

# Tokens × width per device and call: enough to keep it busy, and on CPU to stay in its cache.
_CPU_ACTIVATIONS, _ACCELERATOR_ACTIVATIONS = 2**17, 2**22


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def loss_figures(loss: float, stats: JsonObject) -> dict[str, float]:
    """From nats per token, by the split's own numbers of tokens, bytes and words, if any."""
    figures = {"loss": loss, "perplexity": _exp(loss)}
    if stats:
        total = loss * stats["scored_tokens"]
        figures["bits_per_byte"] = total / max(stats["bytes"], 1) / math.log(2)
        figures["word_perplexity"] = _exp(total / max(stats["words"], 1))
    return figures


class Scores(NamedTuple):
    """For each scored target, in order."""

    log_probs: np.ndarray
    is_likeliest: np.ndarray
    rows: np.ndarray  # Its row's number.

    @property
    def loss(self) -> float:
        return -float(self.log_probs.mean(dtype=np.float64))

    def accuracy(self, owners: np.ndarray) -> dict[str, float]:
        """`owners` is each row's example. Greedy decoding gives one exactly if no token misses."""
        examples = owners[self.rows]
        missed = len(np.unique(examples[~self.is_likeliest]))
        exact = 1 - missed / len(np.unique(examples))
        return {"exact_match": exact, "token_accuracy": float(self.is_likeliest.mean())}


class Scorer:
    def __init__(self, model: LanguageModel, config: Config, mesh: Mesh | None = None) -> None:
        self.length, self.mesh = config.data.seq_len, mesh
        shards = batch_shards(mesh) if mesh else 1
        on_cpu = jax.default_backend() == "cpu"
        activations = _CPU_ACTIVATIONS if on_cpu else _ACCELERATOR_ACTIVATIONS
        self.batch_size = shards * max(activations // (self.length * config.model.width), 1)

        def score(
            params: Params, inputs: jax.Array, targets: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            loaded = with_parameters(model, params)
            features = loaded.features(inputs)
            with model.spec.precision.products():
                return target_log_probs(features, loaded.output_table, targets)

        self._score = on_mesh(score, mesh)

    def _scores(self, params: Params, read: Callable[[np.ndarray], Batch], count: int) -> Scores:
        size = self.batch_size if self.mesh else min(self.batch_size, count)
        results, masks = [], []
        for first in tqdm(range(0, count, size), "scoring", leave=False, delay=2, disable=None):
            batch = read(np.arange(first, min(first + size, count)))
            inputs, targets, scored = (np.pad(x, ((0, size - len(x)), (0, 0))) for x in batch[:3])
            results.append(self._score(params, inputs, targets))
            masks.append(scored)
            if len(results) > 1:  # One batch behind, so that the device never waits.
                results[-2] = jax.device_get(results[-2])
        mask = np.concatenate(masks)
        if not mask.any():
            raise UserError("The split has no token to score.")
        log_probs, is_likeliest = (
            np.concatenate(part)[mask] for part in zip(*results, strict=True)
        )
        return Scores(log_probs, is_likeliest, mask.nonzero()[0])

    def windows(
        self,
        params: Params,
        tokens: np.ndarray,
        windows: np.ndarray,
        scored: np.ndarray | None = None,
    ) -> Scores:
        def read(rows: np.ndarray) -> Batch:
            return Batch.of_next_tokens(*gather(tokens, windows[rows], self.length, scored))

        return self._scores(params, read, len(windows))

    def evaluate(
        self, params: Params, split: AnySplit, stride: int = 0, limit: int = 0
    ) -> JsonObject:
        """Scores a whole split, or `limit` evenly spread windows of each of its corpora."""
        if not 0 <= stride <= self.length:
            raise UserError(f"--stride must be from 1 to data.seq_len, {self.length}.")
        if isinstance(split, Generated):
            count = limit or HELD_OUT_EXAMPLES
            scores = self._scores(
                params, lambda rows: split.held_out(rows.tolist(), self.length), count
            )
            sizes = {"tokens": len(scores.rows), "comparable": True, "task_length": split.size}
            return (
                loss_figures(scores.loss, split.stats) | sizes | scores.accuracy(np.arange(count))
            )
        if isinstance(split, Mixture):
            found = {
                n: self.evaluate(params, part, stride, limit) for n, part in split.parts.items()
            }
            loss = sum(split.weights[name] * own["loss"] for name, own in found.items())
            return loss_figures(loss, split.stats) | {
                "tokens": sum(own["tokens"] for own in found.values()),
                "comparable": all(own["comparable"] for own in found.values()),
                "by_corpus": found,
            }
        windows = evaluation_windows(split, self.length, stride)
        if not len(windows):
            raise UserError("The split has no token to score.")
        windows = spread(windows, limit) if limit else windows
        scores = self.windows(params, split.tokens, windows, split.scored)
        result: JsonObject = loss_figures(scores.loss, split.stats)
        result |= {"tokens": len(scores.rows), "comparable": split.stats["lossless"]}
        if split.examples is not None and not limit:
            result |= scores.accuracy(np.searchsorted(split.examples[:, 2], windows[:, 2]))
        return result
