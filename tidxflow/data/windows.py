"""Cuts a split into windows in which every target is scored exactly once."""

from collections.abc import Sequence

import numpy as np

from .examples import Batch
from .splits import Split


def cover(start: int, first_target: int, end: int, length: int, stride: int) -> np.ndarray:
    """Windows over tokens[start:end], as rows of (start, first scored target, end)."""
    starts = np.arange(start, max(end - length - 1, start) + stride, stride)
    ends = np.minimum(starts + length + 1, end)
    firsts = np.concatenate([[max(first_target, start + 1)], ends[:-1]])
    return np.stack([starts, firsts, ends], 1)[firsts < ends]


def example_windows(example: Sequence[int], length: int, stride: int = 0) -> np.ndarray:
    """An example has its own windows. A long one loses the start of its prompt."""
    start, completion, end = example
    half = max(length // 2, 1)
    start = max(start, min(end - length - 1, completion - half))
    return cover(start, completion, end, length, stride or half)


def evaluation_windows(split: Split, length: int, stride: int = 0) -> np.ndarray:
    if split.examples is None:
        return cover(0, 1, len(split.tokens), length, stride or length)
    start, first, end = split.examples.T
    is_short = end - start <= length + 1
    short = np.stack([start, np.maximum(first, start + 1), end], 1)[is_short]
    long = [example_windows(example, length, stride) for example in split.examples[~is_short]]
    windows = np.concatenate([short[short[:, 1] < short[:, 2]], *long])
    windows = windows[np.argsort(windows[:, 1], kind="stable")]
    if split.scored is None:
        return windows
    return windows[[split.scored[first:end].any() for _, first, end in windows]]


def spread(windows: np.ndarray, count: int) -> np.ndarray:
    """At most `count` windows, evenly spaced."""
    return windows[np.linspace(0, len(windows) - 1, min(count, len(windows))).round().astype(int)]


def gather(
    tokens: np.ndarray, windows: np.ndarray, length: int, scored: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns [windows, length + 1] tokens, padded at the end, and which of them are scored."""
    start, first, end = windows.T[:, :, None]
    positions = start + np.arange(length + 1)
    inside = positions < end
    is_scored = inside & (positions >= first)
    is_scored &= True if scored is None else scored[positions * inside]
    return np.where(inside, tokens[positions * inside], 0).astype(np.int32), is_scored


def pack(windows: np.ndarray, length: int) -> np.ndarray:
    """The bounds of each row's windows. A row takes them in order, while they fit."""
    filled, ends = np.append(0, np.cumsum(windows[:, 2] - windows[:, 0] - 1)), [0]
    while ends[-1] < len(windows):
        ends.append(int(np.searchsorted(filled, filled[ends[-1]] + length, "right")) - 1)
    return np.array(ends)


def packed_row(split: Split, windows: np.ndarray, length: int) -> Batch:
    """Several windows end to end. Each token of the padding is an example of its own."""
    sizes = windows[:, 2] - windows[:, 0] - 1
    positions = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    places = np.repeat(windows[:, 0], sizes) + positions
    scored = places + 1 >= np.repeat(windows[:, 1], sizes)
    scored &= True if split.scored is None else split.scored[places + 1]
    row = np.zeros((4, 1, length), np.int32)
    row[:, 0, : len(places)] = split.tokens[places], split.tokens[places + 1], scored, positions
    return Batch(row[0], row[1], row[2].astype(bool), row[3])
