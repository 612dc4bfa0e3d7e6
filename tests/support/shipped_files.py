"""Writes files in the forms that people ship, and reads them as a corpus would."""

import csv
import io
import json
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet

from tidxflow.config import DataConfig
from tidxflow.data import text
from tidxflow.data.readers import fields, listing, records

TEXTS = [f'Otter {i} said "hi", and left.\nThe end' for i in range(6)]
ROWS = [{"id": i, "text": body} for i, body in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, separator=","):
    output = io.StringIO()
    writer = csv.DictWriter(output, list(rows[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


def pieces(path, recorded=None, **settings):
    config = DataConfig(**settings)
    result = []
    for file in listing.find(str(path)):
        kind = records.format_of(file, config)
        if kind == "text":
            result += text.pieces(text.decode_file(file, config.encoding))
        else:
            rows = records.READERS[kind](file, config)
            result += fields.documents(rows, config, None, set(), recorded)
    return result


def texts(path, **settings):
    return [piece.text for piece in pieces(path, **settings)]


def examples(path, **settings):
    return [(piece.prompt, piece.text) for piece in pieces(path, **settings)]


def archive(name, files):
    sink = io.BytesIO()
    files = {key: x.encode() if isinstance(x, str) else x for key, x in files.items()}
    if name.lower().endswith(".zip"):
        with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as packed:
            for member, content in files.items():
                packed.writestr(member, content)
        return sink.getvalue()
    codec = {"tgz": "gz", "bz2": "bz2", "xz": "xz", "gz": "gz"}.get(name.rpartition(".")[2], "")
    with tarfile.open(fileobj=sink, mode=f"w:{codec}") as packed:
        for member, content in files.items():
            info = tarfile.TarInfo(member)
            info.size = len(content)
            packed.addfile(info, io.BytesIO(content))
    return pyarrow.compress(sink.getvalue(), "zstd", True) if "zst" in name else sink.getvalue()
