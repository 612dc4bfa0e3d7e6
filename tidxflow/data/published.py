"""A tokenizer as it is published: its definition, and what the files around it declare."""

import json
from typing import Any

from ..aliases import JsonObject
from ..errors import UserError
from .hub import hub_file, hub_settings, missing, optional_file
from .tokenizers import (
    END_OF_TEXT,
    TOKENIZER_FILE,
    HuggingFace,
    Tokenizer,
    byte_level,
    read_tokenizer,
)


def _content(token: JsonObject | str | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _from_merges(name: str, settings: JsonObject) -> HuggingFace:
    """GPT-2's byte-level BPE, in the files of before `tokenizer.json`."""
    from tokenizers import AddedToken, models, pre_tokenizers

    files = [str(hub_file(name, file)) for file in ("vocab.json", "merges.txt")]
    kind = settings.get("tokenizer_class") or "GPT2"
    if not kind.startswith(("GPT2", "GPTNeoX")):
        raise UserError(f"{name} has a {kind} with no {TOKENIZER_FILE}, which we cannot rebuild.")
    try:
        built = byte_level(models.BPE.from_file(*files))
    except Exception as error:  # `tokenizers` raises a bare Exception.
        raise UserError(f"{name} has a damaged vocab.json or merges.txt: {error}") from error
    built.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    added = {i: {"content": text} for text, i in hub_settings(name, "added_tokens.json").items()}
    added |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    built.add_tokens([AddedToken(**token) for _, token in sorted(added.items())])
    named = [_content(settings.get(f"{role}_token")) for role in ("bos", "eos", "unk", "pad")]
    known = [text for text in (*named, END_OF_TEXT) if text and built.token_to_id(text) is not None]
    built.add_special_tokens(known)
    result = HuggingFace(json.loads(built.to_str()))
    start = built.token_to_id(named[0] or END_OF_TEXT) if settings.get("add_bos_token") else None
    return result if start is None else result.declaring(start_ids=(start,))


def _processors_start(inner: Any) -> tuple[int, ...]:
    """What the post-processor puts before a text."""
    found = inner.encode("a")
    return tuple(found.ids[: found.sequence_ids.index(0)]) if 0 in found.sequence_ids else ()


def _listed(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def published_tokenizer(name: str) -> Tokenizer:
    """`name` is a folder or a repository on the Hub."""
    path = optional_file(name, TOKENIZER_FILE)
    if not path and not optional_file(name, "merges.txt"):
        raise missing(name, f"{TOKENIZER_FILE} or merges.txt")
    if path and "kind" in hub_settings(name, TOKENIZER_FILE):  # One of our own is complete.
        return read_tokenizer(path)
    settings = hub_settings(name, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= hub_settings(name, "special_tokens_map.json")
    tokenizer = read_tokenizer(path) if path else _from_merges(name, settings)
    assert isinstance(tokenizer, HuggingFace)
    inner, end = tokenizer.to_huggingface(), _content(settings.get("eos_token"))
    model = hub_settings(name, "generation_config.json") or hub_settings(name, "config.json")
    ends = [*_listed(inner.token_to_id(end or "")), *_listed(model.get("eos_token_id"))]
    return tokenizer.declaring(
        start_ids=tokenizer.start_ids or _processors_start(inner),
        end_ids=tuple({i: 0 for i in ends if 0 <= i < tokenizer.vocab_size}) or tokenizer.end_ids,
    )
