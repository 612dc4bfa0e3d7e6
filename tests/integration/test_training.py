"""The train and eval jobs, in this process."""

import json
import math
import shutil
import time

import jax
import numpy as np
import pytest
from helpers import (
    assert_same_run,
    flags,
    losses,
    refuse,
    rows,
    succeed,
    tiny,
)
from scipy.special import log_softmax
from sweeps import quick_sample
from switches import sample
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tidxflow
from tidxflow.config.catalog import MODELS
from tidxflow.models.programs import forget_programs
from tidxflow.training.mesh import make_mesh
from tidxflow.training.program import Program
from tidxflow.workdir import Workdir


def summary(workdir):
    return json.loads((workdir / "summary.json").read_text())


def assert_close_losses(workdir, other):
    ours, theirs = ([x for row in losses(path) for x in row if x] for path in (workdir, other))
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_the_summary_is_the_mean_over_the_whole_split(finished, corpus):
    text = corpus.read_text()
    tokens = np.frombuffer(text[int(0.9 * len(text)) :].encode(), np.uint8)
    model, nats = jax.jit(tidxflow.load(finished).model.__call__), []
    for start in range(0, len(tokens) - 1, 32):
        window = tokens[start : start + 33]
        log_probs = log_softmax(np.float64(model(window[None, :-1])[0]), -1)
        nats += list(-log_probs[np.arange(len(window) - 1), window[1:]])
    for result in summary(finished), succeed("eval", f"--workdir={finished}"):
        assert (result["step"], result["tokens"]) == (12, len(tokens) - 1)
        assert result["loss"] == pytest.approx(np.mean(nats), abs=1e-5)
        assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))
        assert result["bits_per_byte"] == pytest.approx(result["loss"] / math.log(2))
    assert result["loss"] < rows(finished)[0]["train/loss"] - 1


def test_eval_options(finished, tmp_path):
    def evaluate(*words):
        return succeed("eval", f"--workdir={finished}", *words)

    plain, sliding = evaluate(), evaluate("--stride=8")
    assert sliding["tokens"] == plain["tokens"] and sliding["loss"] != plain["loss"]
    assert evaluate("--step=4")["loss"] > plain["loss"] == evaluate("--step=best")["loss"]
    (tmp_path / "other.txt").write_text("x" * 1000)
    assert evaluate(f"--config.data.path={tmp_path / 'other.txt'}")["tokens"] == 999
    assert "limit of 10,000" in refuse("eval", f"--workdir={finished}", "--depth=100000000")
    assert "4, 8, 12" in refuse("eval", f"--workdir={finished}", "--step=5")
    assert "no test split" in refuse("eval", f"--workdir={finished}", "--split=test")


def test_a_finished_run_does_not_train_and_a_longer_one_extends_it(copied, finished, corpus):
    assert succeed(*flags(corpus), f"--workdir={copied}") == summary(finished)
    assert rows(copied) == rows(finished)
    longer = {"train.steps": 21, "checkpoint.keep": 2, "train.sample_tokens": 8}
    assert succeed(*flags(corpus, longer), f"--workdir={copied}")["step"] == 21
    assert [row["step"] for row in rows(copied)] == [*range(2, 21, 2), 21]
    assert sorted(path.name for path in (copied / "checkpoints").iterdir()) == ["12", "20", "21"]
    assert "already at step 21" in refuse(*flags(corpus), f"--workdir={copied}")

    events = EventAccumulator(str(copied)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [
        row["step"] for row in rows(copied)
    ]
    wanted = {
        "train/flop_utilization",
        "train/weight_norm",
        "eval/bits_per_byte",
        "gate_first_input/layer_2",
    }
    assert wanted <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Tensors("sample")] == [16, 20, 21]
    assert events.PluginTagToContent("hparams")


def test_the_best_checkpoint_outlives_the_latest(tmp_path):
    for name, text in (("train.txt", "ab" * 400), ("valid.txt", "xy" * 50)):
        (tmp_path / "text").mkdir(exist_ok=True)
        (tmp_path / "text" / name).write_text(text)
    tidxflow.train(tiny("tis", tmp_path / "text", {"checkpoint.keep": 1}), tmp_path / "run")
    best = min((loss, step) for step, _, loss in losses(tmp_path / "run") if loss)[1]
    assert {path.name for path in (tmp_path / "run" / "checkpoints").iterdir()} == {str(best), "12"}
    assert tidxflow.load(tmp_path / "run", "best").step == best < 12


@pytest.mark.parametrize(
    "settings",
    quick_sample(
        [
            {"mesh.data": 4},
            {"mesh.fsdp": 4},
            {"mesh.fsdp": 2, "mesh.tensor": 2, "train.microbatches": 2},
            {"model.backend": "interpret", "train.steps_per_dispatch": 3},
        ],
        lambda settings: "mesh.tensor" in settings,
    ),
    ids=str,
)
def test_the_losses_do_not_depend_on_how_the_step_is_run(finished, corpus, tmp_path, settings):
    result = tidxflow.train(tiny("tis", corpus, settings), tmp_path)
    assert_close_losses(tmp_path, finished)
    assert result["loss"] == pytest.approx(summary(finished)["loss"], abs=1e-4)


@pytest.mark.slow
def test_four_way_tensor_parallelism(corpus, tmp_path):
    for ways in (1, 4):
        tidxflow.train(
            tiny("tis", corpus, {"model.heads": 4, "mesh.tensor": ways}), tmp_path / str(ways)
        )
    assert_close_losses(tmp_path / "4", tmp_path / "1")


def rewind(workdir, *steps):
    """As if the run had been killed before it saved these."""
    for step in steps:
        shutil.rmtree(workdir / "checkpoints" / str(step))


