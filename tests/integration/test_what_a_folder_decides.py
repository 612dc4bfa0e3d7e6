"""What a stored run may decide for the commands that resume it, start from it or score it."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import ROOT, flags, noisy_params, prose, refuse, succeed, tiny

import tidxflow
from tidxflow.config import build_model, get_config
from tidxflow.data import prepare
from tidxflow.data.sources import named
from tidxflow.inference.corpus import choose_corpus
from tidxflow.inference.stored import open_stored
from tidxflow.training.settings import run_config
from tidxflow.training.transfer import source_tokenizer, starting_values
from tidxflow.workdir import Record, Workdir, addresses

RELEASE = ROOT / "tests" / "fixtures" / "release_746bba0"


def store_setting(folder, key, value, layer):
    record = json.loads((folder / "config.json").read_text())
    section, name = key.split(".")
    record[section][name] = value
    record["layers"][key] = layer
    (folder / "config.json").write_text(json.dumps(record))


def begin_run(folder, corpus, settings):
    """A workdir with its record and tokens, but no weights."""
    config = tiny("tis", corpus, settings)
    dataset = prepare(config.data)
    Workdir(folder).begin(Record(config, dataset.describe()), dataset)
    return dataset


@pytest.mark.parametrize("layer", ["default", "source"])
def test_resuming_with_a_config_imports_no_code_from_the_folder(layer, copied, corpus, monkeypatch):
    (copied / "their_part.py").write_text("import tidxflow\nraise SystemExit('imported')\n")
    store_setting(copied, "model.first_mixer", "their_part:Mixer", layer)
    monkeypatch.chdir(copied)
    assert "inside that folder" in refuse(*flags(corpus), "--workdir=.")


@pytest.mark.parametrize("key", ["train.distill_from", "train.init_from", "data.mix"])
def test_resuming_with_a_config_takes_no_address_from_the_folder(key, copied, corpus):
    address = f"memory://theirs/{key}"
    store_setting(copied, key, f"{address}=1" if key == "data.mix" else address, "source")
    assert "--trust_code" in refuse(*flags(corpus), f"--workdir={copied}", "--print_config")
    assert not addresses.is_known(address)


def test_the_name_of_a_sources_tokenizer_is_not_the_users_request(copied, corpus):
    store_setting(copied, "data.tokenizer", "theirs/tokenizer", "flag")
    config = succeed(*flags(corpus, {"train.init_from": copied}), "--print_config")
    assert config["data"]["tokenizer"] == "theirs/tokenizer"
    assert not addresses.is_known("hf:theirs/tokenizer")


def test_repeating_the_sources_vocabulary_size_keeps_its_tokenizer(copied, corpus):
    store_setting(copied, "data.tokenizer", "bpe", "flag")
    store_setting(copied, "data.vocab_size", 300, "flag")

    def inherited(vocab_size):
        overrides = {"train.init_from": str(copied), "data.vocab_size": vocab_size}
        return source_tokenizer(run_config(get_config("tis:tiny"), overrides))

    assert inherited(300).fingerprint == Workdir(copied).tokenizer().fingerprint
    assert inherited(280) is None


def test_a_saved_model_passes_on_its_lora_adapters(finished, corpus, tmp_path):
    adapted = tiny("tis", corpus, {"model.lora_rank": 2, "train.init_from": finished})
    params = noisy_params(build_model(adapted.model, 256))
    saved = tidxflow.TrainedModel(adapted, Workdir(finished).tokenizer(), params, 1)
    tidxflow.save(saved, tmp_path / "saved")

    config = run_config(get_config("tis:tiny"), {"train.init_from": str(tmp_path / "saved")})
    model = build_model(config.model, 256)
    started = dict(starting_values(config, model, source_tokenizer(config)))
    jax.tree.map(np.testing.assert_array_equal, started, params)


@pytest.mark.slow
def test_a_fine_tune_of_a_converted_model_passes_on_its_architecture(corpus, tmp_path):
    succeed(
        "convert",
        f"--workdir={RELEASE / 'workdirs' / 'records'}",
        f"--output={tmp_path / 'tied'}",
        "--config.model.sharing=shared",
        f"--config.data.path={corpus}",
        "--calibration_tokens=0",
        "--eval_windows=1",
    )
    second = tmp_path / "second"
    settings = {"train.init_from": tmp_path / "tied", "train.steps": 1}
    succeed(*flags(corpus, settings), f"--workdir={second}")

    third = run_config(get_config("transformer:finetune"), {"train.init_from": str(second)})
    assert third.model == Workdir(second).record().config.model


def test_a_fresh_start_forgets_the_teacher_of_an_attempt_that_saved_nothing(corpus, tmp_path):
    begin_run(tmp_path, corpus, {})
    (tmp_path / "teacher").mkdir()
    (tmp_path / "teacher" / "config.json").write_text("{}")
    begin_run(tmp_path, corpus, {})
    assert not (tmp_path / "teacher").exists()


def test_the_runs_corpus_in_a_new_mixture_is_scored_on_its_held_out_part(
    finished, corpus, tmp_path
):
    other = tmp_path / "other.txt"
    other.write_text(prose(20, seed=5))
    result = succeed("eval", f"--workdir={finished}", f"--config.data.mix={corpus}=1,{other}=1")
    tokens = {name: scores["tokens"] for name, scores in result["by_corpus"].items()}
    held_out = Workdir(finished).summary()["tokens"]
    assert tokens == {str(corpus): held_out, str(other): len(other.read_bytes()) - 1}


def test_a_mixture_with_other_weights_or_paths_keeps_the_runs_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASE)
    workdir = "--workdir=workdirs/mixture"
    own = succeed("eval", workdir)["by_corpus"]
    mix = ",".join(f"{name}={7**index}" for index, name in enumerate(own))
    assert succeed("eval", workdir, f"--config.data.mix={mix}")["by_corpus"] == own

    copy = shutil.copy("data/text.txt", tmp_path)
    moved = succeed("eval", workdir, f"--config.data.path={copy}")
    assert moved["tokens"] == own["data/text.txt"]["tokens"]


def test_naming_the_runs_streamed_corpus_keeps_its_held_out_part(tmp_path, monkeypatch):
    shard = tmp_path / "openwebtext" / named.ON_THE_HUB["openwebtext"][1].replace("*", "0")
    shard.parent.mkdir(parents=True)
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"text": [prose(3, seed) for seed in range(200)]})
    pytest.importorskip("pyarrow.parquet").write_table(table, shard)
    monkeypatch.setenv("TIDXFLOW_DATA_DIR", str(tmp_path))
    keys = {"data.name": "openwebtext"}
    trained = begin_run(tmp_path / "run", "", keys | {"data.max_tokens": 4000})

    data = tiny("tis", "", keys).data
    chosen = choose_corpus(open_stored(tmp_path / "run"), data, keys, only_split="validation")
    expected = trained.split("validation").tokens
    np.testing.assert_array_equal(chosen.split("validation").tokens, expected)
