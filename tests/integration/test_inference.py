"""Scoring with, generating from and exporting a trained run."""

import json

import numpy as np
import pytest
from helpers import FINAL_ONLY, ROOT, forward, prose, refuse, succeed, tiny
from scipy.special import log_softmax

import tidxflow
from tidxflow.data import prepare
from tidxflow.inference.scoring import Scorer
from tidxflow.inference.trained import row_seed
from tidxflow.models import parameters

TEXT = "the otter carries a café chair."


def logits_of(model, ids):
    return forward(model)(np.array([ids]))[0]


def test_score_covers_a_text_of_any_length(finished, tmp_path):
    trained, text = tidxflow.load(finished), prose(5)
    (tmp_path / "a.txt").write_text(text, encoding="utf-16")
    result = succeed("score", f"--workdir={finished}", f"--text_file={tmp_path / 'a.txt'}")
    ids, log_probs = result["tokens"], result["logprobs"]
    assert ids == list(text.encode()) and len(log_probs) == len(ids) and log_probs[0] is None
    for start, first in ((0, 1), (16, 33), (32, 49)):
        expected = log_softmax(logits_of(trained.model, ids[start : start + 32]), -1)
        wanted = [expected[i - start - 1, ids[i]] for i in range(first, start + 33)]
        np.testing.assert_allclose(log_probs[first : start + 33], wanted, atol=1e-4)
    assert [trained.score(t)["logprobs"] for t in ("", "a")] == [[], [None]]


def test_generate_copes_with_any_prompt(finished):
    def generate(*words):
        return succeed("generate", f"--workdir={finished}", "--max_tokens=30", *words)["text"]

    assert (
        generate()
        == generate("--prompt=")
        == tidxflow.load(finished).generate(max_tokens=30)
        != generate("--seed=1")
    )
    assert generate("--prompt", TEXT * 9) and generate("--prompt=\udcff\udcfe")
    assert generate("--top_k=1", "--seed=3") == generate("--temperature=0")


def test_repeats_of_a_prompt_are_sampled_independently(finished):
    trained = tidxflow.load(finished)
    samples = trained.generate(["the"] * 4, max_tokens=12, temperature=1)
    assert samples[0] == trained.generate("the", max_tokens=12, temperature=1)
    assert samples == trained.generate(["the"] * 4, max_tokens=12, temperature=1)
    assert len({*samples, *trained.generate(["the"] * 4, max_tokens=12, seed=1)}) == 8


def test_exact_match_is_that_of_greedy_decoding(tmp_path):
    pairs = {
        "train": [("ping ", "pong"), ("tick ", "tock")] * 9,
        "dev": [("ping ", "pong"), ("tick ", "tack"), ("tick ", "tock")],
    }
    for name, records in pairs.items():
        (tmp_path / f"{name}.csv").write_text(
            "prompt,completion\n" + "".join(f"{p},{c}\n" for p, c in records)
        )
    result = tidxflow.train(
        tiny("transformer", tmp_path / "*.csv", FINAL_ONLY | {"train.steps": 40}), tmp_path / "run"
    )
    trained = tidxflow.load(tmp_path / "run")
    right = [trained.generate(p, max_tokens=20, temperature=0) == c + "\n" for p, c in pairs["dev"]]
    assert right == [True, False, True]
    assert (result["exact_match"], result["tokens"]) == (pytest.approx(2 / 3), 15)


def test_eval_can_score_what_an_export_would_hold(finished, tmp_path):
    succeed("export", f"--workdir={finished}", f"--output={tmp_path}", "--quantize=int4")
    exported = succeed("eval", f"--workdir={tmp_path}")
    rounded = succeed("eval", f"--workdir={finished}", "--quantize=int4")
    assert rounded["loss"] == exported["loss"] != succeed("eval", f"--workdir={finished}")["loss"]
    assert rounded["bytes"] == (tmp_path / "model.safetensors").stat().st_size


