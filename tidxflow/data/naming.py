"""Which split a file belongs to, by its name. docs/data.md states the rules."""

import collections
import re
from pathlib import PurePath
from typing import NamedTuple

from ..errors import UserError
from .text import File

SPLITS = {"train": "train", "training": "train", "test": "test"}
SPLITS |= dict.fromkeys(("valid", "validation", "val", "dev"), "validation")
_EXTENSIONS = re.compile(r"(\.[a-z][a-z0-9]*)?(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_SHARD_WORDS = ("", "of", "part", "shard")


class _Name(NamedTuple):
    splits: set[str]  # Those that its words name.
    rest: tuple[str, ...]  # Its other words. With none, the name can only mean the split.


def _read(relative: PurePath) -> _Name:
    if splits := {SPLITS[part.lower()] for part in relative.parent.parts if part.lower() in SPLITS}:
        return _Name(splits, ())
    ends_in_split = relative.suffix[1:].lower() in SPLITS  # As `ptb.valid` does.
    stem = relative.name if ends_in_split else _EXTENSIONS.sub("", relative.name, 1)
    words = [word for word in re.split(r"[\W\d_]+", stem.lower()) if word not in _SHARD_WORDS]
    return _Name(
        {SPLITS[w] for w in words if w in SPLITS}, tuple(w for w in words if w not in SPLITS)
    )


def _ambiguous(path: File, problem: str) -> UserError:
    return UserError(
        f"{path} {problem}. Rename it, put the splits in folders named train and validation, or "
        "narrow data.path with a glob."
    )


def split_names(found: dict[File, PurePath]) -> dict[File, str | None]:
    """None for a file that names no split."""
    names = {path: _read(relative) for path, relative in found.items()}
    if not (
        all(n.splits for n in names.values()) and any("train" in n.splits for n in names.values())
    ):
        # A split's word in a title, as in Turing_test.txt, means nothing, unless files that differ
        # only in that word show that it may.
        by_rest = collections.defaultdict(set)
        for name in names.values():
            by_rest[name.rest].add(min(name.splits, default=None))
        others = sum(bool(name.rest) for name in names.values())
        for path, name in names.items():
            twins = by_rest[name.rest]
            if (
                name.splits
                and name.rest
                and len(twins) > 1
                and (None not in twins or len(by_rest) == 1)
            ):
                raise _ambiguous(path, "may be a split, or only have such a word in its name")
            if name.splits and not name.rest and others > 1 and found[path].parts[0][0].isupper():
                raise _ambiguous(path, "may be a split, or an article with that title")
        names = {path: _Name(set(), ()) if name.rest else name for path, name in names.items()}
    for path, name in names.items():
        if len(name.splits) > 1:
            raise _ambiguous(path, "names two splits")
    return {path: min(name.splits, default=None) for path, name in names.items()}
