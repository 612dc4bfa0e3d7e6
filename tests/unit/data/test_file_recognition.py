"""A file's split is known by its name, and a binary file by its content."""

import io
import pickle
import random
from pathlib import Path, PurePath

import numpy as np
import pytest
from shipped_files import ROWS, archive, parquet, pieces, write

from tidxflow import UserError
from tidxflow.data.readers import naming


def splits_of(names):
    found = {Path(name): PurePath(name) for name in sorted(names)}
    splits = naming.split_names(found)
    return [splits[Path(name)] for name in names]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("trainset.txt testset.txt", "train test"),
        ("my_train.txt my_eval.txt", "train validation"),
        ("TrainData.csv ValData.csv TestData.csv", "train validation test"),
        ("TRAININGDATA.TXT TESTINGDATA.TXT", "train test"),
        ("train.txt heldout.txt", "train validation"),
        ("train.txt held-out.txt dev.txt", "train test validation"),
        ("mytrain.txt mytest.txt", "train test"),
        ("wiki.train wiki.eval", "train validation"),
        ("train_data/Turing_test.txt test_data/b.txt", "train test"),
        ("train/a.txt evaluation/a.txt", "train validation"),
        ("eval/trainset.txt eval/devset.txt", "train validation"),
        ("eval/train.txt eval/test.txt", "train test"),
        ("corpus.txt holdout.txt", "- validation"),
        ("a.txt b.txt TestSet.txt", "- - test"),
        ("a.txt b.txt test_data.txt", "- - test"),
        ("a.txt b.txt eval/a.txt", "- - validation"),
        ("Otter.txt Heron.txt Evaluation.txt Testing.txt", "- - - -"),
        ("constraint.txt contest.txt interval.txt", "- - -"),
        ("main.py eval.py test_data.py testing/a.py", "- - - -"),
        ("trainset.txt extra.txt", "- -"),
    ],
)
def test_informal_split_names(names, expected):
    assert [split or "-" for split in splits_of(names.split())] == expected.split()


@pytest.mark.parametrize(
    "names",
    [
        "my_train.txt my_eval.txt other.txt",
        "my.txt my_eval.txt",
        "train.txt train_heldout.txt",
        "train.txt valid.txt test.txt eval.txt",
    ],
)
def test_ambiguous_split_names_are_an_error(names):
    with pytest.raises(UserError, match="Rename it"):
        splits_of(names.split())


def saved(save):
    sink = io.BytesIO()
    save(sink)
    return sink.getvalue()


def image(kind):
    pillow = pytest.importorskip("PIL.Image")
    return saved(lambda sink: pillow.new("RGB", (9, 9)).save(sink, kind))


ASCII_PDF = "%PDF-1.4\n1 0 obj\n<< /Type /Catalog >>\nendobj\n%%EOF\n"
WORKBOOK = archive("a.zip", {"[Content_Types].xml": "", "xl/workbook.xml": ""})
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.mark.parametrize("encoding", ["", "latin-1"])
@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("a.pdf", lambda: ASCII_PDF, "a PDF"),
        ("a.csv", lambda: ASCII_PDF, "a PDF"),
        ("a.txt", lambda: image("pdf"), "a PDF"),
        ("a.png", lambda: image("png"), "a PNG image"),
        ("a.jsonl", lambda: image("jpeg"), "a JPEG image"),
        ("a.parquet", lambda: image("gif"), "a GIF image"),
        ("a.bmp", lambda: image("bmp"), "a BMP image"),
        ("a.xlsx", lambda: WORKBOOK, "an Excel spreadsheet"),
        ("a.csv", lambda: WORKBOOK, "an Excel spreadsheet"),
        ("a.docx", lambda: archive("a.zip", {"word/document.xml": ""}), "a Word document"),
        ("a.txt", lambda: archive("a.zip", {"a.txt": "a"}), "a zip archive"),
        ("a.txt", lambda: r"{\rtf1\ansi Hello}", "an RTF document"),
        ("a.npy", lambda: saved(lambda sink: np.save(sink, np.ones(3))), "a NumPy array"),
        ("a.pkl", lambda: pickle.dumps(ROWS), "a Python pickle"),
        ("a.csv", lambda: parquet(ROWS), "a Parquet file"),
        ("a.parquet", lambda: LFS_POINTER, "a Git LFS pointer"),
        ("a.bin", lambda: random.Random(0).randbytes(4000), "binary data"),
    ],
)
def test_a_binary_file_is_named_for_what_it_is(tmp_path, name, make, kind, encoding):
    with pytest.raises(UserError, match=f"{name}.* {kind}") as error:
        pieces(write(tmp_path, name, make()), encoding=encoding)
    assert "cp1252" not in str(error.value)
