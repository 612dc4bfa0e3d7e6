"""Which text `eval` scores and a resume reads, and which addresses a stored config may name."""

import functools
import http.server
import json
import shutil
import threading

import pytest
from helpers import FINAL_ONLY, ROOT, call_with_log, flags, prose, refuse, succeed

from tidxflow.data import cache
from tidxflow.workdir import Workdir


@pytest.mark.parametrize(
    "key", ["max_tokens=5000", "holdout=0.5", "encoding=utf-8", "format=text", "seq_len=32"]
)
def test_a_data_key_alone_keeps_the_runs_corpus_and_split(key, finished, corpus):
    result = succeed("eval", f"--workdir={finished}", f"--config.data.{key}")
    assert result["corpus"] == str(corpus)
    assert result["loss"] == pytest.approx(Workdir(finished).summary()["loss"], abs=1e-5)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_all_of_another_file_is_scored(split, finished, tmp_path):
    other = tmp_path / "mytest.txt"
    other.write_text(prose(20, seed=5))
    result = succeed(
        "eval", f"--workdir={finished}", f"--config.data.path={other}", f"--split={split}"
    )
    assert (result["corpus"], result["tokens"]) == (str(other), len(other.read_bytes()) - 1)


def test_another_corpus_with_splits_gives_the_one_that_is_asked_for(finished, tmp_path):
    for name, sentences in {"train": 30, "valid": 5, "test": 9}.items():
        (tmp_path / f"{name}.txt").write_text(prose(sentences, seed=sentences))
    result = succeed("eval", f"--workdir={finished}", f"--config.data.path={tmp_path}")
    assert result["tokens"] == len((tmp_path / "valid.txt").read_bytes()) - 1


def test_a_copy_of_the_runs_own_file_is_not_scored_on_its_training_text(finished, corpus, tmp_path):
    copy = shutil.copy(corpus, tmp_path / "renamed.txt")
    result = succeed("eval", f"--workdir={finished}", f"--config.data.path={copy}")
    assert result["tokens"] == Workdir(finished).summary()["tokens"]


def test_one_corpus_of_the_runs_mixture_is_not_scored_on_its_training_text(monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "fixtures" / "release_746bba0")
    mixed = succeed("eval", "--workdir=workdirs/mixture")["by_corpus"]["data/text.txt"]
    alone = succeed("eval", "--workdir=workdirs/mixture", "--config.data.path=./data/text.txt")
    assert (alone["tokens"], alone["loss"]) == (mixed["tokens"], mixed["loss"])


@pytest.mark.slow
def test_a_context_that_cannot_fit_is_refused(finished):
    assert "GiB" in refuse("eval", f"--workdir={finished}", "--config.data.seq_len=200000")


def test_a_run_resumes_from_its_record_without_tokenizing_again(tmp_path, monkeypatch):
    data = tmp_path / "data"
    data.mkdir()
    lines = sorted(set(prose(200).splitlines()))
    (data / "a.jsonl").write_text("".join(json.dumps({"body": line}) + "\n" for line in lines))
    words = [*flags(data, FINAL_ONLY), f"--workdir={tmp_path / 'run'}"]
    first = succeed(*words)

    (reading,) = Workdir(tmp_path / "run").record().corpus["readings"]
    assert (reading["files"], reading["fields"]["names"]) == ({"train": ["a.jsonl"]}, ["body"])
    held_out = [lines[int(number)] for number in reading["held_out"]["records"].split()]
    validation = Workdir(tmp_path / "run").split("validation").tokens
    assert validation.tobytes().decode().splitlines() == held_out

    (data / "valid.jsonl").write_text('{"body": "added later"}\n')
    monkeypatch.delattr(cache, "write_split")
    result, log = call_with_log(*words, "--config.train.steps=20")
    assert result["tokens"] == first["tokens"] and "valid.jsonl" in log


@pytest.fixture
def served(corpus):
    """The corpus's URL on a loopback server, and the requests that it has had."""
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=corpus.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{corpus.name}", requests
        server.shutdown()


def point_at(folder, section, key, value):
    record = json.loads((folder / "config.json").read_text())
    record[section][key] = value
    (folder / "config.json").write_text(json.dumps(record))


def test_an_address_in_a_stored_config_is_not_contacted_unasked(copied, served, tmp_path):
    url, requests = served
    point_at(copied, "data", "path", url)
    shutil.rmtree(copied / "tokens")
    at = f"--workdir={copied}"
    for words in (
        ("eval", at),
        ("eval", at, "--config.data.encoding=utf-8"),
        ("export", at, f"--output={tmp_path / 'export'}", "--quantize=int8"),
        ("convert", at, f"--output={tmp_path / 'converted'}", "--config.model.sharing=shared"),
        ("train", at, "--config.train.steps=16"),
    ):
        assert "--trust_code" in refuse(*words)
    assert not requests


@pytest.mark.slow  # CI installs aiohttp only after the quick tests.
def test_an_address_is_read_once_the_user_asks(copied, finished, served):
    pytest.importorskip("aiohttp")
    url, requests = served
    point_at(copied, "data", "path", url)
    shutil.rmtree(copied / "tokens")
    loss = pytest.approx(Workdir(finished).summary()["loss"], abs=1e-5)
    assert succeed("eval", f"--workdir={copied}", "--trust_code")["loss"] == loss
    assert succeed("eval", f"--workdir={copied}", f"--config.data.path={url}")["loss"] == loss
    assert succeed("eval", f"--workdir={copied}")["loss"] == loss  # It is remembered.
    assert requests


@pytest.mark.parametrize("name", ["tokens", "checkpoints", "eval_validation"])
def test_nothing_is_written_through_a_linked_subfolder(name, copied, tmp_path):
    outside = tmp_path / "outside"
    (copied / name).mkdir(exist_ok=True)
    (copied / name).rename(outside)
    (copied / name).symlink_to(outside)
    before = sorted(outside.rglob("*"))
    words = ("eval", "--watch") if name.startswith("eval") else ("--config.train.steps=16",)
    assert "symbolic link" in refuse(*words, f"--workdir={copied}")
    assert sorted(outside.rglob("*")) == before


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "checkpoints/12/manifest.json"])
def test_deeply_nested_json_in_a_workdir_is_named(name, copied):
    (copied / name).write_text("[" * 200_000)
    assert name.rpartition("/")[2] in refuse("eval", f"--workdir={copied}")
