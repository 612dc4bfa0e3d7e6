"""Scores continuations from a cache of their context, which is then read only once.

A multiple-choice question has one long context and several short continuations.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from ..models import Context, LanguageModel, Params, with_parameters
from ..models.context import Cache
from ..models.programs import once_per_architecture
from .prefill import Prefill, equal_batches
from .scoring import Scores, power_of_two

Ids = tuple[int, ...]
Pair = tuple[list[int], list[int]]  # A context, and its continuation.

_LONGEST_CONTINUATION = 64  # A longer one is faster in one pass with its context.
_CHUNK = 8  # Tokens of each row's continuation in one pass.
_MAX_ROWS = 16
_SHORTEST_CACHE = 128  # Each pass copies the cache, so it is kept shorter than in generation.
# A batch's contexts have similar lengths, so reading many at once wastes little on padding.
_MIN_TOKENS_PER_PASS = 512
_CACHED_TOKENS = 8192  # In a batch's cache, which is held twice.
_TARGETS_PER_CALL = 128


class _Programs(NamedTuple):
    extend: Callable[..., tuple[jax.Array, Cache]]
    head: Callable[..., Any]


def _jitted_programs(model: LanguageModel) -> _Programs:
    def extend(
        params: Params, cache: Cache, tokens: jax.Array, start: jax.Array, lengths: jax.Array
    ) -> tuple[jax.Array, Cache]:
        context = Context(start, lengths=lengths)
        output = with_parameters(model, params).forward(tokens, context, cache)
        return output.features, output.cache

    def head(params: Params, features: jax.Array, targets: jax.Array) -> Any:
        with model.spec.plan.matmul_precision():
            return with_parameters(model, params).target_log_probs(features[None], targets[None])

    return _Programs(jax.jit(extend), jax.jit(head))


class ChoiceScorer:
    """Scores (context, continuation) pairs on one device, with a context of at most `length`."""

    def __init__(self, model: LanguageModel, length: int) -> None:
        self._length = length
        self._prefill = Prefill(model, length, min_tokens_per_pass=_MIN_TOKENS_PER_PASS)
        self._programs = once_per_architecture(_jitted_programs, model)

    def accepts(self, pair: Pair) -> bool:
        """Whether this is the way to score the pair. `Scorer` takes any other."""
        context, continuation = pair
        fits = len(context) + len(continuation) - 1 <= self._length
        is_short = 0 < len(continuation) <= _LONGEST_CONTINUATION
        return self._prefill.has_cache and bool(context) and fits and is_short

    def __call__(self, params: Params, pairs: Sequence[Pair]) -> list[Scores]:
        """The scores of each continuation's tokens."""
        choices: dict[Ids, list[Ids]] = {}
        for context, continuation in pairs:
            choices.setdefault(tuple(context), []).append(tuple(continuation))
        # Questions with one-token choices need only one short pass, so they are batched apart.
        by_shape: dict[tuple[int, bool], list[Ids]] = {}
        for ids in sorted(choices, key=len, reverse=True):
            longest = max(map(len, choices[ids]))
            capacity = self._prefill.capacity(len(ids) + longest, _SHORTEST_CACHE)
            by_shape.setdefault((capacity, longest == 1), []).append(ids)

        batches = [
            (capacity, batch)
            for (capacity, _), contexts in by_shape.items()
            for batch in equal_batches(contexts, min(_CACHED_TOKENS // capacity or 1, _MAX_ROWS))
        ]
        scores: dict[tuple[Ids, Ids], Scores] = {}
        for capacity, batch in tqdm(batches, "scoring", leave=False, delay=2, disable=None):
            features = self._features(params, {ids: choices[ids] for ids in batch}, capacity)
            scores |= self._apply_head(params, features)
        return [scores[tuple(context), tuple(continuation)] for context, continuation in pairs]

    def _features(
        self, params: Params, choices: dict[Ids, list[Ids]], capacity: int
    ) -> dict[tuple[Ids, Ids], np.ndarray]:
        """For each context and choice, the features that predict the choice's tokens."""
        # A context's last token predicts a choice's first, so it is fed with the choice.
        cache = self._prefill(params, [context[:-1] for context in choices], capacity)
        starts = [len(context) - 1 for context in choices]
        # Choices that differ only in their last token, such as single letters, share a pass.
        inputs = [
            sorted({(context[-1], *choice[:-1]) for choice in choices[context]}, key=len)
            for context in choices
        ]
        features_of_inputs = {}
        for number in range(max(map(len, inputs))):
            rows = [each[-1 - number] if number < len(each) else () for each in inputs]
            features = self._extend(params, cache, starts, rows)
            for i, (context, row) in enumerate(zip(choices, rows, strict=True)):
                features_of_inputs[context, row] = features[i, : len(row)]
        return {
            (context, choice): features_of_inputs[context, (context[-1], *choice[:-1])]
            for context in choices
            for choice in choices[context]
        }

    def _extend(
        self, params: Params, cache: Cache, starts: list[int], rows: list[Ids]
    ) -> np.ndarray:
        """The features of each row's tokens, which follow its `starts` tokens in `cache`."""
        batch = power_of_two(len(rows))
        longest = max(map(len, rows))
        size = 1 if longest == 1 else _CHUNK
        tokens = np.zeros((batch, longest + -longest % size), np.int32)
        start = np.zeros(batch, np.int32)
        lengths = np.zeros(batch, np.int32)
        for i, row in enumerate(rows):
            tokens[i, : len(row)] = row
            start[i] = starts[i]
            lengths[i] = len(row)

        chunks = []
        for first in range(0, longest, size):
            chunk = tokens[:, first : first + size]
            real = np.clip(lengths - first, 0, size)
            features, cache = self._programs.extend(params, cache, chunk, start + first, real)
            chunks.append(np.asarray(features))
        return np.concatenate(chunks, 1)

    def _apply_head(
        self, params: Params, features: dict[tuple[Ids, Ids], np.ndarray]
    ) -> dict[tuple[Ids, Ids], Scores]:
        """Only the choices' own tokens go through the head, and no padding between them."""
        targets = np.array([token for _, choice in features for token in choice], np.int32)
        padding = -len(targets) % _TARGETS_PER_CALL
        targets = np.pad(targets, (0, padding))
        inputs = np.pad(np.concatenate(list(features.values())), ((0, padding), (0, 0)))
        results = []
        for first in range(0, len(targets), _TARGETS_PER_CALL):
            part = slice(first, first + _TARGETS_PER_CALL)
            results.append(self._programs.head(params, inputs[part], targets[part]))
        log_probs, is_likeliest = (np.concatenate(x, 1)[0] for x in zip(*results, strict=True))

        scores = {}
        first = 0
        for context, choice in features:
            part = slice(first, first + len(choice))
            rows = np.zeros(len(choice), int)
            scores[context, choice] = Scores(log_probs[part], is_likeliest[part], rows)
            first += len(choice)
        return scores
