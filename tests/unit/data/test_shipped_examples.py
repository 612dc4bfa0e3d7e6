"""Prompts, completions and chats keep every field, however they are laid out."""

import json

import pytest
from shipped_files import (
    CHAT,
    ROWS,
    TEXTS,
    examples,
    json_lines,
    parquet,
    pieces,
    table,
    texts,
    write,
)

from tidxflow import UserError
from tidxflow.data.readers import fields

ALPACA = [
    {"instruction": "Name a bird.", "input": "", "output": "Heron"},
    {"instruction": "Add these.", "input": "2 and 3", "output": "5"},
    {"instruction": "Is 5 prime?", "input": "5", "output": "Yes"},
]
ALPACA_EXAMPLES = [
    ("Name a bird.", "Heron"),
    ("Add these.\n\n2 and 3", "5"),
    ("Is 5 prime?\n\n5", "Yes"),
]


@pytest.mark.parametrize(
    "settings", [{}, {"prompt_field": "instruction", "completion_field": "output"}]
)
@pytest.mark.parametrize(
    ("name", "save"),
    [("a.jsonl", json_lines), ("a.json", json.dumps), ("a.csv", table), ("a.parquet", parquet)],
)
def test_alpaca_rows_keep_their_input(tmp_path, name, save, settings):
    assert examples(write(tmp_path, name, save(ALPACA)), **settings) == ALPACA_EXAMPLES


def test_an_input_counts_when_the_first_row_or_the_recorded_fields_lack_it(tmp_path):
    sparse = [{name: value for name, value in row.items() if value} for row in ALPACA]
    assert examples(write(tmp_path, "a.jsonl", json_lines(sparse))) == ALPACA_EXAMPLES
    recorded = fields.Fields(("instruction", "output"))
    path = write(tmp_path, "b.jsonl", json_lines(ALPACA))
    assert examples(path, recorded=recorded) == ALPACA_EXAMPLES


def test_recorded_fields_are_used_where_the_file_has_them(tmp_path):
    recorded = fields.Fields(("body",))
    both = write(tmp_path, "a.jsonl", json_lines([{"text": "a", "body": "b"}]))
    assert texts(both, recorded=recorded) == ["b"]
    assert texts(write(tmp_path, "b.jsonl", json_lines(ROWS)), recorded=recorded) == TEXTS


@pytest.mark.parametrize(("name", "save"), [("a.jsonl", json_lines), ("a.parquet", parquet)])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "a", "context": "b", "response": "c", "category": "qa"}, ("a\n\nb", "c")),
        ({"System": "s", "prompt": "a", "completion": "c"}, ("s\n\na", "c")),
        ({"system": "s", "instruction": "a", "input": "b", "output": "c"}, ("s\n\na\n\nb", "c")),
        ({"system": None, "history": [], "prompt": "a", "completion": "c"}, ("a", "c")),
        ({"instruction": "Go", "prompt": "Q: Go\nA:", "completion": "c"}, ("Q: Go\nA:", "c")),
        ({"instruction": "a", "input": "b", "output": "c", "text": "a b c"}, (None, "a b c")),
    ],
)
def test_the_fields_of_an_example_are_honoured(tmp_path, name, save, row, expected):
    assert examples(write(tmp_path, name, save([row]))) == [expected]


@pytest.mark.parametrize(("name", "save"), [("a.jsonl", json_lines), ("a.parquet", parquet)])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("history", [["Hi", "Hello"]]),
        ("tools", [{"name": "f"}]),
        ("images", ["a.png"]),
        ("context", ["a passage"]),
        ("label", False),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(tmp_path, name, save, field, value):
    with pytest.raises(UserError, match=f"'{field}'"):
        pieces(write(tmp_path, name, save([{"prompt": "a", "completion": "b", field: value}])))


@pytest.mark.parametrize(("name", "save"), [("a.jsonl", json_lines), ("a.parquet", parquet)])
@pytest.mark.parametrize(("field", "value"), [("image", "a.png"), ("history", [["a", "b"]])])
def test_a_field_that_a_chat_cannot_use_is_named(tmp_path, name, save, field, value):
    with pytest.raises(UserError, match=f"'{field}'"):
        pieces(write(tmp_path, name, save([{"messages": CHAT, field: value}])))


@pytest.fixture
def chats(monkeypatch):
    """Collects what the readers hand over as chats: each record, and its fields' names."""
    calls = []
    monkeypatch.setattr(fields, "chat_piece", lambda _, *chat: calls.append(chat[:2]))
    return calls


SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]


@pytest.mark.parametrize(("name", "save"), [("a.jsonl", json_lines), ("a.parquet", parquet)])
@pytest.mark.parametrize(
    ("row", "names"),
    [
        ({"conversations": SHAREGPT, "system": "s"}, ("conversations",)),
        ({"conversation": CHAT}, ("conversation",)),
        ({"dialog": CHAT}, ("dialog",)),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, ("prompt", "completion")),
        ({"prompt": "Hi", "completion": CHAT[1:], "system": "s"}, ("prompt", "completion")),
    ],
)
def test_lists_of_messages_are_chats(tmp_path, chats, name, save, row, names):
    pieces(write(tmp_path, name, save([row])))
    assert chats == [(row, names)]


def table_of_json(rows):
    return table([{name: json.dumps(value) for name, value in row.items()} for row in rows])


@pytest.mark.parametrize(
    ("name", "save"), [("a.jsonl", json_lines), ("a.parquet", parquet), ("a.csv", table_of_json)]
)
@pytest.mark.parametrize(
    "row", [{"conversations": SHAREGPT}, {"prompt": CHAT[:1], "completion": CHAT[1:]}]
)
def test_every_layout_of_a_chat_gives_the_same_piece(tmp_path, name, save, row):
    expected = pieces(write(tmp_path, "clean.jsonl", json_lines([{"messages": CHAT}])))
    assert [piece.text for piece in expected] == ["Hello"]
    assert pieces(write(tmp_path, name, save([row]))) == expected


def test_a_bare_list_of_messages_is_a_chat(tmp_path):
    assert texts(write(tmp_path, "a.jsonl", json_lines([CHAT, CHAT]))) == ["Hello"] * 2
    assert texts(write(tmp_path, "b.json", json.dumps([CHAT, CHAT]))) == ["Hello"] * 2
    assert texts(write(tmp_path, "c.json", json.dumps(CHAT, indent=1))) == ["Hello"]


def test_a_conversation_that_is_a_string_is_text(tmp_path):
    assert texts(write(tmp_path, "a.jsonl", json_lines([{"conversation": "A: hi"}]))) == ["A: hi"]


@pytest.mark.parametrize(("name", "save"), [("a.jsonl", json_lines), ("a.parquet", parquet)])
def test_tool_calls_reach_the_template_as_they_were_written(tmp_path, chats, name, save):
    rows = [
        {
            "messages": [
                CHAT[0],
                {"role": "assistant", "content": None, "tool_calls": [{"arguments": arguments}]},
            ],
            "tools": [{"name": "f", "maximum": 7}],
        }
        for arguments in ({"value": 3, "text": 1.5}, {"city": "Oslo"})
    ]
    pieces(write(tmp_path, name, save(rows)))
    assert [record for record, _ in chats] == rows


def test_a_number_that_is_text_is_read_as_written(tmp_path):
    assert texts(write(tmp_path, "a.jsonl", '{"text": 1.50}\n{"text": 1e3}')) == ["1.50", "1e3"]
    chat = json.dumps({"messages": CHAT}).replace('"Hello"', "1.50")
    assert texts(write(tmp_path, "b.jsonl", chat)) == ["1.50"]
