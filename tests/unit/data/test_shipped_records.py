"""JSON and tables as people ship them give the documents of their clean form, or a clear error."""

import json

import pytest
from shipped_files import CHAT, ROWS, TEXTS, json_lines, parquet, pieces, table, texts, write

from tidxflow import UserError
from tidxflow.config import DataConfig
from tidxflow.data.readers import tables


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value",
    [
        {"data": ROWS},
        {"version": "1.1", "tags": ["a", "b"], "info": {"n": 6}, "Data": ROWS},
        {"reviews": ROWS, "count": 6},
        {"data": {"items": ROWS}},
        {"data": TEXTS},
        {"train": ROWS},
        {"id": list(range(6)), "text": TEXTS},
        {"id": dict(enumerate(range(6))), "text": dict(enumerate(TEXTS))},
        {"columns": ["id", "text"], "index": list(range(6)), "data": list(enumerate(TEXTS))},
        {"schema": {"fields": [{"name": "text"}]}, "data": ROWS},
    ],
)
def test_a_wrapper_gives_the_records_in_it(tmp_path, value, indent):
    assert texts(write(tmp_path, "a.json", json.dumps(value, indent=indent))) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json_lines([{"data": ROWS[:2]}, {"data": ROWS[2:]}]),
        json_lines(ROWS).replace("}\n", "},\n"),
        f"```json\n// An export\n{json_lines(ROWS)}```\n",
        f"# An export\n{json.dumps(ROWS, indent=1)}",
    ],
)
def test_json_values_may_follow_one_another(tmp_path, content):
    assert texts(write(tmp_path, "a.json", content)) == TEXTS


def test_a_record_with_a_list_is_no_wrapper(tmp_path):
    assert texts(write(tmp_path, "a.json", json.dumps({"text": "a", "data": ROWS}))) == ["a"]
    chats = write(tmp_path, "b.jsonl", json_lines([{"data": CHAT}] * 2))
    assert texts(chats, text_field="data") == ["Hello"] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps({"train": ROWS, "test": ROWS}), "several lists of records: 'train', 'test'"),
        (json.dumps({"data": ROWS, "test": ROWS}), "several lists of records: 'data', 'test'"),
        (json.dumps({"tale": "a", "tags": ["b", "c"]}), "no obvious text field"),
        (json.dumps({"tale": "a" * 999, "replies": ROWS}), "no obvious text field"),
        ('{\n"data": [\n{"text": "a"},\n]}', "line 4.*a comma before a closing bracket"),
        ("{'text': 'a'}", "line 1.*single quotes"),
        ('{"text": "a"}\n{"text":\n', "line 2.*cut off"),
        ("[" * 100_000, "nested more than 100 levels"),
        ('{"data":' * 500 + "1" + "}" * 500, "nested more than 100 levels"),
        ('{"text": "a"}\n{"messages":' + "[" * 200 + "]" * 200 + "}", "line 2 is nested"),
    ],
    ids=lambda value: value[:24],
)
def test_faulty_json_is_explained(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        pieces(write(tmp_path, "a.json", content))


@pytest.mark.parametrize("columns", [("text",), ("id", "text")])
@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    ("title", "count"),
    [
        ("Document\n", 1),
        ("Document,,\n,,\n", 1),
        ("Content\nExported on 3 May\n\n", 2),
        ("Text, cleaned\n\n", 1),
        ("Reviews; spring, 2024\n", 1),
        ("# source: survey\n# rows: 6\n", 2),
        ("sep=,\nSource:,Survey\nRows:,6\n\n", 2),
        ("\n" * 150, 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_title_lines_above_a_header_are_skipped(tmp_path, title, count, separator, columns):
    rows = [{name: row[name] for name in columns} for row in ROWS]
    path = write(tmp_path, "a.csv", title + table(rows, separator))
    assert texts(path, quoting="csv") == TEXTS
    assert tables.count_title_lines(path, DataConfig()) == count


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text\nbody,soul\nbread,butter\n", ["body,soul", "bread,butter"]),
        ("Sentence\nHello, world\nText, at last\n", ["Hello, world", "Text, at last"]),
        ("Document\nOne\ncontent\nTwo\n", ["One", "content", "Two"]),
        ("text,kind\nbody,noun\ntext,noun\n", ["body", "text"]),
        ("text, kind\nbody, noun\n", ["body"]),
        ("```csv\ntext\na\n```\n\n", ["a"]),
    ],
)
def test_a_row_is_not_taken_for_the_header(tmp_path, content, expected):
    assert texts(write(tmp_path, "a.csv", content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Document\nid,tale\n1,a\n2,b\n", "line 2.*'id', 'tale'"),
        ("word,kind\nbread,noun\nbody,noun\nsoul,noun\n", "line 1.*'word', 'kind'"),
        ("Word,Kind\nbread,noun\nbody,noun\nsoul,noun\n", "line 1.*'Word', 'Kind'"),
        ("review\ngood\ntext\nbad\n", "line 1.*'review'"),
    ],
)
def test_a_header_with_unknown_names_is_shown(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        pieces(write(tmp_path, "a.csv", content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jl", json_lines(ROWS)),
        ("a.JSONLINES", json_lines(ROWS)),
        ("a.txt", json_lines(ROWS)),
        ("a", json.dumps({"data": ROWS}, indent=2)),
        ("a.train", json.dumps(ROWS)),
        ("a.dat", table(ROWS)),
        ("a.txt", table(ROWS, "\t").encode("utf-16")),
        ("a.txt", "Reviews\n\n" + table(ROWS, ";")),
        ("000000_0", parquet(ROWS)),
    ],
    ids=lambda value: str(value)[:12],
)
def test_records_are_found_under_any_vague_extension(tmp_path, name, content):
    assert texts(write(tmp_path, name, content)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '{"text": "a"}\nis an example of JSON.\n'),
        ("a.txt", "Text, images and sound\nare all media.\nSo, too, is smell.\n"),
        ("a.txt", "Go.\tVa !\nHi.\tSalut !\nRun!\tCours !\n"),
        ("a.txt", "[Verse 1]\nLa la\n"),
        ("a.txt", "GIF89a is a format, and %PDF-1.4 begins another.\n"),
        ("a.md", table(ROWS)),
        ("a.ipynb", json.dumps({"cells": ROWS})),
    ],
)
def test_text_that_resembles_something_else_stays_text(tmp_path, name, content):
    assert texts(write(tmp_path, name, content)) == [content]


def test_the_format_setting_overrides_the_content(tmp_path):
    assert texts(write(tmp_path, "a.txt", table(ROWS)), format="text") == [table(ROWS)]
