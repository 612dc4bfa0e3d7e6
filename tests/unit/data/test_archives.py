"""An archive is read as its unpacked folder."""

import random
import tarfile

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from shipped_files import ROWS, archive, parquet, pieces, table, texts, write

from tidxflow import UserError
from tidxflow.data import text
from tidxflow.data.readers import archives, listing, naming


def described(path):
    """Everything by which a corpus is read: each file's path, split and digest, and the text."""
    found = listing.find(str(path))
    splits = naming.split_names(found)
    return [(found[file], splits[file], text.digest(file)) for file in found], texts(path)


ARCHIVES = ("a.zip", "A.ZIP", "a.tar", "a.tgz", "a.tar.gz", "a.tar.bz2", "a.tar.xz", "a.tar.zst")


@pytest.mark.parametrize("name", ARCHIVES)
@pytest.mark.parametrize(
    "files",
    [
        {"valid.txt": "c", "train/é 2.txt": "b", "train/1.txt": "a", "README.md": "about"},
        {"test.csv": table(ROWS[:2]), "train.csv": table(ROWS), "__MACOSX/._train.csv": b"\0"},
        {"dev.parquet": parquet(ROWS[:2]), "train.parquet": parquet(ROWS)},
        {"a.txt.zst": pyarrow.compress(b"a", "zstd", True)},
    ],
    ids=["text", "csv", "parquet", "compressed"],
)
def test_an_archive_is_read_as_its_unpacked_folder(tmp_path, name, files):
    for member, content in files.items():
        write(tmp_path / "unpacked", member, content)
    content = archive(name, {f"./test/{member}": content for member, content in files.items()})
    path = write(tmp_path / "packed", name, content)
    assert described(path) == described(tmp_path / "unpacked")
    assert list(path.parent.iterdir()) == [path]
    fsspec.filesystem("memory").pipe(f"/archives/{name}", content)
    assert described(f"memory://archives/{name}") == described(path)


def test_archives_in_a_folder_or_an_archive_are_named_for_splits(tmp_path):
    files = {
        "train.zip": archive("a.zip", {"Turing_test.txt": "a"}),
        "valid.tgz": archive("a.tgz", {"x/b.txt": "b", "x/c.txt": "c"}),
    }
    for name, content in files.items():
        write(tmp_path / "folder", name, content)
    for path in (tmp_path / "folder", write(tmp_path, "all.tar", archive("a.tar", files))):
        splits = naming.split_names(listing.find(str(path)))
        assert list(splits.values()) == ["train", "validation", "validation"]
        assert texts(path) == ["a", "b", "c"]


def test_links_in_a_tar_are_followed_only_within_it(tmp_path):
    def with_link(kind, target):
        path = write(tmp_path, "a.tar", archive("a.tar", {"x/a.txt": "a"}))
        with tarfile.open(path, "a") as packed:
            link = tarfile.TarInfo("x/b.txt")
            link.type = kind
            link.linkname = target
            packed.addfile(link)
        return path

    assert texts(with_link(tarfile.LNKTYPE, "x/a.txt")) == ["a", "a"]
    assert texts(with_link(tarfile.SYMTYPE, "a.txt")) == ["a", "a"]
    with pytest.raises(UserError, match="not a file in the archive"):
        texts(with_link(tarfile.SYMTYPE, str(write(tmp_path, "outside.txt", "b"))))


@pytest.mark.parametrize("count", [40, 400])
def test_a_compressed_tar_is_read_in_a_bounded_number_of_passes(tmp_path, monkeypatch, count):
    names = [f"{i:03}.txt" for i in range(count)]
    shuffled = random.Random(0).sample(names, count)
    path = write(tmp_path, "a.tgz", archive("a.tgz", {name: name for name in shuffled}))
    passes = []
    monkeypatch.setattr(archives, "_MIN_BATCH_BYTES", 1)
    monkeypatch.setattr(archives, "open_binary", lambda x: passes.append(x) or text.open_binary(x))
    assert texts(path) == names
    assert len(passes) == 1 + 8


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tgz", "a.tar.xz"])
def test_a_cut_archive_is_an_error(tmp_path, name):
    whole = archive(name, {f"{i}.txt": random.Random(i).randbytes(256).hex() for i in range(8)})
    for length in (0, 1024, 1030, 1536):
        with pytest.raises(UserError, match=f"Cannot read .*{name}"):
            pieces(write(tmp_path, name, whole[:length]))


def test_an_archive_beside_its_unpacked_copy_is_an_error(tmp_path):
    write(tmp_path, "a.zip", archive("a.zip", {"b.txt": "b"}))
    write(tmp_path, "a/b.txt", "b")
    with pytest.raises(UserError, match="also there unpacked"):
        pieces(tmp_path)


def test_archives_nested_without_end_are_an_error(tmp_path):
    content = archive("a.zip", {"a.txt": "a"})
    for _ in range(5):
        content = archive("a.zip", {"a.zip": content})
    with pytest.raises(UserError, match="inside 3 other archives"):
        pieces(write(tmp_path, "a.zip", content))
