"""The named corpora, downloads and TFDS. Downloads go to a server on loopback only."""

import dataclasses
import gzip
import hashlib
import http.server
import io
import shutil
import socket
import tarfile
import threading
import zipfile

import fake_hub
import pyarrow.parquet
import pytest
from helpers import data_config, finish, launch, prose, refuse, succeed

from tidxflow import UserError
from tidxflow.config import DataConfig
from tidxflow.data import prepare
from tidxflow.data.sources import download
from tidxflow.data.sources import named as corpora
from tidxflow.data.text import Piece

BODY = prose(300).replace("\n", " \r\n").encode()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def offline(monkeypatch):
    def forbid(*args):
        raise AssertionError(f"contacted {args[-1]}")

    monkeypatch.setattr(socket.socket, "connect", forbid)
    monkeypatch.setattr(socket, "getaddrinfo", forbid)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.setenv("TIDXFLOW_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("TIDXFLOW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "data"


@pytest.fixture
def server(monkeypatch):
    """Answers each request with the next of `script`, and then with the right file."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = found.script.pop(0) if found.script else "right"
            found.requests += 1
            if isinstance(answer, int):
                return self.send_error(answer)
            self.send_response(200)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write({"right": BODY, "cut": BODY[:100], "wrong": BODY[::-1]}[answer])

        def log_message(self, *args):
            pass

    monkeypatch.setattr(download, "_PAUSES", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    found = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    found.script, found.requests, found.url = (
        [],
        0,
        f"http://127.0.0.1:{found.server_port}/input.txt",
    )
    threading.Thread(target=found.serve_forever, args=(0.01,), daemon=True).start()
    yield found
    found.shutdown()
    found.server_close()


@pytest.mark.parametrize(
    ("name", "tokenizer", "counts", "vocabulary"),
    [
        ("wikitext2", "byte", [10_797_148, 1_121_681, 1_256_449], 256),
        ("wikitext2", "word", [2_088_628, 217_646, 245_569], 33_278),
        ("ptb", "word", [929_589, 73_760, 82_430], 10_000),
        ("tinyshakespeare", "char", [1_003_854, 111_540], 65),
    ],
)
def test_published_counts(real_data, offline, name, tokenizer, counts, vocabulary):
    result = succeed("prepare", f"--config=tis:{name}", f"--config.data.tokenizer={tokenizer}")
    assert [
        result[split]["tokens"] for split in ("train", "validation", "test") if split in result
    ] == counts
    assert result["vocabulary"] == vocabulary


def test_the_default_corpus_needs_no_network(offline):
    result = succeed("prepare")
    assert result["corpus"] == "python_code" and result["train"]["tokens"] > 5_000_000


@pytest.mark.parametrize(
    ("script", "problem", "requests"),
    [
        ([404], "HTTP 404", 1),
        ([403], "HTTP 403", 1),
        (["cut"] * 3, "cut off", 3),
        (["wrong"] * 3, "checksum", 3),
    ],
)
def test_a_failed_download_leaves_nothing(server, tmp_path, script, problem, requests):
    server.script = list(script)
    with pytest.raises(UserError, match=problem):
        download.download(server.url, sha256(BODY), tmp_path / "file")
    assert server.requests == requests
    assert {path.name for path in tmp_path.iterdir()} <= {"file.lock"}


def test_a_download_is_retried_and_then_kept(server, tmp_path):
    server.script = [503, "cut"]
    for _ in range(2):
        assert download.download(server.url, sha256(BODY), tmp_path / "file").read_bytes() == BODY
    assert server.requests == 3


def test_a_corpus_that_cannot_be_had_says_where_to_put_it(server, folders, monkeypatch):
    corpus = corpora.Corpus("verse", {"train": corpora.Remote(server.url, sha256(BODY))})
    monkeypatch.setitem(corpora.CORPORA, "tinyshakespeare", corpus)
    server.script = [404]
    assert "$TIDXFLOW_DATA_DIR/verse/input.txt" in refuse("prepare", "--config=tis:tinyshakespeare")
    splits = prepare(DataConfig(name="tinyshakespeare")).splits
    assert splits["train"].tokens.tobytes() + splits["validation"].tokens.tobytes() == BODY


def test_an_altered_corpus_is_refused(folders, offline):
    (folders / "input.txt").write_bytes(BODY)
    assert "not the published file" in refuse("prepare", "--config=tis:tinyshakespeare")


@pytest.mark.parametrize("unpacked", [False, True])
def test_a_local_wikitext_archive_works(folders, offline, monkeypatch, unpacked):
    path, corpus = folders / "wikitext-103-raw-v1.zip", corpora.CORPORA["wikitext103_raw"]
    with zipfile.ZipFile(path, "w") as archive:
        for split in ("train", "valid", "test"):
            archive.writestr(f"wikitext-103-raw/wiki.{split}.raw", split.encode() + BODY)
        if unpacked:
            archive.extractall(folders)
    remote = dataclasses.replace(
        corpus.archive, sha256="unused" if unpacked else sha256(path.read_bytes())
    )
    monkeypatch.setitem(
        corpora.CORPORA, "wikitext103_raw", dataclasses.replace(corpus, archive=remote)
    )
    assert (
        prepare(DataConfig(name="wikitext103_raw")).splits["validation"].tokens.tobytes()
        == b"valid" + BODY
    )


def test_a_local_lm1b_archive_works(folders, offline, monkeypatch):
    names = [
        "news.en-00001",
        "news.en-00002",
        "news.en-00000",
        "news.en.heldout-00000",
        "news.en.heldout-00001",
    ]
    with tarfile.open(folders / corpora.LM1B.name, "w:gz") as archive:
        for i, name in enumerate(names):
            member = tarfile.TarInfo(
                f"root/folder/{name}-of-{'00050' if 'heldout' in name else '00100'}"
            )
            member.size = 1
            archive.addfile(member, io.BytesIO(b"%d" % i))
    checksum = sha256((folders / corpora.LM1B.name).read_bytes())
    monkeypatch.setattr(corpora, "LM1B", dataclasses.replace(corpora.LM1B, sha256=checksum))
    found = {
        name: split.tokens.tobytes()
        for name, split in prepare(DataConfig(name="lm1b")).splits.items()
    }
    assert found == {"train": b"01", "validation": b"4", "test": b"3"}


def test_any_tfds_text_set(folders, offline):
    from tidxflow.data.sources.tensorflow_datasets import tfds

    class OtterTales(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict(
                {"tale": tfds.features.Text(), "n": tfds.features.ClassLabel(num_classes=50)}
            )
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            return ((i, {"tale": f"tale {i:02}", "n": i}) for i in range(50))

    class NeedsTensorflow(OtterTales):
        def _split_generators(self, dl_manager):
            raise ModuleNotFoundError("No module named 'tensorflow'")

    class WithDev(OtterTales):
        def _split_generators(self, dl_manager):
            return {name: self._generate_examples() for name in ("train", "dev")}

    def sizes(config):
        return [len(split.tokens) for split in prepare(config).splits.values()]

    assert "data.text_field" in refuse("prepare", "--config.data.name=tfds:otter_tales")
    assert sizes(data_config(name="tfds:otter_tales", text_field="tale")) == [45 * 8, 5 * 8]
    assert sizes(data_config(name="tfds:with_dev", text_field="tale")) == [50 * 8, 50 * 8]
    assert "optional extra" in refuse("prepare", "--config.data.name=tfds:needs_tensorflow")
    assert "TFDS catalog" in refuse("prepare", "--config.data.name=tfds:no_such_set")

    # A copy that is already prepared is read where it lies, and nothing is built in the cache.
    cache = folders.parent / "cache"
    shutil.copytree(cache / "tfds" / "with_dev", folders / "tensorflow_datasets" / "with_dev")
    shutil.rmtree(cache)
    assert sizes(data_config(name="tfds:with_dev", text_field="tale")) == [50 * 8, 50 * 8]
    assert not (cache / "tfds" / "with_dev").exists()


def test_a_corpus_that_another_process_prepares_meanwhile_is_read(folders, offline, monkeypatch):
    from tidxflow.data.sources import tensorflow_datasets as module

    readers = {"train": lambda: iter([Piece("otters "), Piece("swim")])}
    prepare_builder = module._prepare

    def after_another_process(builder, messages):
        other = module.TidxflowText(readers, data_dir=builder.data_dir_root)
        prepare_builder(other, messages)
        prepare_builder(builder, messages)

    monkeypatch.setattr(module, "_prepare", after_another_process)
    read = module.build("otters", ["checksum"], readers)["train"]
    assert "".join(piece.text for piece in read()) == "otters swim"


def test_enwik8_is_split_by_bytes_between_characters(folders, offline, monkeypatch):
    content = ("x" * 1799 + "é" + "y" * 99 + "z" * 100).encode()
    with zipfile.ZipFile(folders / "enwik8.zip", "w") as archive:
        archive.writestr("enwik8", content)
    checksum = sha256((folders / "enwik8.zip").read_bytes())
    monkeypatch.setattr(corpora, "ENWIK8", dataclasses.replace(corpora.ENWIK8, sha256=checksum))
    found = [
        split.tokens.tobytes() for split in prepare(data_config(name="enwik8")).splits.values()
    ]
    assert found == [b"x" * 1799, "é".encode() + b"y" * 99, b"z" * 100]


def hub_files():
    def parquet(first):
        sink = io.BytesIO()
        texts = [f"document {first + i:04}" for i in range(500)]
        pyarrow.parquet.write_table(pyarrow.table({"text": texts, "id": texts}), sink)
        return sink.getvalue()

    def json_lines(first):
        return gzip.compress(
            b"".join(b'{"text": "document %04d"}\n' % (first + i) for i in range(500))
        )

    return {
        "allenai/c4": {
            "en/c4-train.00000-of-01024.json.gz": json_lines(0),
            "en/c4-train.00001-of-01024.json.gz": b"never read",
            "en/c4-validation.00000-of-00008.json.gz": json_lines(5000),
            "multilingual/c4-af.tfrecord-00000-of-00064.json.gz": b"never read",
        },
        "Skylion007/openwebtext": {
            "plain_text/train-00000-of-00080.parquet": parquet(0),
            "plain_text/train-00001-of-00080.parquet": b"never read",
        },
        "HuggingFaceFW/fineweb-edu": {
            "sample/10BT/000_00000.parquet": parquet(0),
            "sample/10BT/001_00000.parquet": b"never read",
        },
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", corpora.ON_THE_HUB)
def test_a_corpus_on_the_hub_is_read_only_as_far_as_needed(name, folders):
    with fake_hub.serve(hub_files()) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(folders), "HF_HUB_DISABLE_XET": "1"}
        words = ("prepare", f"--config=tis:tiny,{name}", "--config.data.max_tokens=1400")
        result, _ = finish(launch(*words, env=env))
    assert result["corpus"] == name and result["train"]["tokens"] == 1400
    assert result["train"]["beginning"].startswith("document 000")
    assert result["validation"]["tokens"] == (500 * 14 if name == "c4" else 11 * 14)
