"""Runs that start from another run's weights."""

import numpy as np
import pytest
from helpers import FINAL_ONLY, flags, refuse, rows, succeed, tiny

import tidxflow
from tidxflow.config import build_model
from tidxflow.data import prepare
from tidxflow.models import parameters
from tidxflow.training.transfer import starting_values


@pytest.mark.slow
def test_lora_trains_only_its_adapters_at_a_new_depth(copied, corpus, tmp_path):
    settings = FINAL_ONLY | {"train.init_from": copied, "model.lora_rank": 2, "model.depth": 4}
    before = succeed("eval", f"--workdir={copied}", "--depth=4")["loss"]
    assert before != succeed("eval", f"--workdir={copied}")["loss"]
    result = succeed(*flags(corpus, settings), f"--workdir={tmp_path / 'lora'}")
    source, tuned = tidxflow.load(copied), tidxflow.load(tmp_path / "lora")
    assert result["loss"] < before and tuned.config.model.residual_scale == 0.5
    assert all(
        np.array_equal(v, parameters(tuned.model)[k]) for k, v in parameters(source.model).items()
    )
    assert "exactly 4 layers" in refuse("eval", f"--workdir={tmp_path / 'lora'}", "--depth=2")
    wider = flags(corpus, {"train.init_from": copied, "model.width": 64})
    assert "--config.model.width=32" in refuse(*wider, f"--workdir={tmp_path / 'wider'}")
    copied.rename(tmp_path / "gone")
    assert succeed(*flags(corpus, settings), f"--workdir={tmp_path / 'lora'}") == result


def test_fine_tuning_starts_from_the_source(finished, corpus, tmp_path):
    tidxflow.train(tiny("tis", corpus, FINAL_ONLY | {"train.init_from": finished}), tmp_path)
    assert rows(tmp_path)[0]["train/loss"] < rows(finished)[0]["train/loss"] - 1


def test_a_new_vocabulary_keeps_the_rows_that_it_shares(finished, corpus):
    config = tiny("tis", corpus, {"train.init_from": finished, "data.tokenizer": "char"})
    tokenizer, old = prepare(config.data).tokenizer, parameters(tidxflow.load(finished).model)
    new = dict(starting_values(config, build_model(config.model, tokenizer.vocab_size), tokenizer))
    for table in ("embedding", "head"):
        assert np.array_equal(new[table][tokenizer.encode("t")[0]], old[table][ord("t")])
        np.testing.assert_allclose(
            new[table][tokenizer.encode("é")[0]], old[table].mean(0), atol=1e-6
        )
