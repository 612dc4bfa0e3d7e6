"""Healing a converted model, with its source as the teacher."""

import numpy as np
import pytest
from helpers import assert_same_run, refuse, rows, succeed, tiny

import tidxflow
from tidxflow.models import parameters
from tidxflow.training.transfer import starting_values


@pytest.fixture(scope="module")
def unshared(tmp_path_factory, corpus):
    workdir = tmp_path_factory.mktemp("unshared")
    settings = {
        "model.depth": 4,
        "train.steps": 40,
        "data.tokenizer": "char",
    }
    tidxflow.train(tiny("transformer", corpus, settings), workdir)
    return workdir


@pytest.mark.slow
def test_convert_writes_an_export_that_its_source_can_heal(unshared, corpus, tmp_path):
    words = ("convert", f"--workdir={unshared}", f"--output={tmp_path / 'tied'}")
    for flags, message in (
        ((), "Say how"),
        (("--config.model.width=8",), "model.width"),
        (("--config.model.sharing=shared", "--keep=0.5"), "--keep"),
        (("--config.model.sharing=low_rank", "--keep=0.1"), "at least 0.3"),
        (("--config.model.sharing=shared", "--layers=0-4"), "0 to 3"),
        (("--config.model.sharing=generated",), "cannot fit"),
    ):
        assert message in refuse(*words, *flags)
    result = succeed(
        *words,
        "--config.model.sharing=low_rank",
        "--keep=0.5",
        "--calibration_tokens=2048",
        "--eval_windows=0",
    )
    one_more_rank = 4 * (4 * (32 + 32) + 3 * (32 + 88))  # In four layers' attention and SwiGLU.
    assert 0 <= result["source_block_parameters"] / 2 - result["block_parameters"] < one_more_rank
    assert (
        result["loss_before"] == succeed("eval", f"--workdir={unshared}")["loss"] < result["loss"]
    )
    assert succeed("eval", f"--workdir={tmp_path / 'tied'}")["loss"] == result["loss"]

    settings = {"train.init_from": tmp_path / "tied", "train.distill_from": unshared}
    settings |= {"optimizer.learning_rate": 0.003, "mesh.data": 2, "mesh.fsdp": 2}
    healed = tidxflow.train(tiny("transformer", corpus, settings), tmp_path / "healed")
    assert healed["parameters"] == result["parameters"] and healed["loss"] < result["loss"]
    assert rows(tmp_path / "healed")[0]["train/teacher_kl"] > 0


@pytest.mark.slow
def test_a_student_moves_towards_its_teacher_and_resumes(unshared, corpus, tmp_path):
    def config(weight):
        settings = {"train.distill_from": f"{unshared}@36", "train.distill_weight": weight}
        return tiny("tim", corpus, settings | {"data.tokenizer": "char"})

    def stop(step, row):
        if step == 6:
            raise KeyboardInterrupt

    for name, weight in (("weak", 1e-6), ("strong", 10.0)):
        tidxflow.train(config(weight), tmp_path / name)
    weak, strong = (rows(tmp_path / name)[-1]["train/teacher_kl"] for name in ("weak", "strong"))
    assert strong < weak
    with pytest.raises(KeyboardInterrupt):
        tidxflow.train(config(10.0), tmp_path / "cut", callbacks=[stop])
    tidxflow.train(None, tmp_path / "cut")
    assert_same_run(tmp_path / "cut", tmp_path / "strong")
    with pytest.raises(tidxflow.UserError, match="other tokens"):
        tidxflow.train(tiny("tim", corpus, {"train.distill_from": unshared}), tmp_path / "bytes")


@pytest.mark.parametrize("step", ["4", "best"])
def test_init_from_takes_a_step(step, finished, corpus):
    config, source = (
        tiny("tis", corpus, {"train.init_from": f"{finished}@{step}"}),
        tidxflow.load(finished, step),
    )
    found = dict(starting_values(config, source.model, source.tokenizer))
    assert np.array_equal(found["head"], parameters(source.model)["head"])
