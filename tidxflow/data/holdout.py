"""Makes a validation split where a corpus has none. It never depends on the seed."""

import array
import hashlib
import logging
from collections.abc import Callable, Iterator

import numpy as np

from ..config import DataConfig
from ..errors import UserError
from .text import Piece, Reader, head

log = logging.getLogger(__name__)
_AUTOMATIC_SHARE = 0.1
MOST_AUTOMATIC = 10_000_000  # Characters; more would only slow evaluation.


def _share(chosen: float, characters: int) -> float:
    return chosen or min(_AUTOMATIC_SHARE, MOST_AUTOMATIC / max(characters, 1))


def hold_out_end(read: Reader, share: float, most: int = 0) -> dict[str, Reader]:
    """Holds out the end of running text, or of its first `most` characters."""
    total = sum(len(piece.text) for piece in head(read(), most))
    total = min(total, most or total)
    cut = int(total * (1 - _share(share, total)))

    def part(start: int, stop: int | None) -> Iterator[Piece]:
        position = 0
        for piece in read():
            end = position + len(piece.text)
            last = end if stop is None else stop
            if text := piece.text[max(start - position, 0) : max(last - position, 0)]:
                yield Piece(text, piece.ends_document and end <= last)
            if stop is not None and end >= stop:
                return
            position = end

    def train() -> Iterator[Piece]:
        yield from part(0, cut)
        yield from part(total, None) if most else ()

    return {"train": train, "validation": lambda: part(cut, total)}


def _hash(piece: Piece) -> int:
    prompt, text = piece.turns[0]
    return int.from_bytes(
        hashlib.blake2b((prompt or text).strip().encode(), digest_size=8).digest()
    )


def _by_size(distinct: np.ndarray, sizes: np.ndarray, wanted: float) -> set[int]:
    """In order of hash, each that brings the sum nearer to `wanted`. Training keeps the largest."""
    sizes, held, missing = sizes.copy(), set(), wanted
    sizes[sizes.argmax()] = np.inf
    smallest = sizes.min()
    for key, size in zip(distinct, sizes, strict=True):
        if size < 2 * missing and size - missing < 0.1 * wanted:
            held.add(int(key))
            if 2 * (missing := missing - size) <= smallest:
                break
    return held or {int(distinct[sizes.argmin()])}


def hold_out_records(read: Reader, config: DataConfig, name: str) -> dict[str, Reader]:
    """Holds out records by a hash of their text or first prompt, so repeats stay on one side."""
    hashes, lengths = array.array("Q"), array.array("Q")
    for piece in head(read(), config.max_tokens):
        hashes.append(_hash(piece))
        lengths.append(sum(len(text) for _, text in piece.turns))
    distinct, which = np.unique(hashes, return_inverse=True)
    if len(distinct) < 2:
        raise UserError(f"{name} needs two different records, or a validation file, in data.path.")
    sizes, total = np.bincount(which, lengths), sum(lengths)
    share = _share(config.holdout, total)
    is_held: Callable[[int], bool]
    if config.rules == 1:  # By count.
        limit = int(distinct[min(max(round(len(distinct) * share), 1), len(distinct) - 1)])
        is_held = limit.__gt__
    else:
        held = _by_size(distinct, sizes, share * total)
        is_held, size = held.__contains__, sizes[np.isin(distinct, np.array([*held], "u8"))].sum()
        if not share / 2 <= size / max(total, 1) <= 2 * share:
            log.warning(
                "Whole records of %s allow %.2g%% of its text to be held out, not %.2g%%.",
                *(name, 100 * size / max(total, 1), 100 * share),
            )
    return {
        "train": lambda: (piece for piece in read() if not is_held(_hash(piece))),
        "validation": lambda: (p for p in head(read(), config.max_tokens) if is_held(_hash(p))),
    }
