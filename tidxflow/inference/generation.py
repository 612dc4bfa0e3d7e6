"""Samples tokens, one at a time, for several prompts at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh

from ..errors import UserError
from ..models import Context, LanguageModel, Params, with_parameters
from ..models.context import Cache
from ..models.exits import decode_until_settled
from ..sharding import on_mesh
from .scoring import power_of_two

_SHORTEST_CACHE = 256


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    exit_threshold: float = 0.0

    def __post_init__(self) -> None:
        for name in ("max_tokens", "temperature", "top_k", "seed", "exit_threshold"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UserError(f"{name} must be 0 or more, not {getattr(self, name)}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise UserError("Each stop must be a string that is not empty.")

    def choose(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        weights = np.exp((logits[order] - logits.max()).astype(np.float64) / self.temperature)
        total = np.cumsum(weights)
        last = np.searchsorted(total, self.top_p * total[-1])
        return int(order[np.searchsorted(total, rng.random() * total[last])])


class Row:
    """A prompt's tokens, and those that are sampled after it."""

    def __init__(self, prompt: Sequence[int], sampling: Sampling) -> None:
        self.prompt, self.sampling = list(prompt), sampling
        self.tokens: list[int] = []
        self.loops: list[int] = []  # That each of them took.
        self.is_done = not sampling.max_tokens
        self._rng = np.random.default_rng(sampling.seed)

    def choose(self, logits: np.ndarray) -> int:
        return self.sampling.choose(logits, self._rng)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.is_done = len(self.tokens) == self.sampling.max_tokens


class Generator:
    """Feeds prompts in chunks of `chunk` tokens, then single tokens, through the model's cache."""

    def __init__(
        self, model: LanguageModel, length: int, mesh: Mesh | None = None, chunk: int = 32
    ) -> None:
        self.length, self.chunk, self.loops = length, chunk, model.spec.core.loops

        def decode(params: Params, tokens: jax.Array, cache: Cache, start: jax.Array) -> Cache:
            loaded = with_parameters(model, params)
            features, cache = loaded.transform(loaded.embed(tokens, start), Context(start), cache)
            return loaded.logits(features[:, -1]), cache

        def settle(params: Params, token: jax.Array, cache: Cache, *numbers: jax.Array) -> Cache:
            logits, *rest = decode_until_settled(
                with_parameters(model, params), token, cache, *numbers
            )
            return logits[:, -1], *rest

        def rerun(params: Params, tokens: jax.Array, last: jax.Array) -> jax.Array:
            loaded = with_parameters(model, params)
            return loaded.logits(loaded.features(tokens)[:, last])

        self._decode, self._settle = (on_mesh(f, mesh, donate_argnums=2) for f in (decode, settle))
        self._rerun = on_mesh(rerun, mesh)
        self._new_cache = on_mesh(
            lambda *size: model.init_cache(*size), mesh, static_argnums=(0, 1)
        )

    def run(self, params: Params, rows: Sequence[Row]) -> Iterator[None]:
        """Extends the rows until all are done, and yields after each token.

        They move in step: while a short one samples, a longer one is still fed its prompt. With
        an exit threshold they would all take the loops of the slowest, so give it one row.
        """
        contexts, threshold = (
            [row.prompt[-self.length :] for row in rows],
            rows[0].sampling.exit_threshold,
        )
        needed = max(
            len(c) + row.sampling.max_tokens for c, row in zip(contexts, rows, strict=True)
        )
        size = power_of_two(len(rows)), min(self.length, max(power_of_two(needed), _SHORTEST_CACHE))
        cache, cached = self._new_cache(*size), 0
        if threshold and cache is None:
            raise UserError("exit_threshold needs a model with loops and a decoding cache.")

        def block(start: int, end: int, width: int) -> np.ndarray:
            tokens = np.zeros((size[0], width), np.int32)
            for own, context in zip(tokens, contexts, strict=False):
                own[: len(context[start:end])] = context[start:end]
            return tokens

        while live := [i for i, row in enumerate(rows) if not row.is_done]:
            end, loops = min(len(contexts[i]) for i in live), self.loops
            if end > self.length:  # Dropping half keeps the mean cost per token constant.
                kept = self.length // 2 or 1
                contexts, end = [context[end - kept :] for context in contexts], kept
                cache, cached = self._new_cache(*size), 0
            if cache is None:
                logits = self._rerun(params, block(0, end, size[1]), np.int32(end - 1))
            while cache is not None and cached < end:
                count = self.chunk if end - bool(threshold) - cached >= self.chunk else 1
                inputs = params, block(cached, cached + count, count), cache, np.int32(cached)
                if threshold and cached == end - 1:
                    logits, cache, loops = self._settle(*inputs, np.float32(threshold))
                else:
                    logits, cache = self._decode(*inputs)
                cached += count
            logits = np.asarray(logits)
            for i in (i for i in live if len(contexts[i]) == end):
                contexts[i].append(rows[i].choose(logits[i]))
                rows[i].loops.append(int(loops))
                rows[i].append(contexts[i][-1])
            yield

    def finish(self, params: Params, rows: Sequence[Row], batch_size: int = 16) -> None:
        """Runs rows of like length together."""
        ordered = sorted(rows, key=lambda row: len(row.prompt))
        size = 1 if any(row.sampling.exit_threshold for row in rows) else batch_size
        for first in range(0, len(ordered), size):
            for _ in self.run(params, ordered[first : first + size]):
                pass