@pytest.mark.slow
def test_a_run_saved_on_four_devices_continues_on_one_and_on_two(finished, corpus, tmp_path):
    for settings, lost in (({"mesh.fsdp": 4}, (8, 12)), ({}, (12,)), ({"mesh.data": 2}, ())):
        tidxflow.train(tiny("tis", corpus, settings), tmp_path)
        assert_close_losses(tmp_path, finished)
        rewind(tmp_path, *lost)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [(name, {}) for name in MODELS] + sample(8), ids=str)
def test_every_model_trains_and_resumes_on_a_mesh(name, settings, corpus, tmp_path):
    config = tiny(
        name, corpus, settings | {"mesh.fsdp": 2, "mesh.tensor": 2, "train.sample_tokens": 2}
    )
    result = tidxflow.train(config, tmp_path)
    unbroken = losses(tmp_path)
    assert result["loss"] < unbroken[0][1] - 0.5
    rewind(tmp_path, 12)
    assert tidxflow.train(config, tmp_path)["loss"] == result["loss"]
    assert losses(tmp_path) == unbroken
    assert name != "deq" or rows(tmp_path)[-1]["train/solver_residual"] > 0


@pytest.mark.slow
def test_nothing_compiles_after_warm_up_or_on_resume(copied, finished, corpus, monkeypatch):
    from tidxflow.training import job

    events, run_loop = [], job.run_loop

    def watched(*args):
        events.append("loop")
        return run_loop(*args)

    def listen(event, *_, **__):
        events.append(event.rsplit("/", 1)[1])

    monkeypatch.setattr(job, "run_loop", watched)
    config = tiny("tis", corpus, {"train.sample_tokens": 40})
    for _ in range(2):
        events.clear()
        forget_programs()  # A real resume is a new process.
        rewind(copied, 12)
        jax.monitoring.register_event_listener(listen)
        try:
            tidxflow.train(config, copied)
        finally:
            jax.monitoring.unregister_event_listener(listen)
        assert "compile_requests_use_cache" not in events[events.index("loop") :]
    assert "cache_hits" in events and "cache_misses" not in events
    assert_same_run(copied, finished)


def test_one_step_with_a_profile(corpus, tmp_path):
    assert (
        tidxflow.train(tiny("fnet", corpus, {"train.steps": 1}), tmp_path, profile=True)["step"]
        == 1
    )
    assert rows(tmp_path)[0]["train/learning_rate"] == pytest.approx(0.02)
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))


def test_callbacks_get_each_logged_row(corpus, tmp_path):
    calls = []
    tidxflow.train(tiny("tis", corpus), tmp_path, callbacks=[lambda *call: calls.append(call)])
    assert [{"step": step} | row for step, row in calls] == rows(tmp_path)
    assert [step for step, row in calls if "eval/loss" in row] == [4, 8, 12]


def test_a_workdir_alone_resumes_its_run(copied, finished):
    rewind(copied, 12)
    assert succeed("train", f"--workdir={copied}")["step"] == 12
    assert_same_run(copied, finished)
    assert succeed(f"--workdir={copied}", "--config.train.steps=20")["step"] == 20
    assert tidxflow.train(None, copied)["step"] == 20
    assert "model.width: 32" in refuse(f"--workdir={copied}", "--config.model.width=64")


@pytest.mark.slow
def test_checkpoints_by_time(corpus, tmp_path):
    def saved(minutes):
        workdir = tmp_path / str(minutes)
        config = tiny("tis", corpus, {"checkpoint.minutes": minutes, "checkpoint.keep": 20})
        tidxflow.train(config, workdir, callbacks=[lambda step, _: step == 2 and time.sleep(3.2)])
        return Workdir(workdir).checkpoints

    assert saved(60).steps() == [12]
    timed = saved(0.05)  # Due while the callback waits, and agreed on two dispatches later.
    assert 2 < timed.steps()[0] <= 5 and len(timed.steps()) < 6
    assert timed.info(timed.steps()[0])["eval_loss"] > timed.info(12)["eval_loss"]
    assert losses(tmp_path / "0.05") == losses(tmp_path / "60")


def test_seeds_and_rates_share_one_program(corpus):
    def text(settings):
        forget_programs()
        config = tiny("tis", corpus, settings | {"model.dropout": 0.1})
        return Program(config, 256, make_mesh(config)).trace(1).lower().as_text()

    assert text({"seed": 1}) == text({"seed": 2, "optimizer.learning_rate": 0.5})


@pytest.mark.slow
def test_dropout_does_not_depend_on_the_mesh(corpus, tmp_path):
    for ways in (1, 4):
        settings = {"model.dropout": 0.3, "mesh.data": ways, "train.microbatches": 2}
        tidxflow.train(tiny("universal", corpus, settings), tmp_path / str(ways))
    assert_close_losses(tmp_path / "4", tmp_path / "1")


@pytest.mark.slow
def test_a_restarted_watcher_keeps_its_curve(copied, corpus):
    succeed("eval", "--watch", f"--workdir={copied}")
    longer = {"train.steps": 20, "checkpoint.keep": 2}
    succeed(*flags(corpus, longer), f"--workdir={copied}")
    for _ in range(2):
        assert succeed("eval", "--watch", f"--workdir={copied}")["step"] == 20
        curve = EventAccumulator(str(copied / "eval_validation")).Reload().Scalars("eval/loss")
        assert [event.step for event in curve] == [4, 8, 12, 16, 20]


def test_text_is_scored_beyond_the_training_length(finished):
    plain = succeed("eval", f"--workdir={finished}")
    longer = succeed("eval", f"--workdir={finished}", "--config.data.seq_len=200")
    assert longer["tokens"] == plain["tokens"] and 0 < abs(longer["loss"] - plain["loss"]) < 0.2
