"""Matched controls, searches, further evaluations, and studies that meet trouble."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, SHORT, call, refuse, succeed
from matplotlib.text import Text
from test_studies import run_row, write_rows

from tidxflow.studies import rows as rows_module
from tidxflow.studies.definition import continued, load_study
from tidxflow.studies.figures import draw_all
from tidxflow.studies.rows import read_runs, store
from tidxflow.studies.statistics import analyse
from tidxflow.studies.tasks import list_tasks


def study_file(folder, **study):
    """The words that run it."""
    (folder / "mine.py").write_text(f"def get_config():\n    return {study!r}\n")
    return "study", f"--config={folder / 'mine.py'}", f"--workdir={folder / 'out'}"


def tasks_of(folder):
    (folder / "out").mkdir(exist_ok=True)
    return list_tasks(load_study(str(folder / "mine.py"), {}), folder / "out")


def pretend(task, **more):
    """Records a task as finished, without training."""
    row = task.record("ok", None, 1) | {"loss": 1.0, "dtype": task.config.model.dtype} | more
    store(task.table, row)


def stats(folder):
    succeed("report", f"--workdir={folder}")
    return json.loads((folder / "report" / "stats.json").read_text())["tables"]


def figures(rows):
    return {name: figure for name, _, figure in draw_all(analyse(rows)[0]["variants"])}


@pytest.mark.parametrize("width", [64, 160, 256])
def test_a_matched_transformer_is_within_two_percent_by_its_formula(tmp_path, width):
    def by_hand(config):  # Two tables; in each layer attention, an MLP and two norms; a last norm.
        w, hidden = config.model.width, round(config.model.width * config.model.mlp_ratio)
        return 2 * 256 * w + config.model.depth * (4 * w * w + 2 * w * hidden + 2 * w) + w

    plain = {"config": "transformer", "model.conv": 0}
    variants = {
        "shallow": plain | {"model.depth": 1, "model.width": width},
        "deep": plain | {"match": {"to": "shallow", "on": "parameters"}},
    }
    study_file(tmp_path, variants=variants)
    shallow, deep = (v.config({}) for v in load_study(f"{tmp_path}/mine.py", {}).variants.values())
    assert deep.model.depth == 6 and by_hand(deep) == pytest.approx(by_hand(shallow), rel=0.02)


def test_a_batch_twice_as_large_is_matched_by_half_the_steps(tmp_path):
    large = {"config": "tis", "train.batch_size": 16, "match": {"to": "tis", "on": "flops"}}
    words = study_file(tmp_path, variants={"tis": "tis", "large": large})
    assert succeed(*words, "--dry_run")["matched"] == [{"variant": "large", "train.steps": 500}]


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


def control(**more):
    return {"variants": {"a": "tis", "b": {"config": "transformer"} | more}}


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"variants": ["tis"]}, '"variants" must be a dict'),
        ({"variants": {"a": 3}}, 'needs a "config"'),
        ({"variants": {1: "tis"}}, "the key 1 must be text"),
        ({"variants": {"a": {"config": 3}}}, '"config" must be text'),
        ({"seeds": 3}, '"seeds" must be a list'),
        ({"presets": ["tiny"]}, '"presets" must be text'),
        ({"settings": "train.steps=3"}, '"settings" must be a dict'),
        ({"cpu": "small"}, '"cpu" must be a dict'),
        ({"cpu": {"seeds": 1}}, '"seeds" must be a list'),
        ({"search": 2}, '"search" must be a list'),
        ({"search": {"rate": 2}}, "needs a list of values for rate"),
        ({"search": {"rate": (1, 1.0)}}, "repeats a value"),
        ({"search": {"data.name": ("ptb", "wikitext2")}}, "cannot choose data.name"),
        ({"search": {"optimizer.clipp": (1, 2)}}, "Did you mean 'optimizer.clip'"),
        ({"search": {"model.width": (32, 33)}}, "Variant 'a'"),
        ({"search": {"train.steps": (1, 2)}, "search_settings": {"train.steps": 1}}, "in both"),
        ({"metric": "exact_mach"}, "Did you mean 'exact_match'"),
        ({"evaluations": {"x": 8}}, "needs a name and keys"),
        ({"evaluations": {"x": {"model.width": 8}}}, "Only the corpus and lengths"),
        (control(evaluations={"x": {"loops": 8}}), "its depth cannot change"),
        (control(search=(1, 2)), "'a' has 0, 'b' has 2"),
        (control(group=["x"]), '"group" must be text'),
        (control(match="a"), '"match" must be a dict'),
        (control(match={"to": "b", "on": "flops"}), "must match an earlier one"),
        (control(match={"to": "a", "on": "size"}), '"match" must be like'),
        (control(match={"to": "a", "on": "flops"}, **{"train.steps": 3}), "drop that key"),
        (control(match={"to": "a", "on": "flops"}) | {"settings": SHORT}, "cannot come within 2%"),
    ],
)
def test_a_mistake_in_a_study_file_is_named(tmp_path, study, message):
    words = study_file(tmp_path, **{"variants": {"a": "tis"}} | study)
    assert message in refuse(*words) and not (tmp_path / "out").exists()


def test_a_metric_that_the_corpus_lacks_is_refused_before_any_run(tmp_path, corpus):
    words = study_file(tmp_path, variants={"a": "tis:tiny"}, metric="exact_match")
    assert "has no answers" in refuse(*words, f"--config.data.path={corpus}")


def test_a_finished_study_refuses_another_dtype(tmp_path):
    words = study_file(tmp_path, variants={"a": "tis"}, seeds=(1,))
    pretend(*tasks_of(tmp_path))
    assert succeed(*words, "--dry_run")["pending"] == 0
    assert "other settings" in refuse(*words, "--dry_run", "--config.model.dtype=bfloat16")


def test_a_finished_study_is_read_once(tmp_path, monkeypatch):
    words = study_file(tmp_path, variants={"a": "tis", "b": "tim"}, seeds=tuple(range(20)))
    for task in tasks_of(tmp_path):
        pretend(task)
    reads = []
    monkeypatch.setattr(rows_module, "read_runs", lambda path: reads.append(1) or read_runs(path))
    assert succeed(*words)["ok"] == 40 and len(reads) == 1


def test_a_search_picks_by_the_metric_and_carries_a_factor_over(tmp_path):
    grid = {"rate": (0.5, 1), "optimizer.clip": (0.5, 2)}
    small = {"model.width": 32, "optimizer.learning_rate": 1.0}
    study = {"search": grid, "search_settings": small, "metric": "exact_match", "seeds": (1,)}
    study_file(tmp_path, variants={"a": "looped:parity"}, **study)
    *trials, run = tasks_of(tmp_path)
    for task, exact, loss in zip(trials, (0.2, 0.9, 0.9, 0.5), (0.1, 0.3, 0.4, 0.2), strict=True):
        assert run.choice() is None and "--config.model.width=32" in task.begin()
        pretend(task, exact_match=exact, loss=loss)
    rate = run.config.optimizer.learning_rate / 2
    assert {"--config.optimizer.clip=2.0", f"--config.optimizer.learning_rate={rate}"} < {
        *run.begin()
    }
    assert "--config.model.width=32" not in run.begin() and len({t.workdir for t in trials}) == 4


def test_a_first_release_grid_can_be_widened(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/release_1/study", tmp_path / "study")
    text = (ROOT / "tests/fixtures/release_1/study.py").read_text()
    (tmp_path / "study.py").write_text(text.replace("(0.5, 1)", "(0.5, 1, 2)"))
    monkeypatch.chdir(tmp_path)
    plan = succeed("study", "--config=study.py", "--workdir=study", "--dry_run")
    assert [t["done"] for t in plan["tasks"] if "search" in t["run"]] == [True, True, False] * 2
    (choice,) = stats(tmp_path / "study")[0]["search"]
    trials = [row for row in read_runs(tmp_path / "study/search.jsonl") if row["variant"] == "tim"]
    best = min(trials, key=lambda row: row["loss"])["search_factor"]
    assert choice == {"variant": "tim", "trials": 2, "choice": {"rate": best}, "at_edge": ["rate"]}


@pytest.mark.parametrize(
    ("spec", "rows", "runs"), [("headline", "one_recipe", 40), ("scaling:cpu", "shapes", 27)]
)
@pytest.mark.parametrize("kept", [1, 20])
def test_a_first_release_study_goes_on_under_its_old_name(tmp_path, spec, rows, runs, kept):
    stored = (ROOT / "results" / rows / "runs.jsonl").read_text().splitlines(keepends=True)
    own = sorted(stored, key=lambda line: json.loads(line)["order"])[:kept]
    (tmp_path / "runs.jsonl").write_text("".join(own))
    plan = succeed("study", f"--config={spec}", f"--workdir={tmp_path}", "--dry_run")
    assert (plan["runs"], plan["pending"]) == (runs, runs - kept)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ([], "headline:cpu"),
        (["tis/seed_42"], "one_recipe:cpu"),  # It was stopped in its first run.
        (["search/tis/rate_x1"], "headline:cpu"),
        (["search/tis/rate_x1", "tis/seed_42"], "headline:cpu"),
    ],
)
def test_a_workdir_with_no_rows_is_known_by_its_folders(tmp_path, folders, expected):
    for folder in folders:
        (tmp_path / folder).mkdir(parents=True)
    assert continued("headline:cpu", tmp_path) == expected


def test_slurm_is_given_the_cores(tmp_path, corpus, monkeypatch):
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/words\necho 7\n')
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    words = study_file(tmp_path, variants={"a": "tis:tiny"}, settings={"data.path": str(corpus)})
    assert "is for --slurm" in refuse(*words, "--cpus_per_task=8")
    assert succeed(*words, "--slurm", "--cpus_per_task=8")["slurm_jobs"] == ["7"]
    assert {"--cpus-per-task=8", "--array=0,1,2,3,4"} < {*(tmp_path / "words").read_text().split()}


def test_a_report_says_what_is_equal_and_what_is_better(tmp_path):
    def row(name, seed, parameters, exact):
        further = {"long": {"settings": {}, "validation": {"exact_match": exact + seed / 100}}}
        costs = {"parameters": parameters, "flops": parameters**2, "tokens": 8}
        return run_row(name, seed, 1.0, metric="exact_match", evaluations=further, **costs)

    rows = [row("a", s, 1015, 0.9) for s in (1, 2, 3)] + [row("b", s, 1000, 0.1) for s in (4, 5, 6)]
    write_rows(tmp_path, rows)
    (table,) = stats(tmp_path)
    (pair,), (long,) = table["comparisons"], table["evaluations"]
    assert pair["equal"] == ["parameters", "tokens"]
    assert pair["mismatch"] == pytest.approx({"parameters": 0.015, "flops": 0.030225, "tokens": 0})
    assert [v["mean"] for v in long["variants"]] == pytest.approx([0.92, 0.15])
    text = (tmp_path / "report" / "report.md").read_text()
    assert "a is better" in text and "| parameters, tokens | +1.5% | +3.0% | +0.0% |" in text


def test_curves_go_against_each_cost_but_time_only_on_one_machine():
    rows = [run_row(name, 1, 1.0, steps=2, tokens=64, machine="2 × A") for name in "ab"]
    drawn = figures(rows)
    ends = {n: drawn[f"curves_{n}"].axes[0].lines[0].get_xdata()[-1] for n in ("tokens", "flops")}
    assert ends == {"tokens": 64, "flops": 1e9}
    assert drawn["curves_time"].axes[0].lines[0].get_xdata()[-1] == 0.01
    rows[1]["machine"] = "2 × B"
    assert drawn.keys() - figures(rows).keys() == {"curves_time", "frontier"}


def hand_started(folder, finished, name, **changes):
    """A copy of a finished run, whose stored config differs."""
    shutil.copytree(finished, folder / name, ignore=shutil.ignore_patterns("checkpoints"))
    record = json.loads((folder / name / "config.json").read_text())
    for key, value in changes.items():
        section, _, leaf = key.rpartition("__")
        (record[section] if section else record)[leaf] = value
    (folder / name / "config.json").write_text(json.dumps(record))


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


def test_no_scaling_line_joins_unrelated_models():
    rows = [run_row(name, 1, 1.0, model="tis", family=name) for name in ("a", "bb")]
    assert "scaling" not in figures(rows)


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
        evaluations={"long": {"data.task_length": 6, "loops": 9}},
        metric="exact_match",
        seeds=(1,),
    )
    assert succeed(*words, "--test", "--jobs=2")["ok"] == 2
    looped, plain = sorted(read_runs(tmp_path / "out" / "runs.jsonl"), key=lambda r: r["order"])
    assert plain["parameters"] == pytest.approx(looped["parameters"], rel=0.02)
    workdir = f"--workdir={tmp_path}/out/looped/seed_1"
    direct = succeed("eval", workdir, "--config.data.task_length=6", "--loops=9", "--split=test")
    assert looped["evaluations"]["long"]["test"]["loss"] == pytest.approx(direct["loss"], abs=1e-5)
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


def test_equal_losses_get_labels_that_do_not_overlap():
    figure = figures([run_row(f"variant {i}", 1, 1 + (i == 0)) for i in range(20)])["flops"]
    figure.draw_without_rendering()
    boxes = [Text.get_window_extent(label) for label in figure.axes[0].texts]
    assert len(boxes) == 20 and all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert figure.axes[0].texts[np.argmax([box.y0 for box in boxes])].get_text() == "variant 0"
