"""A user's own files, tokenizers, windows and the token cache."""

import concurrent.futures
import csv
import gzip
import io
import json
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import prose, refuse, succeed, tiny

from tidxflow.config import DataConfig
from tidxflow.data import cache, prepare, read_tokenizer, text
from tidxflow.data.batches import TrainingBatches
from tidxflow.data.windows import cover, evaluation_windows, example_windows

TEXT = prose(200)
RECORDS = [f'{i}: "{line}", he said;\nagain' for i, line in enumerate(prose(60).splitlines())]
JSONL = "".join(json.dumps({"id": i, "text": r}) + "\n" for i, r in enumerate(RECORDS))


def as_csv(header="text", **options):
    output = io.StringIO()
    csv.writer(output, **{"lineterminator": "\n"} | options).writerows(
        [("id", header), *enumerate(RECORDS)]
    )
    return output.getvalue()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / next(iter(files)) if len(files) == 1 else folder)


def texts(path, **settings):
    dataset = prepare(DataConfig(path=str(path), **settings))
    return {
        name: dataset.tokenizer.decode(split.tokens.tolist())
        for name, split in dataset.splits.items()
    }


SAVED_AS = {
    "bom": lambda s: s.encode("utf-8-sig"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "utf16": lambda s: s.replace("\n", "\r\n").encode("utf-16"),
    "utf16be": lambda s: ("\ufeff" + s).encode("utf-16-be"),
    "gzip": lambda s: gzip.compress(s.encode()),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize(
    ("suffix", "content"), [("txt", TEXT), ("jsonl", JSONL), ("csv", as_csv())], ids=len
)
def test_files_as_people_save_them(tmp_path, saved_as, suffix, content):
    name = f"mes données [1]/Été 2.{suffix.upper()}" + ".GZ" * (saved_as == "gzip")
    write(tmp_path, {name: SAVED_AS[saved_as](content), "mes données [1]/.DS_Store": b"\0\1"})
    assert texts(tmp_path / "mes données [1]") == texts(
        write(tmp_path, {f"clean.{suffix}": content})
    )


def test_every_record_format_gives_the_same_documents(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"Text": RECORDS}), tmp_path / "a.parquet")
    expected = texts(tmp_path / "a.parquet")
    assert sorted("".join(expected.values()).split("again\n")[:-1]) == sorted(
        r[:-5] for r in RECORDS
    )
    for name, content in {
        "a.jsonl": JSONL.replace('"text"', '"TEXT"').replace("}\n", "}\n\n \n"),
        "a.csv": as_csv(" Text", delimiter=";") + "\n;\n",
        "b.csv": "sep=|\n" + as_csv(delimiter="|", quoting=csv.QUOTE_ALL),
        "a.json": json.dumps([{"text": record} for record in RECORDS], indent=1),
        "a.tsv": as_csv(delimiter="\t"),
    }.items():
        assert texts(write(tmp_path, {name: content})) == expected, name


def test_the_end_of_a_text_is_held_out(tmp_path):
    found = texts(write(tmp_path, {"test.txt": TEXT}))
    assert found == {
        "train": TEXT[: int(0.9 * len(TEXT))],
        "validation": TEXT[int(0.9 * len(TEXT)) :],
    }


def test_repeated_records_stay_on_one_side(tmp_path):
    found = texts(write(tmp_path, {"a.jsonl": JSONL * 3}))
    train, validation = (set(found[name].split("again\n")[:-1]) for name in ("train", "validation"))
    assert (len(train), len(validation), train & validation) == (54, 6, set())


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "dev.txt", "test.txt"),
        ("x.TRAIN.txt", "x_val.txt", "test-01.txt"),
        ("train/test_a.py", "valid/a.txt", "test/a"),
    ],
)
def test_splits_come_from_the_usual_names(tmp_path, names):
    write(tmp_path, dict(zip(names, "abc", strict=True)) | {"README.md": "about"})
    assert texts(tmp_path) == {"train": "a", "validation": "b", "test": "c"}


def test_a_glob_chooses_files(tmp_path):
    write(tmp_path, {"train1.txt": "a", "train2.txt": "b\n", "val.txt": "c", "logo.png": b"\0"})
    assert texts(tmp_path / "*.txt") == {"train": "a\nb\n", "validation": "c"}


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.txt": b"one\ntwo\ncaf\xe9\n"}, ["a.txt, line 3", "data.encoding"]),
        ({"a.txt": b"one\n\0\1\2"}, ["a.txt, line 2", "binary"]),
        ({"a.txt": ""}, ["a.txt", "empty", "data.path"]),
        ({"a.txt": "short"}, ["a.txt", "data.seq_len"]),
        ({"a.txt.gz": gzip.compress(TEXT.encode())[:-40]}, ["a.txt.gz", "Cannot read"]),
        ({"a.jsonl": '{"text": "a"}\n\n{"text": \n'}, ["a.jsonl, line 3", "data.format"]),
        ({"a.jsonl": '{"a": "x", "b": "y"}\n'}, ["a.jsonl, line 1", "data.text_field"]),
        ({"a.jsonl": '{"text": "a"}\n{"text": null}\n'}, ["a.jsonl, line 2", "data.text_field"]),
        (
            {"a.jsonl": '{"prompt": "a", "completion": "b"}\n{"prompt": "c"}'},
            ["line 2", "data.completion_field"],
        ),
        ({"a.csv": "id,text\n1,a\n2,b,c\n"}, ["a.csv, line 3", "data.separator"]),
        ({"a.csv": 'id,text\n1,"a\n2,b\n'}, ["a.csv, line 2", "bad record"]),
        ({"a.csv": "text,text\na,b\n"}, ["a.csv, line 2", "several fields"]),
        ({"a.csv": "no header\nat all\n"}, ["a.csv", "data.text_field"]),
        ({"a.csv": "Exported\n\nid,text\n1,a\n"}, ["a.csv, line 1", "must be the header"]),
        ({"a.parquet": "not parquet"}, ["a.parquet", "data.format"]),
        ({"train.txt": TEXT, "extra.txt": TEXT}, ["extra.txt", "glob"]),
        ({"a.txt": TEXT, "b.jsonl": JSONL}, ["mixes formats", "data.format"]),
    ],
)
def test_a_broken_file_is_named_with_its_cure(tmp_path, files, words):
    message = refuse("prepare", f"--config.data.path={write(tmp_path, files)}")
    assert all(word in message for word in words), message


