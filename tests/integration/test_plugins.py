"""Training with a researcher's own parts."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import FINAL_ONLY, ROOT, finish, flags, launch, refuse, rows, succeed, tiny

import tidxflow
from tidxflow.training.probe import refuse_if_not_causal
from tidxflow.training.settings import run_config

TOKENS = np.random.default_rng(0).integers(50, size=(2, 12))
MOMENTUM = {"model.step": "my_rule:Momentum"}


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.slow
def test_a_plugin_is_found_again_from_the_workdir_and_tuned_at_a_longer_context(corpus, tmp_path):
    parts = {"model.sharing": "my_parts:Blend", "model.first_mixer": "my_parts:RunningMean"}
    run = tmp_path / "run"
    result = tidxflow.train(tiny("tim", corpus, FINAL_ONLY | parts), run)
    assert result["loss"] < rows(run)[0]["train/loss"] - 1
    assert succeed("eval", f"--workdir={run}")["loss"] == pytest.approx(result["loss"], abs=1e-5)
    assert succeed("generate", f"--workdir={run}", "--max_tokens=40")["text"]
    longer = tiny("tim", corpus, FINAL_ONLY | parts | {"train.init_from": run, "data.seq_len": 64})
    assert tidxflow.train(longer, tmp_path / "longer")["loss"] < result["loss"]


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        (MOMENTUM | {"model.options": '{"fricton": 1}'}, "'friction'"),
        (MOMENTUM | {"model.options": '{"friction": 2}'}, "at most 1"),
        (MOMENTUM | {"model.residual_scale": 2}, "model.step=residual"),
        ({"model.step": "my_parts:Blend"}, "tidxflow.DepthRule"),
        ({"model.step": "user_parts:Twice"}, "stage_times"),
        ({"model.first_mixer": "user_parts:WholeMean"}, "not causal"),
        ({"model.first_mixer": "user_parts:Unpacked", "data.pack": True}, "context.positions"),
        ({"model.second_mixer": "user_parts:OneAhead"}, "not causal"),
        ({"model.first_mixer": "user_parts:WholeMean", "data.seq_len": 1024}, "not causal"),
    ],
    ids=str,
)
def test_a_faulty_part_is_refused_before_training(settings, cure, corpus, tmp_path):
    assert cure in refuse(*flags(corpus, settings), f"--workdir={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_rounding_is_not_taken_for_a_leak(corpus):
    config = tiny("tis", corpus, {"model.first_mixer": "user_parts:ByFourier"})
    assert refuse_if_not_causal(config) is None


@pytest.mark.slow
def test_the_example_rule_trains_generates_and_runs_in_a_study(corpus, tmp_path):
    def run(*words):
        return finish(launch(*words, cwd=ROOT / "examples"))[0]

    words = (
        "study",
        "--config=my_study.py",
        f"--workdir={tmp_path}",
        f"--config.data.path={corpus}",
    )
    assert run(*words)["ok"] == 4
    first, second = run("report", f"--workdir={tmp_path}")["variants"]
    assert first["mean"] != second["mean"]
    workdir = next(tmp_path.glob("friction_0_2*/seed_1"))
    assert json.loads((workdir / "config.json").read_text())["model"]["options"] == {
        "friction": 0.2
    }
    assert run("generate", f"--workdir={workdir}", "--max_tokens=20")["text"]
    assert "spectra" in run("analyze", f"--workdir={workdir}")["figures"]


@pytest.mark.parametrize("name", ["user_parts:heavy_ball", "optax:adafactor"])
@pytest.mark.slow
def test_any_optax_optimiser_trains_and_resumes(name, corpus, tmp_path):
    config = tiny("fnet", corpus, {"optimizer.name": name, "optimizer.schedule": "cosine"})
    result = tidxflow.train(config, tmp_path)
    assert result["loss"] < rows(tmp_path)[0]["train/loss"]
    shutil.rmtree(tmp_path / "checkpoints" / "12")
    assert tidxflow.train(None, tmp_path)["loss"] == result["loss"]


@pytest.mark.parametrize(("given", "scale"), [({}, 0.5), ({"model.residual_scale": 1}, 1)])
def test_a_chosen_residual_scale_survives_a_change_of_depth(given, scale, finished, corpus):
    config = tiny("tis", corpus, {"train.init_from": finished, "model.depth": 4} | given)
    assert run_config(config, {}).model.residual_scale == scale


def test_two_loads_of_a_run_compile_once(finished):
    traces = []
    forward = jax.jit(lambda model: traces.append(1) or model(TOKENS))
    for _ in range(2):
        forward(tidxflow.load(finished).model)
    assert len(traces) == 1
