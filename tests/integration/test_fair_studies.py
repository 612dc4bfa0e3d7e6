"""Matched controls, searches, further evaluations, and studies that meet trouble."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT, SHORT, call, refuse, succeed
from study_files import hand_started, stats, study_file

from tidxflow.studies.rows import read_runs


@pytest.mark.slow
def test_matching_leaves_the_accelerator_to_the_runs(tmp_path):
    control = {"config": "parcae", "match": {"to": "tis", "on": ["parameters", "flops"]}}
    words = study_file(tmp_path, variants={"tis": "tis", "control": control})
    done = subprocess.run(  # With this platform, any use of a device fails.
        [sys.executable, ROOT / "main.py", *words, "--dry_run"],
        env=os.environ | {"JAX_PLATFORMS": "absent"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and json.loads(done.stdout)["matched"], done.stderr


def test_slurm_is_given_the_cores(tmp_path, corpus, monkeypatch):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/words\necho 7\n')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    words = study_file(tmp_path, variants={"a": "tis:tiny"}, settings={"data.path": str(corpus)})
    assert "is for --slurm" in refuse(*words, "--cpus_per_task=8")
    assert succeed(*words, "--slurm", "--cpus_per_task=8")["slurm_jobs"] == ["7"]
    assert {"--cpus-per-task=8", "--array=0,1,2,3,4"} < {*(tmp_path / "words").read_text().split()}


def test_hand_started_runs_are_pooled_only_with_their_like(tmp_path, finished):
    for seed in (1, 2):
        hand_started(tmp_path, finished, f"scratch{seed}", seed=seed)
        source = str(tmp_path / f"scratch{seed}")
        hand_started(tmp_path, finished, f"tuned{seed}", seed=seed + 2, train__init_from=source)
    many = {"model__gate": "tanh", "model__conv": 0, "optimizer__clip": 3, "optimizer__warmup": 0.5}
    hand_started(tmp_path, finished, "other", **many)
    hand_started(tmp_path, finished, "torn")
    (tmp_path / "torn" / "config.json").write_text("{")
    (table,) = stats(tmp_path)
    found = {v["variant"]: v["n"] for v in table["variants"]}
    assert sorted(found.values()) == [0, 1, 2, 2] and found["torn"] == 0
    assert all(len(name) <= 60 and name.count("=") <= 2 for name in found)
    assert len({v["family"] for v in table["variants"] if v["n"]}) == 3


@pytest.mark.slow
def test_a_widened_grid_repeats_no_trial_and_loses_no_run(corpus, tmp_path):
    def run(*rates):
        study = {"presets": "tiny", "settings": SHORT | {"data.path": str(corpus)}, "seeds": (1,)}
        succeed(*study_file(tmp_path, variants={"a": "fnet"}, search=rates, **study))
        (row,) = read_runs(tmp_path / "out" / "runs.jsonl")
        return row

    first = run(1e-3)
    assert run(1e-5, 1e-3) == first  # The new trial is worse.
    last = run(1e-5, 1e-3, 1)
    assert last["search_choice"] == {"rate": 1} and last["loss"] < first["loss"]
    kept = tmp_path / "out" / "a" / "seed_1_superseded_1"
    assert json.loads((kept / "row.json").read_text()) == first and (kept / "summary.json").exists()
    logs = [log.read_text() for log in tmp_path.glob("out/search/a/*/train.log")]
    assert [log.count("New attempt") for log in logs] == [1, 1, 1]
    assert len(read_runs(tmp_path / "out" / "search.jsonl")) == 3
    assert stats(tmp_path / "out")[0]["search"][0]["at_edge"] == ["rate"]


@pytest.mark.slow
def test_a_matched_study_with_further_evaluations(tmp_path):
    plain = {"config": "transformer", "match": {"to": "looped", "on": "parameters"}}
    plain["evaluations"] = {"long": {"data.task_length": 6}}
    words = study_file(
        tmp_path,
        presets="tiny,parity",
        settings=SHORT | {"data.task_length": 4},
        variants={"looped": "looped", "plain": plain},
        evaluations={"long": {"data.task_length": 6, "loops": 9, "quantize": "int4"}},
        metric="exact_match",
        seeds=(1,),
    )
    assert succeed(*words, "--test", "--jobs=2")["ok"] == 2
    looped, plain = sorted(read_runs(tmp_path / "out" / "runs.jsonl"), key=lambda r: r["order"])
    assert plain["parameters"] == pytest.approx(looped["parameters"], rel=0.02)
    workdir = f"--workdir={tmp_path}/out/looped/seed_1"
    flags = ("--config.data.task_length=6", "--loops=9", "--quantize=int4", "--split=test")
    direct = succeed("eval", workdir, *flags)
    for key in ("loss", "bytes", "flops_per_token"):
        assert looped["evaluations"]["long"]["test"][key] == pytest.approx(direct[key], abs=1e-5)
    found = [(e["name"], e["split"]) for e in stats(tmp_path / "out")[0]["evaluations"]]
    assert found == [(name, split) for name in (None, "long") for split in ("validation", "test")]


@pytest.mark.slow
def test_a_damaged_run_fails_alone(corpus, tmp_path):
    study = {"presets": "tiny", "settings": SHORT | {"data.path": str(corpus)}, "seeds": (1, 2)}
    words = study_file(tmp_path, variants={"a": "fnet"}, **study)
    (tmp_path / "out" / "a" / "seed_1").mkdir(parents=True)
    (tmp_path / "out" / "a" / "seed_1" / "config.json").write_text("{")
    result = succeed(*words)
    assert (result["ok"], result["failed"]) == (1, 1)
    assert "config.json" in read_runs(tmp_path / "out" / "runs.jsonl")[0]["error"]
    assert call(*words, "--task=0")[0] == 1
