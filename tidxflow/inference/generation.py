"""Samples text, one token at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.sharding import Mesh

from ..data import Tokenizer
from ..errors import UserError
from ..models import LanguageModel, Params, with_parameters
from ..sharding import on_mesh


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("max_tokens", "temperature", "top_k", "seed"):
            if not 0 <= getattr(self, name) < math.inf:
                raise UserError(f"{name} must be 0 or more, not {getattr(self, name)}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be above 0 and at most 1, not {self.top_p}.")

    def choose(self, logits: np.ndarray, rng: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")[: self.top_k or None]
        weights = np.exp((logits[order] - logits.max()).astype(np.float64) / self.temperature)
        total = np.cumsum(weights)
        last = np.searchsorted(total, self.top_p * total[-1])
        return int(order[np.searchsorted(total, rng.random() * total[last])])


class Generator:
    """Feeds a prompt in chunks of `chunk` tokens, then single tokens, through the model's cache."""

    def __init__(
        self, model: LanguageModel, length: int, mesh: Mesh | None = None, chunk: int = 32
    ) -> None:
        self.length, self.chunk = length, chunk

        def decode(params: Params, tokens: Any, cache: Any, start: Any) -> Any:
            logits, cache = with_parameters(model, params).decode(tokens, cache, start)
            return logits[0, -1], cache

        def rerun(params: Params, tokens: Any, last: Any) -> Any:
            loaded = with_parameters(model, params)
            return loaded.logits(loaded.features(tokens)[0, last])

        self._decode = on_mesh(decode, mesh, donate_argnums=2)
        self._rerun = on_mesh(rerun, mesh)
        self._new_cache = on_mesh(lambda: model.init_cache(1, length), mesh)

    def tokens(self, params: Params, prompt: list[int], sampling: Sampling) -> Iterator[int]:
        rng = np.random.default_rng(sampling.seed)
        context, cache, cached = prompt[-self.length :], self._new_cache(), 0
        for _ in range(sampling.max_tokens):
            if len(context) > self.length:  # Dropping half keeps the mean cost per token constant.
                context, cache, cached = context[-(self.length // 2 or 1) :], self._new_cache(), 0
            if cache is None:
                padded = np.array([context + [0] * (self.length - len(context))], np.int32)
                logits = self._rerun(params, padded, np.int32(len(context) - 1))
            while cache is not None and cached < len(context):
                size = self.chunk if len(context) - cached >= self.chunk else 1
                new = np.array([context[cached : cached + size]], np.int32)
                logits, cache = self._decode(params, new, cache, np.int32(cached))
                cached += size
            context.append(sampling.choose(np.asarray(logits), rng))
            yield context[-1]

    def text(
        self, params: Params, tokenizer: Tokenizer, prompt: str, sampling: Sampling
    ) -> Iterator[str]:
        """Streams the continuation, up to an end token. An empty prompt starts a new document."""
        start = tokenizer.encode("\n") if tokenizer.end_id is None else [tokenizer.end_id]
        return _detokenize(
            self.tokens(params, tokenizer.encode(prompt) or start or [0], sampling), tokenizer
        )


def _detokenize(tokens: Iterable[int], tokenizer: Tokenizer) -> Iterator[str]:
    """Holds tokens back while they end in the middle of a character."""
    shown: list[int] = []  # The last ones emitted, on which the spacing of the next may depend.
    held: list[int] = []

    def unseen() -> str:
        return tokenizer.decode(shown + held)[len(tokenizer.decode(shown)) :]

    for token in tokens:
        if token == tokenizer.end_id:
            break
        held.append(token)
        if not (text := unseen()).endswith("\ufffd"):
            yield text
            shown, held = held, []
    yield unseen()
