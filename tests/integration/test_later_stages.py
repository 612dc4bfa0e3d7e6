"""Extending a run, fine-tuning from it and distilling it lose nothing and repeat nothing."""

import shutil

import numpy as np
import pytest
from helpers import FINAL_ONLY, ROOT, assert_same_run, flags, prose, refuse, succeed, tiny

import tidxflow
from tidxflow.data.batching.batches import TrainingBatches
from tidxflow.workdir import Workdir


@pytest.fixture
def rows_seen(monkeypatch):
    """The rows of inputs that training reads, as bytes."""
    seen = []
    read = TrainingBatches.read

    def recording(self, *args):
        batch = read(self, *args)
        seen.extend(row.tobytes() for row in batch.inputs)
        return batch

    monkeypatch.setattr(TrainingBatches, "read", recording)
    return seen


def stop_after(step):
    def callback(now, row):
        if now > step:
            raise KeyboardInterrupt

    return callback


def test_extending_a_run_keeps_its_final_checkpoints(copied):
    at = f"--workdir={copied}"
    final = succeed("eval", at)["loss"]
    succeed(at, "--config.train.steps=20", "--config.checkpoint.keep=1")
    succeed(at, "--config.train.steps=21")
    assert Workdir(copied).checkpoints.steps() == [12, 20, 21]
    assert succeed("eval", at, "--step=12")["loss"] == final


@pytest.mark.slow
def test_each_stage_takes_rows_that_no_earlier_one_saw(corpus, tmp_path, rows_seen):
    tidxflow.train(tiny("tis", corpus, FINAL_ONLY), tmp_path / "first")
    tidxflow.train(
        tiny("tis", corpus, FINAL_ONLY | {"train.init_from": tmp_path / "first"}),
        tmp_path / "second",
    )
    succeed("export", f"--workdir={tmp_path / 'second'}", f"--output={tmp_path / 'export'}")
    third = tiny("tis", corpus, FINAL_ONLY | {"train.init_from": tmp_path / "export", "seed": 7})
    tidxflow.train(third, tmp_path / "third")

    # The corpus repeats its sentences, so compare with how often each row occurs in one epoch.
    tokens = Workdir(tmp_path / "third").dataset().splits["train"].tokens.astype(np.int32)
    epoch = [tokens[start : start + 32].tobytes() for start in range(0, len(tokens) - 32, 32)]
    assert len(rows_seen) == 3 * 12 * 8
    assert all(rows_seen.count(row) <= epoch.count(row) for row in rows_seen)


def test_a_fine_tune_keeps_the_tokenizer_of_its_source(corpus, tmp_path):
    source = tmp_path / "source"
    succeed(
        *flags(corpus, FINAL_ONLY | {"data.tokenizer": "bpe", "data.vocab_size": 300}),
        f"--workdir={source}",
    )
    other = tmp_path / "other.txt"
    other.write_text(prose(300, seed=1).upper())
    words = flags(other, FINAL_ONLY | {"train.init_from": source})

    assert succeed(*words, "--print_config")["data"]["tokenizer"] == "bpe"
    result = succeed(*words, f"--workdir={tmp_path / 'tuned'}")
    assert (
        Workdir(tmp_path / "tuned").tokenizer().to_json() == Workdir(source).tokenizer().to_json()
    )
    asked_for_bytes = succeed(*words, "--config.data.tokenizer=byte", "--print_config")
    assert asked_for_bytes["data"]["tokenizer"] == "byte"

    shutil.rmtree(source)
    assert succeed(*words, f"--workdir={tmp_path / 'tuned'}") == result


@pytest.mark.slow
def test_a_character_vocabulary_grows_to_hold_the_new_corpus(corpus, tmp_path):
    source = tmp_path / "source"
    succeed(*flags(corpus, FINAL_ONLY | {"data.tokenizer": "char"}), f"--workdir={source}")
    other = tmp_path / "other.txt"
    other.write_text(prose(300).replace("otter", "øtter"))
    words = flags(other, {"train.init_from": source})
    assert succeed("prepare", *words)["train"]["tokens"] == int(0.9 * len(other.read_text()))
    assert succeed("prepare", *words)["vocabulary"] == Workdir(source).tokenizer().vocab_size + 1


@pytest.mark.slow
def test_a_student_resumes_with_the_teacher_that_it_began_with(copied, corpus, tmp_path):
    config = tiny("tis", corpus, {"train.distill_from": copied, "seed": 1})
    tidxflow.train(config, tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        tidxflow.train(config, tmp_path / "student", callbacks=[stop_after(4)])
    succeed(f"--workdir={copied}", "--config.train.steps=20")

    tidxflow.train(config, tmp_path / "student")
    assert_same_run(tmp_path / "student", tmp_path / "unbroken")
    shutil.rmtree(copied)
    assert succeed(f"--workdir={tmp_path / 'student'}", "--config.train.steps=12")["step"] == 12


def test_a_replaced_teacher_is_refused(finished, corpus, tmp_path, monkeypatch):
    teacher = tmp_path / "teacher"
    succeed("export", f"--workdir={finished}", f"--output={teacher}")
    config = tiny("tis", corpus, {"train.distill_from": teacher, "seed": 1})
    with pytest.raises(KeyboardInterrupt):
        tidxflow.train(config, tmp_path / "student", callbacks=[stop_after(4)])

    shutil.rmtree(teacher)
    succeed("export", f"--workdir={finished}", f"--output={teacher}", "--quantize=int8")
    assert "has changed since this run began" in refuse(f"--workdir={tmp_path / 'student'}")


def test_a_converted_model_decides_the_config_before_it_is_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "fixtures" / "release_746bba0")
    shared = tmp_path / "shared"
    words = ("--config.model.sharing=shared", "--calibration_tokens=0", "--eval_windows=2")
    succeed("convert", "--workdir=exports/transformer", f"--output={shared}", *words)
    config = succeed(
        "--config=transformer",
        f"--config.train.init_from={shared}",
        "--config.train.loop_sampling=uniform",
        "--print_config",
    )
    assert config["train"]["loop_sampling"] == "uniform"
    assert (config["model"]["sharing"], config["model"]["width"]) == ("shared", 8)
