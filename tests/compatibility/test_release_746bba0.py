"""What commit 746bba0 stored opens, and its runs continue to where that release took them."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, call_with_log, refuse, succeed
from sweeps import quick_sample

import tidxflow
from tidxflow.config.catalog import MODELS
from tidxflow.training.settings import run_config
from tidxflow.workdir import Workdir

RELEASE = ROOT / "tests" / "fixtures" / "release_746bba0"
READ_RIGHT = ["records", "plain_chats", "templated_chats", "greetings", "packed", "mixture"]
NOTICE = "continues with the right reading"


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def run(request, tmp_path, monkeypatch):
    """A copy of one half-trained workdir, beside the files that it was trained on."""
    for name in ("data", "tokenizer", "exports/transformer", "exports/tim"):
        shutil.copytree(RELEASE / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(RELEASE / "workdirs" / request.param, tmp_path / "run")


def first_command(run):
    settings = expected(run)["settings"] | {"mesh.data": 1}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return ["--config=transformer:tiny", f"--workdir={run}", *flags]


def text_of(split, tokenizer):
    return tokenizer.decode(split.tokens.tolist())


def test_every_named_model_has_an_export():
    assert {path.name for path in (RELEASE / "exports").iterdir()} <= set(MODELS)
    assert len(list((RELEASE / "exports").iterdir())) == 21


@pytest.mark.parametrize("folder", sorted((RELEASE / "exports").iterdir()), ids=lambda p: p.name)
def test_an_export_keeps_its_logits(folder):
    then = expected(folder)
    logits = jax.jit(tidxflow.load(folder).model.__call__)(np.array(then["tokens"]))
    np.testing.assert_allclose(logits, then["logits"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "run",
    quick_sample(
        [*READ_RIGHT, "student"], lambda run: run in ("records", "templated_chats", "mixture")
    ),
    indirect=True,
)
def test_a_half_trained_run_reaches_the_loss_of_the_release(run):
    result, log = call_with_log(*first_command(run))
    assert result["loss"] == pytest.approx(expected(run)["loss"], abs=1e-4)
    assert NOTICE not in log and "Resuming from step 10" in log

    stored = json.loads((run / "config.json").read_text())
    assert stored["format_version"] == 2 and "rules" not in stored["data"]
    assert all(reading["files"] and reading["held_out"] for reading in stored["corpus"]["readings"])
    assert succeed(*first_command(run)) == result


@pytest.mark.parametrize("run", ["greetings"], indirect=True)
def test_a_run_resumes_from_its_stored_settings_and_only_its_own_text(run):
    corpus = Path("data/greetings.jsonl")
    original = corpus.read_text()
    corpus.write_text(original.replace("otter", "stoat"))
    assert "is not the run's" in refuse(f"--workdir={run}", "--config.mesh.data=1")

    corpus.write_text(original)
    result = succeed(f"--workdir={run}", "--config.mesh.data=1")
    assert result["loss"] == pytest.approx(expected(run)["loss"], abs=1e-4)


@pytest.mark.parametrize("run", ["greetings"], indirect=True)
def test_a_fine_tune_takes_the_mlp_of_its_source(run):
    settings = expected(run)["settings"] | {"train.init_from": str(run)}
    model = run_config(tidxflow.get_config("transformer:tiny"), settings).model
    assert (model.activation, model.mlp_ratio) == ("relu2", 4)


@pytest.mark.parametrize("run", ["greetings"], indirect=True)
def test_reading_changes_no_file_and_an_export_keeps_the_split(run):
    before = snapshot(run)
    loss = succeed("eval", f"--workdir={run}")["loss"]
    succeed("export", f"--workdir={run}", "--output=exported")
    assert snapshot(run) == before
    assert succeed("eval", "--workdir=exported")["loss"] == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize(
    ("run", "cause", "is_right"),
    quick_sample(
        [
            ("alpaca", "input", lambda train, files: "paints" in train),
            ("jl", "jsonl files were read as text", lambda train, files: "{" not in train),
            ("long", "lost their ends", lambda train, files: "paints" in train),
            ("sets", "wrong splits", lambda train, files: files["test"] == ["testset.txt"]),
            ("titled", "title", lambda train, files: "7" not in train),
            ("tools", "tool call", lambda train, files: "look()" in train),
            ("twins", "copy of a training file", lambda train, files: list(files) == ["train"]),
        ],
        lambda run, *_: run in ("alpaca", "jl", "sets"),
    ),
    indirect=["run"],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_misread_is_named_once_and_corrected(run, cause, is_right):
    result, log = call_with_log(*first_command(run))
    assert cause in log and NOTICE in log and "Resuming from step 10" in log
    assert result["step"] == 20

    dataset = Workdir(run).dataset()
    assert is_right(text_of(dataset.splits["train"], dataset.tokenizer), dataset.readings[0].files)
    assert succeed("eval", f"--workdir={run}")["loss"] == pytest.approx(result["loss"], abs=1e-5)
    assert NOTICE not in call_with_log(*first_command(run))[1]


@pytest.mark.parametrize("run", ["templated_chats"], indirect=True)
def test_an_old_chat_run_gains_its_template_and_counts_only_content(run):
    split = Workdir(run).split("validation")
    answers = re.findall("assistant: (.*?)<", text_of(split, Workdir(run).tokenizer()))
    content_bytes = sum(len(answer.encode()) for answer in answers)
    result = succeed("eval", f"--workdir={run}")
    bits = result["loss"] * result["tokens"] / np.log(2)
    assert result["bits_per_byte"] == pytest.approx(bits / content_bytes)

    summary = dict.fromkeys(("step", "parameters", "flops_per_step", "memory_bytes", "step_ms"), 1)
    summary |= result | {"device": "cpu", "bits_per_byte": 0.0}
    (run / "summary.json").write_text(json.dumps(summary))
    assert Workdir(run).summary()["bits_per_byte"] == pytest.approx(result["bits_per_byte"])

    succeed("export", f"--workdir={run}", "--output=exported")
    shutil.rmtree("tokenizer")
    assert "<|turn|>" in Workdir("exported").tokenizer().chat_template.sources["default"]


@pytest.mark.parametrize("run", ["templated_chats"], indirect=True)
@pytest.mark.parametrize("tokenizer", ["run", "run/tokenizer.json"])
def test_a_second_stage_gets_the_template_of_an_old_run(run, tokenizer):
    words = ("--config.data.path=data/chats.jsonl", f"--config.data.tokenizer={tokenizer}")
    assert "<|turn|>" in succeed("prepare", *words)["train"]["beginning"]


@pytest.mark.parametrize("run", ["plain_chats"], indirect=True)
def test_a_run_resumes_once_a_rejected_field_is_removed(run):
    corpus = Path("data/chats.jsonl")
    original = corpus.read_text()
    corpus.write_text(original.replace('"role": "user"', '"remarks": "good", "role": "user"'))
    assert "remarks" in refuse(*first_command(run))
    corpus.write_text(original)
    assert succeed(*first_command(run))["loss"] == pytest.approx(expected(run)["loss"], abs=1e-4)
