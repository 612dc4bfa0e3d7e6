"""File operations that work alike on a disk and on object storage."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from typing import Any

from etils import epath

from ..aliases import JsonObject, Location
from ..errors import UserError


def as_path(path: Location) -> epath.Path:
    text = os.fspath(path)
    if not text:
        raise UserError("The folder's name is empty.")
    if not is_remote(text):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    remote = epath.Path(text)
    try:
        # Other processes write here too, and fsspec would never list a folder a second time.
        if hasattr(backend := remote._backend, "fs"):
            backend.fs(text).dircache.use_listings_cache = False
    except (ImportError, NotImplementedError) as error:
        raise UserError(f"Cannot open {text}: {error}") from None
    return remote


def is_remote(path: Location) -> bool:
    return "://" in str(path)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def finite(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: finite(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return [finite(item) for item in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(finite(value), indent=indent)


def misfit(value: Any, shape: Any, place: str = "it") -> str | None:
    """How JSON differs from `shape`: a type, or by key (or "*", for all) the shapes of values."""
    if not isinstance(value, dict if isinstance(shape, dict) else shape):
        return f"{place} is missing or of the wrong type"
    for key, own in shape.items() if isinstance(shape, dict) else ():
        for name in value if key == "*" else [key]:
            if problem := misfit(value.get(name), own, repr(name)):
                return problem
    return None


def write_whole(path: epath.Path, data: bytes | str) -> None:
    """Leaves the old content or the new, whenever the process dies."""
    data = data.encode() if isinstance(data, str) else data
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(path):  # An object appears only once it is complete.
        path.write_bytes(data)
        return
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(partial, path)


def read_rows(path: epath.Path) -> Iterator[JsonObject]:
    """The whole lines of a JSON Lines log. A kill may have cut the last one short."""
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with contextlib.suppress(ValueError):
            if not misfit(row := json.loads(line), {"step": int}):
                yield row


class AppendFile:
    """A growing file. An object cannot be appended to, so there `flush` uploads all of it."""

    def __init__(self, path: epath.Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._content = path, bytearray()
        self._file = None if is_remote(path) else open(path, "ab")  # noqa: SIM115
        if not self._file and path.exists():
            self._content += path.read_bytes()

    def write(self, data: bytes) -> None:
        if self._file:
            self._file.write(data)
            self._file.flush()
        else:
            self._content += data

    def flush(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())
        else:
            self._path.write_bytes(bytes(self._content))

    def close(self) -> None:
        self._file.close() if self._file else self.flush()
