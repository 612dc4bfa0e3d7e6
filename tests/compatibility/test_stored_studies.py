"""Studies whose rows are in format 1 continue, with the settings that they began with."""

import json
import math
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, refuse, report_without_images, succeed
from study_files import study_file

from tidxflow.config import get_config, resolve
from tidxflow.config.catalog import PRESETS
from tidxflow.migrations.recipe import format_1_recipe
from tidxflow.migrations.study import (
    PlannedRun,
    pinned_settings,
    recorded_settings,
    upgrade_for_report,
)
from tidxflow.studies.definition import continued, load_study
from tidxflow.studies.rows import read_runs
from tidxflow.studies.settings import decisive_settings, family
from tidxflow.studies.tasks import list_tasks
from tidxflow.training.settings import run_config
from tidxflow.workdir import Workdir

FIXTURES = ROOT / "tests" / "fixtures"
RELEASE = FIXTURES / "release_746bba0" / "study"
WORDS = ("study", "--config=study.py", "--workdir=.")
FACTORS = "optimizer.factors_as_matrices"


@pytest.fixture
def half_done(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
    return tmp_path / "copy"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("spec", "settings", "fingerprint", "old_family"),
    json.loads((RELEASE / "fingerprints.json").read_text()),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_releases_hashes_are_recognised(spec, settings, fingerprint, old_family):
    def is_recognised(config):
        row = {"format_version": 1, "dtype": config.model.dtype, "config_fingerprint": fingerprint}
        planned = PlannedRun(decisive_settings(config), (), (), lambda: None)
        return recorded_settings(row, planned) is not None

    config = resolve(get_config(spec), settings)
    config = resolve(get_config(spec), settings | format_1_recipe(config))
    assert is_recognised(config)
    assert not is_recognised(config.updated({"optimizer.clip": 7.0}))
    assert family(config, trusted=True) == old_family


def test_a_study_of_large_models_keeps_its_unscaled_learning_rates():
    settings = decisive_settings(resolve(get_config("tis:large"), {}))
    planned = PlannedRun(settings, (), (), lambda: None)
    assert settings["optimizer.base_width"] == 256
    assert pinned_settings([({"format_version": 1}, planned)]) == {"optimizer.base_width": 0}
    assert pinned_settings([({"settings": settings}, planned)]) == {}


def test_a_run_of_a_large_preset_resumes_with_unscaled_learning_rates(monkeypatch):
    folder = Workdir(FIXTURES / "format_1" / "workdir")
    stored = folder.record().config
    monkeypatch.setitem(PRESETS, "wide", {"optimizer.base_width": 256})
    asked = get_config(f"{stored.model.name}:wide")
    assert resolve(asked, {}).optimizer.base_width == 256
    assert run_config(asked, {}, folder).optimizer.base_width == 0


def test_a_dry_run_and_a_report_leave_the_rows_alone(half_done):
    before = contents(half_done)
    plan = succeed(*WORDS, "--dry_run")
    assert [task["run"] for task in plan["tasks"] if not task["done"]] == ["low rank, seed 1"]
    assert contents(half_done) == before  # Not even a lock file, so it may be read-only.
    report_without_images(".")
    assert before.items() <= contents(half_done).items()


def test_other_settings_are_still_refused(half_done):
    assert "had other settings" in refuse(*WORDS, "--dry_run", "--config.optimizer.clip=3")
    assert "had other settings" in refuse(*WORDS, "--dry_run", "--config.model.dtype=bfloat16")


@pytest.mark.slow
def test_the_last_run_gets_the_result_that_the_release_gave_it(half_done):
    (first,) = read_runs(half_done / "runs.jsonl")
    assert succeed(*WORDS)["ok"] == 2
    assert len(list(half_done.rglob("train.log"))) == 1
    kept, new = read_runs(half_done / "runs.jsonl")
    expected = json.loads((half_done / "expected.json").read_text())
    assert kept == first
    assert new["format_version"] == 2 and new["settings"][FACTORS]
    for key in ("family", "corpus_fingerprint", "search_choice", "learning_rate", "parameters"):
        assert new[key] == expected[key]
    assert new["floors"] == pytest.approx(expected["floors"])
    assert new["loss"] == pytest.approx(expected["loss"], abs=1e-3)
    scores = [row["evaluations"]["long"]["validation"] for row in (new, expected)]
    assert scores[0].pop("flops_per_token") > 0  # The release did not record it.
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert succeed(*WORDS, "--dry_run")["pending"] == 0


def test_an_older_default_outlives_the_rows_that_showed_it(tmp_path, monkeypatch):
    root = shutil.copytree(FIXTURES / "release_1" / "study", tmp_path / "study")
    monkeypatch.chdir(FIXTURES / "release_1")
    study = load_study("study.py", {}, root)
    tasks = list_tasks(study, root)
    tim, low_rank = tasks[-2:]
    assert f"--config.{FACTORS}=False" in low_rank.begin()
    assert not any(FACTORS in word for word in tim.begin())  # It has no factors.
    for task in tasks:
        task.record("failed", "out of time", 1)
    assert {row["format_version"] for row in read_runs(root / "search.jsonl")} == {2}

    def recipe_in(workdir):
        config = list_tasks(load_study("study.py", {}, workdir), workdir)[-1].config
        optimizer = config.optimizer
        mlp = (config.model.activation, config.model.mlp_ratio == 4)
        return optimizer.factors_as_matrices, optimizer.beta1, optimizer.adam_ratio, *mlp

    for folder in filter(Path.is_dir, root.iterdir()):
        shutil.rmtree(folder)
    assert recipe_in(root) == (False, 0.9, 0.3, "relu2", True)
    assert recipe_in(tmp_path / "new") == (True, 0.8, 1.0, "swiglu", False)


def test_a_study_that_was_stopped_in_its_first_run_keeps_its_recipe(tmp_path):
    study_file(tmp_path, variants={"a": "tim"})
    (tmp_path / "out" / "a" / "seed_42").mkdir(parents=True)
    shutil.copy(FIXTURES / "format_1/workdir/config.json", tmp_path / "out" / "a" / "seed_42")
    study = load_study(f"{tmp_path}/mine.py", {}, tmp_path / "out")
    flags = list_tasks(study, tmp_path / "out")[-1].begin()
    assert {"--config.model.mlp_ratio=2.0", "--config.optimizer.beta1=0.9"} < set(flags)
    shutil.rmtree(tmp_path / "out" / "a")  # Its run would now have upgraded that config.
    study = load_study(f"{tmp_path}/mine.py", {}, tmp_path / "out")
    assert study.variants["a"].config({}).model.activation == "relu2"


def test_a_control_is_matched_under_the_recipe_that_its_study_began_with(tmp_path):
    control = {"config": "transformer", "match": {"to": "tim", "on": "parameters"}}
    variants = {"tim": {"config": "tim", "model.width": 80}, "control": control}

    def control_of(workdir, **more):
        study_file(tmp_path, variants=variants, **more)
        return load_study(f"{tmp_path}/mine.py", {}, workdir).variants["control"].config({})

    assert control_of(RELEASE) == control_of(None, presets="relu2") != control_of(None)


def test_a_users_own_file_with_a_shipped_name_is_not_renamed(tmp_path):
    shutil.copy(ROOT / "results" / "one_recipe" / "runs.jsonl", tmp_path)
    own_file = shutil.copy(ROOT / "configs" / "studies" / "headline.py", tmp_path)
    assert continued(own_file, tmp_path) == own_file
    assert continued(str(ROOT / "configs" / "studies" / "headline.py"), tmp_path) == "one_recipe"


def test_bits_per_byte_that_counted_chat_markers_are_not_mixed_in(tmp_path):
    def row(seed, version, loss, text_bytes):
        scores = {"loss": loss, "bits_per_byte": loss * 100 / text_bytes / math.log(2)}
        about = {"format_version": version, "variant": "a", "seed": seed, "corpus_fingerprint": "c"}
        further = {"long": {"settings": {}, "validation": scores}}
        return about | scores | {"metric": "bits_per_byte", "evaluations": further}

    rows = [row(1, 1, 2.0, text_bytes=240), row(2, 2, 3.0, text_bytes=100)]
    (tmp_path / "runs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    report_without_images(tmp_path)
    (table,) = json.loads((tmp_path / "report" / "stats.json").read_text())["tables"]
    as_trained, long = (evaluation["variants"][0]["values"] for evaluation in table["evaluations"])
    assert as_trained == pytest.approx({"1": 2 / math.log(2), "2": 3 / math.log(2)})
    assert long.keys() == {"2"}


def test_no_published_row_has_its_bits_per_byte_changed():
    runs = [row for path in ROOT.glob("results/*/runs.jsonl") for row in read_runs(path)]
    assert len(runs) > 400 and upgrade_for_report(runs, []) == runs
