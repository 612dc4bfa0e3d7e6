"""Count models: the losses that any trained model should beat."""

import functools

import numpy as np

from ..config import Config
from ..data import Split, prepare
from ..data.batches import epoch
from ..data.windows import evaluation_windows, gather, spread
from ..errors import UserError

DISCOUNT = 0.85
_MOST_TOKENS = 10_000_000  # Of each split, to bound memory.
Rows = tuple[np.ndarray, np.ndarray]  # Tokens, and which of them are scored.


def ngram_losses(
    train: Rows, validation: Rows, vocab_size: int, highest: int = 6
) -> dict[int, float]:
    """Nats per token of interpolated absolute discounting. Contexts stay within a row."""
    tokens, scored = (np.concatenate(parts) for parts in zip(train, validation, strict=True))
    in_train = np.arange(len(tokens))[:, None] < len(train[0])
    contexts, chance = np.zeros(tokens.shape, np.int64), np.full(tokens.shape, 1 / vocab_size)
    losses = {}
    for n in range(1, highest + 1):
        whole = np.arange(tokens.shape[1]) >= n - 1
        keys, grams = np.unique(contexts * vocab_size + tokens, return_inverse=True)
        counts = np.bincount(grams[scored & in_train & whole], minlength=len(keys))
        totals = np.bincount(keys // vocab_size, counts)[contexts]
        kinds = np.bincount(keys // vocab_size, counts > 0)[contexts]
        mixed = (np.maximum(counts[grams] - DISCOUNT, 0) + DISCOUNT * kinds * chance) / np.maximum(
            totals, 1
        )
        chance = np.where(whole & (totals > 0), mixed, chance)
        losses[n] = float(-np.log(chance[scored & ~in_train]).mean())
        contexts = np.roll(grams, 1, 1)
    return losses


def _seen(split: Split, config: Config) -> Rows:
    """As many windows as the run trains on, but each at most once."""
    length = config.data.seq_len
    rows = epoch(split, length).shuffle(config.seed)
    count = min(config.train.steps * config.train.batch_size, len(rows), _MOST_TOKENS // length)
    return gather(
        split.tokens, np.concatenate([rows[i] for i in range(count)]), length, split.scored
    )


@functools.cache
def _floors(config: Config, fingerprint: str) -> dict[str, float]:
    dataset, length = prepare(config.data), config.data.seq_len
    if dataset.describe()["fingerprint"] != fingerprint:
        raise UserError(f"{dataset.name} has changed since the run.")
    split = dataset.splits["validation"]
    validation = gather(
        split.tokens,
        spread(evaluation_windows(split, length), _MOST_TOKENS // length),
        length,
        split.scored,
    )
    losses = ngram_losses(
        _seen(dataset.splits["train"], config), validation, dataset.tokenizer.vocab_size
    )
    return {str(n): loss for n, loss in losses.items() if n > 1}


def floors(config: Config, fingerprint: str) -> dict[str, float]:
    """Bigram to 6-gram, by order. One fixed sample serves every seed and model."""
    if config.data.is_task or config.data.mix or config.data.pack:
        return {}  # The counts are of one corpus, in unpacked windows.
    budget = {"train.steps": 1, "train.batch_size": config.train.steps * config.train.batch_size}
    return _floors(Config(seed=0, data=config.data).updated(budget), fingerprint)
