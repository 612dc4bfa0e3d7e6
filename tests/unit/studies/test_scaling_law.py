"""The scaling fit, on losses that a known law made."""

import itertools

import numpy as np
import pytest
from helpers import refuse, succeed
from scipy.optimize import curve_fit
from study_files import pretend, stats, study_file, tasks_of

from tidxflow.studies import scaling_law
from tidxflow.studies.rows import read_runs

TRUE = {"E": 1.1, "A": 20.0, "B": 300.0, "alpha": 0.35, "beta": 0.5, "phi": 0.46}


def law(x, e, a, b, alpha, beta, phi):
    once, looped, loops, tokens = x
    return e + a / (once + looped * loops**phi) ** alpha + b / tokens**beta


def variants(noise=0.0, seed=0, loops=(1, 2, 4), tokens=(1e5, 1e6, 1e7)):
    rng, found = np.random.default_rng(seed), []
    for size, r, d in itertools.product((1e4, 3e4, 1e5, 3e5, 1e6), loops, tokens):
        sizes = {"once": size / 2, "looped": size, "loops": r, "tokens": d}
        mean = law(sizes.values(), *TRUE.values()) + noise * rng.normal()
        fit = sizes | {"held_out": size == 1e6}
        found.append({"variant": str(len(found)), "n": 3, "mean": mean, "fit": fit})
    return found


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr(scaling_law, "RESAMPLES", 20)


def constants(found):
    return {name: own["value"] for name, own in found["constants"].items()}


def test_the_law_is_recovered_and_held_out_losses_do_not_move_it():
    given = variants()
    true = [v["mean"] for v in given]
    for v in given:
        v["mean"] += v["fit"]["held_out"]
    found = scaling_law.fit(given)
    assert constants(found) == pytest.approx(TRUE, rel=1e-3)
    assert [p["predicted"]["value"] for p in found["points"]] == pytest.approx(true, abs=1e-4)
    worth = {own["loops"]: own["value"] for own in found["worth"]}
    assert worth == pytest.approx({2: 1.376, 4: 1.892}, abs=1e-3)


def test_a_noisy_fit_equals_scipys():
    used = [v for v in variants(0.005) if not v["fit"]["held_out"]]
    x = np.array([list(v["fit"].values())[:4] for v in used]).T
    expected, _ = curve_fit(law, x, [v["mean"] for v in used], list(TRUE.values()))
    assert list(constants(scaling_law.fit(used)).values()) == pytest.approx(expected, rel=1e-3)


def test_what_does_not_vary_is_not_estimated():
    found = scaling_law.fit(variants(loops=(4,), tokens=(1e6,)))
    assert found["constants"].keys() == {"E", "A", "alpha"} and not found["worth"]
    assert "1 more" in scaling_law.fit(variants(loops=(4,), tokens=(1e6,))[1:])["note"]
    assert "at least three" in scaling_law.fit(variants(tokens=(1e5, 1e6)))["note"]


@pytest.mark.slow
def test_intervals_cover_the_truth_about_as_often_as_they_say(monkeypatch):
    monkeypatch.setattr(scaling_law, "RESAMPLES", 200)
    covered, widths = [], []
    for seed in range(60):
        found = scaling_law.fit(variants(0.003, seed, tokens=(1e6,)))
        (low, high), last = found["constants"]["phi"]["ci95"], found["points"][-1]
        least, most = last["predicted"]["ci95"]
        covered.append((low < TRUE["phi"] < high, least < last["mean"] < most))
        widths.append((high - low, found["constants"]["phi"]["value"]))
    assert np.mean(covered, 0).min() > 0.85
    assert np.mean(widths, 0)[0] < 1.5 * 3.92 * np.std(widths, 0)[1]


def test_a_study_counts_what_loops_and_reports_the_law(tmp_path):
    block = {"config": "transformer:relu2", "model.conv": 0, "model.depth": 4}
    shapes = {"plain": {}, "looped": {"model.sharing": "shared", "model.prelude": 1}}
    given = {
        f"{name} {width}": block | keys | {"model.width": width}
        for width in (32, 64, 96, 128)
        for name, keys in shapes.items()
    }
    assert "Did you mean" in refuse(
        *study_file(tmp_path, variants=given, fit={"held_out": ["plain 12"]})
    )
    words = study_file(tmp_path, variants=given, seeds=(1,), fit={"held_out": ["plain 128"]})
    for task in tasks_of(tmp_path):
        layer = 12 * task.config.model.width**2 + 2 * task.config.model.width
        copies = 4 if "plain" in task.variant.name else 1 + 3**0.5
        pretend(task, loss=1 + 9 / (copies * layer) ** 0.25)
    succeed(*words)
    plain, looped, *_ = (row["fit"] for row in read_runs(tmp_path / "out" / "runs.jsonl"))
    assert (plain["once"], plain["looped"], plain["loops"]) == (4 * 12_352, 0, 1)
    assert (looped["once"], looped["looped"], looped["loops"]) == (12_352, 12_352, 3)
    assert constants(stats(tmp_path / "out")[0]["fit"])["phi"] == pytest.approx(0.5, abs=1e-3)
    text = (tmp_path / "out" / "report" / "report.md").read_text()
    assert "| copies that 3 loops are worth | 1.73 |" in text and "| plain 128 | held out |" in text