def test_an_export_opens_and_compresses(finished, tmp_path):
    def export(name, *words):
        return succeed("export", f"--workdir={finished}", f"--output={tmp_path / name}", *words)

    export("plain")
    assert tidxflow.load(tmp_path / "plain").score(TEXT) == tidxflow.load(finished).score(TEXT)
    assert "tidxflow.load" in (tmp_path / "plain" / "README.md").read_text()
    small = export("small", "--quantize=int4", "--prune=0.5")
    assert (
        small["bytes"]
        == (tmp_path / "small" / "model.safetensors").stat().st_size
        < 0.3 * small["float32_bytes"]
    )
    assert succeed("eval", f"--workdir={tmp_path / 'small'}")["loss"] == pytest.approx(
        small["loss"], abs=1e-5
    )
    assert small["loss"] > small["loss_before"]
    assert "not an empty folder" in refuse(
        "export", f"--workdir={finished}", f"--output={tmp_path}"
    )
    assert "attention and ssm" in refuse(
        "export", f"--workdir={finished}", f"--output={tmp_path / 'x'}", "--format=hf"
    )
    (tmp_path / "plain" / "model.safetensors").write_bytes(b"")
    assert "damaged" in refuse("generate", f"--workdir={tmp_path / 'plain'}")


def test_lists_give_what_each_text_gives_alone(finished):
    trained, texts = tidxflow.load(finished), [TEXT * 3, "", "the", TEXT]
    for found, text in zip(trained.score(texts), texts, strict=True):
        alone = trained.score(text)
        assert found["tokens"] == alone["tokens"]
        np.testing.assert_allclose(found["logprobs"][1:], alone["logprobs"][1:], atol=1e-5)
    prompts = ["the", "", "a heron"]
    assert trained.generate(prompts, max_tokens=9) == [
        trained.generate(p, max_tokens=9, seed=row_seed(0, i)) for i, p in enumerate(prompts)
    ]
    assert trained.score([]) == trained.generate([]) == []


def test_generation_ends_before_the_first_stop(finished):
    trained = tidxflow.load(finished)
    whole = trained.generate("the", max_tokens=25, temperature=0.3)
    stops = [whole[9:12], "never", whole[15:17]]
    expected = whole[: min(whole.find(stop) for stop in stops[::2])]
    assert trained.generate("the", max_tokens=25, temperature=0.3, stop=stops) == expected
    words = (
        "--prompt=the",
        "--max_tokens=25",
        "--temperature=0.3",
        *(f"--stop={s}" for s in stops),
    )
    assert succeed("generate", f"--workdir={finished}", *words)["text"] == expected


def test_the_packaged_model_is_small_and_writes_english():
    at, folder = "--workdir=pretrained:tis-wikitext2", ROOT / "tidxflow/pretrained/tis-wikitext2"
    assert sum(path.stat().st_size for path in folder.iterdir()) < 1_000_000
    words = succeed("generate", at, "--prompt=The river", "--temperature=0", "--max_tokens=60")[
        "text"
    ]
    assert len({"the", "of", "was", "is", "and", "in", "to", "a"} & set(words.split())) >= 2
    assert "tis-wikitext2" in refuse("generate", "--workdir=pretrained:tis")
    assert "init_from" in refuse(at)


def test_a_fine_tune_takes_the_packaged_models_architecture():
    source = "--config.train.init_from=pretrained:tis-wikitext2"
    model = succeed("--config=tis", source, "--print_config")["model"]
    packaged = json.loads((ROOT / "tidxflow/pretrained/tis-wikitext2/config.json").read_text())
    for key in ("width", "prelude", "first_mixer", "second_mixer", "inject"):
        assert model[key] == packaged["model"][key]


@pytest.mark.parametrize(
    ("config", "packaged", "loops"), [("tis", "tis-wikitext2", 2), ("looped:sudoku", "sudoku", 4)]
)
def test_a_fine_tune_of_a_packaged_model_may_run_more_loops(config, packaged, loops):
    words = [f"--config={config}", f"--config.train.init_from=pretrained:{packaged}"]
    words += [f"--config.model.loops={2 * loops}", "--print_config"]
    model = succeed(*words)["model"]
    assert (model["loops"], model["residual_scale"]) == (2 * loops, 1)  # It has an injection.
    assert succeed(*words, "--config.model.residual_scale=0.5")["model"]["residual_scale"] == 0.5


@pytest.mark.slow
def test_the_packaged_model_has_the_loss_on_its_card(real_data):
    trained = tidxflow.load("pretrained:tis-wikitext2")
    split = prepare(trained.config.data).split("validation")
    found = Scorer(trained.model, trained.config).evaluate(
        parameters(trained.model), split, limit=256
    )
    assert found["loss"] == pytest.approx(1.172, abs=0.04)  # It is a sample of the split.
