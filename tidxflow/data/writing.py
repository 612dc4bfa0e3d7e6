"""Tokenizes a split into its files, in bounded memory."""

import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..aliases import JsonObject
from ..config import DataConfig
from ..errors import UserError
from .splits import checksum
from .text import PIECE_SIZE, Piece, parts
from .tokenizers import Tokenizer


class _Run(NamedTuple):
    """Text that is tokenized alone: a prompt, a completion or running text, or part of one."""

    text: str
    is_prompt: bool
    ends: bool  # Its prompt, or its document.
    piece: Piece | None  # On a piece's last run, that piece.

    @property
    def counted(self) -> str:
        """Whatever the tokenizer, a document counts as ending in a line break."""
        needs_break = self.ends and not self.is_prompt and not self.text.endswith("\n")
        return self.text + "\n" * needs_break


def _runs(pieces: Iterable[Piece], cut: bool) -> Iterator[_Run]:
    for piece in pieces:
        runs = []
        for prompt, completion in piece.turns:
            for text, is_prompt in ((prompt, True), (completion, False)):
                if text is not None:
                    *heads, last = parts(text) if cut else [text]
                    runs += [_Run(head, is_prompt, False, None) for head in heads]
                    runs.append(_Run(last, is_prompt, is_prompt or piece.ends_document, None))
        yield from runs[:-1]
        yield runs[-1]._replace(piece=piece)


def _batches(runs: Iterable[_Run], characters: float) -> Iterator[list[_Run]]:
    batch, size = [], 0
    for run in runs:
        batch.append(run)
        size += len(run.text) + 64
        if size > characters:
            yield batch
            batch, size = [], 0
    yield batch


def _encoded(
    runs: Iterable[_Run], tokenizer: Tokenizer, most: float
) -> Iterator[tuple[_Run, str, np.ndarray]]:
    for batch in _batches(runs, min(2 * PIECE_SIZE, most)):  # So that little is read past `most`.
        texts = [run.counted if tokenizer.end_id is None else run.text for run in batch]
        yield from zip(batch, texts, tokenizer.encode_all(texts), strict=True)


def write_split(
    pieces: Iterable[Piece], tokenizer: Tokenizer, folder: Path, name: str, config: DataConfig
) -> JsonObject:
    """Streams a split to `folder`, and returns its `Split.stats`."""
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    counts = dict.fromkeys(("tokens", "examples", "scored_tokens", "bytes", "words"), 0)
    fingerprint, lossless, kinds = hashlib.sha256(), True, set()
    most = config.max_tokens if name == "train" and config.max_tokens else np.inf
    start, first_scored, has_prompt = 0, None, False
    with contextlib.ExitStack() as stack:
        suffixes = ("tokens", "examples", "scored")
        tokens, examples, scored = (
            stack.enter_context((folder / f"{name}.{suffix}").open("wb")) for suffix in suffixes
        )

        def end_example() -> None:
            nonlocal start, first_scored
            examples.write(np.array([start, first_scored, counts["tokens"]], "<i8").tobytes())
            start, first_scored = counts["tokens"], None
            counts["examples"] += 1

        for run, text, ids in _encoded(_runs(pieces, cut=config.rules > 1), tokenizer, most):
            has_prompt = has_prompt or run.is_prompt
            if run.is_prompt:
                fingerprint.update(text.encode() + b"\xfe" * run.ends)
            else:
                lossless = lossless and (name == "train" or tokenizer.keeps(text, ids))
                if run.ends and tokenizer.end_id is not None:
                    ids = np.append(ids, tokenizer.end_id)
                if not has_prompt and len(ids) > most - counts["tokens"]:  # An example stays whole.
                    ids = ids[: int(most) - counts["tokens"]]
                    run = run._replace(text=tokenizer.decode(ids.tolist()), ends=False)
                data = run.counted.encode()
                fingerprint.update(data + b"\xff" * run.ends)
                first_scored = counts["tokens"] if first_scored is None else first_scored
                counts["scored_tokens"] += len(ids)
                counts["bytes"] += len(data)
                counts["words"] += len(run.counted.split()) + data.count(b"\n")
            tokens.write(ids.astype(dtype).tobytes())
            if has_prompt:
                scored.write(bytes([not run.is_prompt]) * len(ids))
            counts["tokens"] += len(ids)
            if run.piece:
                kinds.add(run.piece.kind)
                if has_prompt or (config.pack and run.ends):
                    end_example()
            if counts["tokens"] >= most and (run.piece or not has_prompt):
                break
        if config.pack and first_scored is not None:
            end_example()
    if len(kinds) > 1:
        raise UserError(
            f"The {name} split mixes {' with '.join(sorted(kinds))}. Set data.text_field."
        )
    if "chats" not in kinds:
        (folder / f"{name}.scored").unlink()
    checks = {"fingerprint": fingerprint.hexdigest()[:16], "lossless": lossless}
    stats = counts | checks | {"dtype": dtype.str, "chat": "chats" in kinds}
    return stats | {"checksum": checksum(folder, name, stats)}
