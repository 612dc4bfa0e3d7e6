"""How `data.rules=1` lists, names and reads files, so that its runs resume with their batches."""

import glob
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from ..errors import UserError
from .listing import ABOUT, CLUTTER, fixed_part
from .naming import SPLITS
from .text import File


def find(pattern: str) -> dict[File, PurePath]:
    """It follows no link to a folder, and takes markers such as _SUCCESS."""
    path = Path(pattern).expanduser()
    if path.is_file():
        return {path: Path()}
    root, found = path if path.is_dir() else Path(fixed_part(str(path))), {}
    for match in [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True)):
        inside = [p for p in match.rglob("*") if not ABOUT.fullmatch(p.name)]
        for file in inside if match.is_dir() else [match]:
            relative = file.relative_to(root)
            if file.is_file() and not any(CLUTTER.fullmatch(part) for part in relative.parts):
                found[file] = relative
    return dict(sorted(found.items()))


def split_names(found: dict[File, PurePath]) -> dict[File, str | None]:
    """From a folder's whole name, or else from any word of the file's name."""

    def name(relative: PurePath) -> str | None:
        for words in (relative.parent.parts, re.split(r"[\W\d_]+", relative.name)):
            names = {SPLITS[word.lower()] for word in words if word.lower() in SPLITS}
            if len(names) > 1:
                raise UserError(f"{relative} names two splits. Rename it, or narrow data.path.")
            if names:
                return names.pop()
        return None

    return {path: name(relative) for path, relative in found.items()}


def string_fields(record: Mapping[str, Any]) -> list[str]:
    """The only one of these was taken for the text."""
    return [name for name, value in record.items() if type(value) in (str, bytes)]
