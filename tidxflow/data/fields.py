"""Finds the fields of a record that hold its text, by their names alone."""

import json
import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..config import DataConfig
from ..errors import UserError
from . import first_release
from .chats import Message, find_template, lay_out
from .text import Piece

log = logging.getLogger(__name__)
Record = Mapping[str, Any]
_TEXT_NAMES = ("text", "content", "body", "document", "sentence")


class Fields(NamedTuple):
    names: tuple[str, ...]  # The text, the messages, or the prompt and the completion.
    is_chat: bool = False
    is_sole: bool = False  # Chosen only because the record has no other.

    def __str__(self) -> str:
        return " then ".join(map(repr, self.names))


def clean(name: Any) -> str:
    return str(name).strip().lower()


def keep_repeats(names: Iterable[str]) -> list[str]:
    """Makes repeated names distinct but alike, so that only choosing one of them is refused."""
    seen: dict[str, int] = {}
    found = []
    for name in names:
        seen[name] = seen.get(name, -1) + 1
        found.append(name + " " * seen[name])
    return found


def choose_fields(place: str, record: Record, config: DataConfig) -> Fields:
    names, pair = [clean(name) for name in record], (config.prompt_field, config.completion_field)
    has_chats = config.rules > 1
    if config.text_field:
        value = next((v for k, v in record.items() if clean(k) == clean(config.text_field)), None)
        is_chat = clean(config.text_field) == "messages" or isinstance(value, list)
        return Fields((config.text_field,), has_chats and is_chat)
    if pair != ("prompt", "completion") or set(pair) <= set(names):
        return Fields(pair)
    sole = names if len(names) == 1 and None not in record.values() else []  # Not a CSV's header.
    others = sole if has_chats else [clean(name) for name in first_release.string_fields(record)]
    for candidates in (
        ["text"],
        ["messages"] * has_chats,
        _TEXT_NAMES,
        [] if set(pair) & set(names) else others,
    ):
        if len(found := [name for name in candidates if name in names]) == 1:
            return Fields(tuple(found), has_chats and found == ["messages"], candidates is sole)
    raise UserError(
        f"{place}: no obvious text field among {', '.join(repr(n[:40]) for n in record)}. "
        "Set data.text_field, or data.prompt_field and data.completion_field."
    )


def value_of(place: str, record: Record, name: str, setting: str) -> Any:
    found = [value for key, value in record.items() if clean(key) == clean(name)]
    if len(found) != 1:
        raise UserError(
            f"{place}: {'several fields are' if found else 'no field is'} named {name!r}; it has "
            f"{', '.join(repr(key[:40]) for key in record)}. Mend the record, or set {setting}."
        )
    return found[0]


def _text(place: str, record: Record, name: str, setting: str, config: DataConfig) -> str | None:
    """None if it is null, which pandas writes as NaN."""
    value = value_of(place, record, name, setting)
    if value is None or (config.rules > 1 and isinstance(value, float) and math.isnan(value)):
        return None
    return _as_text(place, value, name, setting)


def _as_text(place: str, value: Any, name: str, setting: str) -> str:
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            return str(value).encode().decode()  # Refuses half a surrogate pair.
    except UnicodeError:
        raise UserError(f"{place}: {name!r} is not valid Unicode. Mend the record.") from None
    kind = "null" if value is None else f"a {type(value).__name__}"
    raise UserError(f"{place}: {name!r} is {kind}, not text. Mend the record, or set {setting}.")


def _messages(place: str, value: Any) -> list[Message] | None:
    """None if the chat, or any message's content, is null."""
    try:
        value = (
            json.loads(value or "null") if isinstance(value, str) else value
        )  # As in a CSV cell.
    except ValueError:
        value = "not JSON"
    if value is None:
        return None
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        raise UserError(f"{place}: a chat must be a list of objects with a role and a content.")
    messages, setting = [], "data.text_field"
    for message in value:
        role, content = (value_of(place, message, key, setting) for key in ("role", "content"))
        if content is None:
            return None
        parts = [content]
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            parts = [value_of(place, part, "text", setting) for part in content]
        text = "".join(_as_text(place, part, "content", setting) for part in parts)
        messages.append(Message(role=clean(_as_text(place, role, "role", setting)), content=text))
    return messages


def documents(
    records: Iterable[tuple[str, Record]], config: DataConfig, reported: set[str]
) -> Iterator[Piece]:
    """One piece per record, each with its place. Those with nothing to score are skipped."""
    fields, skipped, first = None, 0, ""
    for place, record in records:
        if fields is None:
            fields = choose_fields(place, record, config)
            template = find_template(config) if fields.is_chat else None
        if fields.is_sole and len(record) > 1:
            raise UserError(
                f"{place}: it has more fields than the first record, whose only one is {fields}. "
                "Mend that record, or set data.text_field."
            )
        if fields.is_chat:
            messages = _messages(place, value_of(place, record, fields.names[0], "data.text_field"))
            piece = lay_out(place, messages, template) if messages else None
        elif len(fields.names) == 2:
            prompt = _text(place, record, fields.names[0], "data.prompt_field", config)
            text = _text(place, record, fields.names[1], "data.completion_field", config)
            piece = None if prompt is None or text is None else Piece(text, True, prompt)
        else:
            text = _text(place, record, fields.names[0], "data.text_field", config)
            piece = Piece(text, True) if text else None
        if piece:
            yield piece
        else:
            skipped, first = skipped + 1, first or place
    if skipped and first not in reported:  # Files are read more than once.
        reported.add(first)
        lack = "null content, or no assistant role" if fields and fields.is_chat else "no text"
        log.warning("Skipped %d records with %s, the first at %s.", skipped, lack, first)
