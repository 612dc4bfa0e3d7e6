"""Study files: matched controls, searches and mistakes."""

import pytest
from helpers import SHORT, refuse, succeed
from study_files import pretend, study_file, tasks_of

from tidxflow.config import build_model
from tidxflow.models import declared
from tidxflow.studies import rows as rows_module
from tidxflow.studies.definition import load_study
from tidxflow.studies.rows import read_runs


@pytest.mark.parametrize("width", [64, 160, 256])
def test_a_matched_transformer_is_within_two_percent_by_its_formula(tmp_path, width):
    def by_hand(config):  # Two tables; in each layer attention, an MLP and two norms; a last norm.
        w, hidden = config.model.width, round(config.model.width * config.model.mlp_ratio)
        return 2 * 256 * w + config.model.depth * (4 * w * w + 3 * w * hidden + 2 * w) + w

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
        (control(match={"to": "a", "on": ["bytes", "parameters"]}), "on one size"),
        (control(evaluations={"small": {"quantize": "int2"}}), "int2"),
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


def test_a_control_can_match_the_bytes_of_an_export(tmp_path):
    def int4_data_bytes(config):
        """Half a byte a weight, a float32 scale for 64, and the rest whole."""
        tensors = declared(build_model(config.model, 256)).values()
        small = sum(tensor.size for tensor in tensors if tensor.role not in ("matrix", "table"))
        large = sum(tensor.size for tensor in tensors) - small
        return large * (0.5 + 4 / 64) + 4 * small

    deep = {"config": "transformer", "model.depth": 8}
    variants = {
        "shallow": {"config": "transformer", "model.depth": 1},
        "bytes": deep | {"match": {"to": "shallow", "on": "int4_bytes"}},
        "parameters": deep | {"match": {"to": "shallow", "on": "parameters"}},
    }
    study_file(tmp_path, variants=variants)
    configs = [v.config({}) for v in load_study(f"{tmp_path}/mine.py", {}).variants.values()]
    shallow, by_bytes, by_parameters = map(int4_data_bytes, configs)
    assert by_bytes == pytest.approx(shallow, rel=0.02)
    assert by_parameters > by_bytes  # It has more norms and convolutions, which stay in float32.
