"""Finds the files that `data.path` names, on a disk or at an fsspec address."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath, PurePosixPath

import fsspec

from ..errors import UserError
from .text import File, RemoteFile

CLUTTER = re.compile(r"\..*|__macosx|__pycache__|thumbs\.db|desktop\.ini|~\$.*|.*~", re.IGNORECASE)
ABOUT = re.compile(r"(readme|licen[sc]e)(\.\w+)?", re.IGNORECASE)
# What Spark, Hadoop, `datasets` and downloaders leave beside the data.
_MARKERS = re.compile(
    r"_(success|failed|done|temporary|(common_|spark_)?metadata|delta_log|(committed|started)_\d+)"
    r"|(dataset_(infos?|dict)|state)\.json|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow"
    r"|(md5|sha\d*|check)sums?(\.txt)?|.*(\.crc|\.md5|\.sha\d+|_\$folder\$)",
    re.IGNORECASE,
)
# By whichever of these a store has, a changed object is known without reading it.
_VERSION_KEYS = ("size", "blob_id", "md5Hash", "crc32c", "etag", "ETag", "mtime")


def fixed_part(pattern: str) -> str:
    return os.path.dirname(re.split(r"[*?[]", pattern)[0])


def _is_data(relative: PurePath, in_folder: bool) -> bool:
    """A glob may ask for a README by name."""
    is_left_out = any(CLUTTER.fullmatch(p) or _MARKERS.fullmatch(p) for p in relative.parts)
    return not is_left_out and not (in_folder and ABOUT.fullmatch(relative.name))


def _walk(folder: Path) -> Iterator[Path]:
    """Follows links, but enters no folder twice."""
    seen = set()

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        if os.path.realpath(parent) in seen:
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if _is_data(PurePath(name), False))
        yield from (Path(parent, name) for name in names)


def _local(pattern: str) -> dict[File, PurePath]:
    path = Path(pattern).expanduser()
    if path.is_file():
        return {path: PurePath()}
    root, found = path if path.is_dir() else Path(fixed_part(str(path))), {}
    for match in [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True)):
        for file in _walk(match) if match.is_dir() else [match]:
            if _is_data(file.relative_to(root), match.is_dir()):
                if not file.exists():
                    raise UserError(f"{file} is a broken link. Mend it, or leave it out.")
                found[file] = file.relative_to(root)
    return {file: relative for file, relative in sorted(found.items()) if file.is_file()}


def _remote(pattern: str) -> dict[File, PurePath]:
    try:
        store, path = fsspec.core.url_to_fs(pattern)
        is_glob = glob.has_magic(path) and not pattern.startswith("http")
        if not is_glob and store.isfile(path):
            listed, root = {path: store.info(path)}, path
        elif is_glob:
            listed, root = store.glob(path, detail=True), fixed_part(path)
        else:
            listed, root = store.find(path, detail=True), path
    except Exception as error:  # Each store's client has its own kinds.
        problem = f"{type(error).__name__}: {str(error).strip()[:200]}".splitlines()[0]
        raise UserError(f"Cannot list {pattern} ({problem}).") from error
    found: dict[File, PurePath] = {}
    for name, info in sorted(listed.items()):
        relative = PurePosixPath(name.removeprefix(root).lstrip("/"))
        if info["type"] == "file" and _is_data(relative, not is_glob):
            version = str([info.get(key) for key in _VERSION_KEYS])
            found[RemoteFile(store, name, version)] = relative
    return found


def find(pattern: str) -> dict[File, PurePath]:
    """Maps each file to its path below the folder, or below the fixed part of the glob."""
    return _remote(pattern) if "://" in pattern else _local(pattern)
