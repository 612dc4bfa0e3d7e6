"""Text as a stream of bounded pieces, from files as people save them."""

import codecs
import contextlib
import dataclasses
import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import xopen

from ..errors import UserError

PIECE_SIZE = 1 << 18
_MARKS = (  # Longest first: UTF-32's mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UP_TO_A_SPACE = re.compile(r".*\S(?= \S)", re.DOTALL)
_UP_TO_A_BREAK = re.compile(r".*\S(?=\s)", re.DOTALL)


class Turn(NamedTuple):
    prompt: str | None  # Context only.
    text: str


class Piece(NamedTuple):
    """Part of a document, or with a `prompt` a whole example. A chat has its `earlier` turns."""

    text: str
    ends_document: bool = False
    prompt: str | None = None
    earlier: tuple[Turn, ...] | None = None

    @property
    def turns(self) -> tuple[Turn, ...]:
        return (*(self.earlier or ()), Turn(self.prompt, self.text))

    @property
    def kind(self) -> str:
        return (
            "plain text" if self.prompt is None else "prompts" if self.earlier is None else "chats"
        )


Reader = Callable[[], Iterator[Piece]]


@dataclass(frozen=True)
class Source:
    """A corpus before tokenization. `identity` changes whenever its content does."""

    name: str
    identity: Any
    splits: Callable[[], dict[str, Reader]]
    files: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # By split, to show.
    field: Callable[[], str] = str  # Of its records, once `splits` has run.


@dataclass(frozen=True)
class RemoteFile:
    store: Any  # An fsspec file system.
    path: str
    version: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def open(self, mode: str) -> IO[bytes]:
        return self.store.open(self.path, mode)

    def __str__(self) -> str:
        return self.store.unstrip_protocol(self.path)


File = Path | RemoteFile


def digest(path: File) -> str:
    if isinstance(path, RemoteFile):
        return f"{path} {path.version}"
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


@contextlib.contextmanager
def open_binary(path: File) -> Iterator[IO[bytes]]:
    """Decompresses gzip, bzip2, xz and Zstandard."""
    try:
        with path.open("rb") as file, xopen.xopen(file, "rb", threads=0) as opened:
            yield opened
    except (ValueError, LookupError):  # The caller's to explain.
        raise
    except Exception as error:  # Each codec, and each store's client, has its own kinds.
        raise OSError(error) from error


def decode_file(path: File, encoding: str = "", setting: str = "data.encoding") -> Iterator[str]:
    """Yields a user's file in blocks, with no byte-order mark and with LF line ends."""
    line = 1
    try:
        with open_binary(path) as file:
            block = file.read(PIECE_SIZE)
            codec = next(
                (name for mark, name in _MARKS if block.startswith(mark)), encoding or "utf-8"
            )
            newlines = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), True)
            while True:
                text = newlines.decode(block, final=not block)
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    raise UserError(
                        f"{path}, line {line}: binary data. Leave the file out, or if it is UTF-16 "
                        f"set {setting}=utf-16-le or utf-16-be."
                    )
                line += text.count("\n")
                yield text
                if not block:
                    return
                block = file.read(PIECE_SIZE)
    except UnicodeDecodeError as error:
        line += error.object[: error.start].count(b"\n")
        raise UserError(
            f"{path}, line {line}: not {codec} text. Set {setting}, such as cp1252 for a file "
            "from Windows, or leave the file out if it is binary."
        ) from None
    except (LookupError, UnicodeError) as error:
        raise UserError(f"{path}: cannot use {setting}={encoding}: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}, near line {line}: {error}.") from None


def lines(blocks: Iterable[str]) -> Iterator[str]:
    """Splits at LF alone, which it keeps: U+2028 and the like are text."""
    pending: list[str] = []
    for block in blocks:
        *whole, rest = block.split("\n")
        for text in whole:
            yield "".join(pending) + text + "\n"
            pending = []
        pending.append(rest)
    if any(pending):
        yield "".join(pending)


def pieces(blocks: Iterable[str], ends_document: bool = False) -> Iterator[Piece]:
    """Cuts a text before spaces, where no tokenizer joins the two sides."""
    text = ""
    for block in blocks:
        if len(text) >= PIECE_SIZE and block:
            head = _UP_TO_A_SPACE.match(text) or _UP_TO_A_BREAK.match(text)
            cut = head.end() if head else len(text)
            yield Piece(text[:cut])
            text = text[cut:]
        text += block
    if text:
        yield Piece(text, ends_document)


def parts(text: str) -> list[str]:
    """The same for a text that is already whole. A tokenizer needs many times its size."""
    if len(text) <= PIECE_SIZE:
        return [text]
    blocks = (text[i : i + PIECE_SIZE] for i in range(0, len(text), PIECE_SIZE))
    return [piece.text for piece in pieces(blocks)]


def head(source: Iterable[Piece], characters: float) -> Iterator[Piece]:
    """The pieces that begin within so many characters; all of them for 0."""
    left = characters or float("inf")
    for piece in source:
        yield piece
        if (left := left - sum(len(text) for _, text in piece.turns)) <= 0:
            return
