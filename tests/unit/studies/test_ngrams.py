"""The n-gram baselines."""

import collections
import math

import numpy as np
import pytest

from tidxflow.config import get_config, resolve
from tidxflow.data import prepare
from tidxflow.data.batching.windows import evaluation_windows, gather
from tidxflow.studies.ngrams import fit_baselines, ngram_losses


def test_count_models_equal_a_plain_loop():
    train, validation = np.random.default_rng(0).integers(4, size=(2, 30, 9))
    scored, counts = (
        np.broadcast_to(np.arange(9) > 0, train.shape),
        collections.defaultdict(collections.Counter),
    )
    for row in train.tolist():
        for i in range(1, 9):
            for start in range(i + 1):
                counts[tuple(row[start:i])][row[i]] += 1

    def chance(context, token):
        lower, seen = chance(context[1:], token) if context else 1 / 5, counts[context]
        return (
            (max(seen[token] - 0.85, 0) + 0.85 * len(seen) * lower) / seen.total()
            if seen
            else lower
        )

    for n, loss in ngram_losses((train, scored), (validation, scored), 5).items():
        nats = [
            -math.log(chance(tuple(r[max(i - n + 1, 0) : i]), r[i]))
            for r in validation.tolist()
            for i in range(1, 9)
        ]
        assert loss == pytest.approx(np.mean(nats))


@pytest.mark.slow
def test_the_ngram_baselines_of_wikitext2(real_data):
    config = resolve(get_config("tis:wikitext2"))
    dataset = prepare(config.data)
    train, validation = dataset.splits["train"], dataset.splits["validation"]
    # The known figures are for 8,000 windows at random places, which may overlap.
    starts = np.random.default_rng(0).integers(len(train.tokens) - 129, size=(8000, 1))
    seen = gather(train.tokens, starts + [0, 1, 129], 128)
    known = ngram_losses(
        seen, gather(validation.tokens, evaluation_windows(validation, 128), 128), 256
    )
    assert list(known.values()) == pytest.approx(
        [3.204, 2.349, 1.899, 1.560, 1.394, 1.369], abs=0.006
    )
    # Training windows do not overlap, so they hold a little more text.
    assert 0 < known[6] - fit_baselines(dataset, config)["6"] < 0.015