def test_the_encoding_setting_cures_a_windows_file(tmp_path):
    found = texts(write(tmp_path, {"a.txt": TEXT.encode("cp1252")}), encoding="cp1252")
    assert found["train"] + found["validation"] == TEXT


@pytest.mark.parametrize("kind", ["byte", "char", "word", "bpe"])
def test_tokenizers_round_trip_whatever_the_piece_size(corpus, tmp_path, monkeypatch, kind):
    dataset = prepare(
        DataConfig(path=str(corpus), tokenizer=kind, vocab_size=300 * (kind == "bpe"))
    )
    (tmp_path / "saved.json").write_text(dataset.tokenizer.to_json())
    tokenizer = read_tokenizer(tmp_path / "saved.json")
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids).split() == TEXT.split() and (
        kind == "word" or tokenizer.decode(ids) == TEXT
    )
    assert tokenizer.to_huggingface().encode(TEXT).ids == ids
    assert kind != "bpe" or tokenizer.vocab_size == 300
    monkeypatch.setattr(text, "PIECE_SIZE", 50)
    cut = list(text.pieces(TEXT[i : i + 7] for i in range(0, len(TEXT), 7)))
    assert len(cut) > 50 and [i for piece in cut for i in tokenizer.encode(piece.text)] == ids


def test_a_capped_vocabulary_is_not_comparable(corpus):
    result = succeed(
        "prepare",
        f"--config.data.path={corpus}",
        "--config.data.tokenizer=word",
        "--config.data.vocab_size=9",
    )
    assert result["vocabulary"] == 9 and not result["validation"]["lossless"]


def test_documents_end_in_the_end_token(tmp_path):
    found = texts(write(tmp_path, {"a.jsonl": JSONL}), tokenizer="bpe", vocab_size=300)
    assert sorted("".join(found.values()).split("<|endoftext|>")[:-1]) == sorted(RECORDS)


def test_only_completions_are_scored(tmp_path):
    pairs = "".join(
        json.dumps({"prompt": f"{i}+1=", "completion": i + 1}) + "\n" for i in range(50)
    )
    path = write(tmp_path, {"a.jsonl": pairs})
    split = prepare(DataConfig(path=path)).splits["train"]
    for tokens, scored in zip(*TrainingBatches(split, tiny("tis", path)).read(1), strict=True):
        prompt = bytes(tokens[: scored.argmax()].tolist()).decode()
        assert bytes(tokens[scored].tolist()).decode() == f"{int(prompt.removesuffix('+1=')) + 1}\n"
    windows = evaluation_windows(split, 32)
    assert (windows[:, 2] - windows[:, 1]).sum() == split.stats["bytes"]


def test_windows_score_each_target_once():
    rng = random.Random(0)
    for _ in range(500):
        length, end = rng.randint(1, 12), rng.randint(2, 60)
        first, stride = rng.randint(1, end - 1), rng.randint(1, length)
        for start, windows in (
            (1, cover(0, 1, end, length, stride)),
            (first, example_windows((0, first, end), length)),
        ):
            assert [t for _, a, b in windows for t in range(a, b)] == list(range(start, end))
            assert all(s < a and b - s <= length + 1 for s, a, b in windows)


def test_batches_follow_from_the_seed_alone(corpus):
    split = prepare(DataConfig(path=str(corpus))).splits["train"]

    def batches(name, seed):
        return TrainingBatches(split, tiny(name, corpus, {"seed": seed}))

    ours = batches("tis", 1)
    assert np.array_equal(ours.read(3)[0], batches("transformer", 1).read(3)[0])
    assert not np.array_equal(ours.read(3)[0], batches("tis", 2).read(3)[0])
    assert np.array_equal(ours.read(3)[0][2:6], ours.read(3, range(2, 6))[0])
    epoch = np.concatenate([ours.read(step)[0] for step in range(1, 100)])[: ours.epoch_size, :-1]
    assert sorted(map(tuple, epoch)) == sorted(
        map(tuple, split.tokens[: epoch.size].reshape(-1, 32))
    )


def test_the_cache_is_filled_once_and_follows_content(tmp_path, monkeypatch):
    fills, fill = [], cache._fill
    monkeypatch.setattr(cache, "_fill", lambda *args: (fills.append(args[0]), fill(*args)))
    path = write(tmp_path, {"a.txt": prose(5000, seed=7)})
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(texts, [path] * 4))
    assert len(fills) == 1 and all(result == found[0] for result in found)
    (fills[0] / "train.tokens").write_bytes(b"cut")
    assert texts(path) == found[0]
    assert texts(write(tmp_path, {"a.txt": prose(5000, seed=8)})) != found[0]
