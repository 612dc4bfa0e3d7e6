"""The word problem of a finite group (Liu et al. 2022; Merrill et al. 2024)."""

import functools
import itertools
import re
from collections.abc import Iterator

import numpy as np

from ..options import option
from .base import TASKS, Example, Task

_LARGEST = {"S": 6, "A": 6, "Z": 2048}


def _parse(group: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"([SAZ])_?([0-9]{1,4})", group.upper())
    is_known = match and 2 + (match[1] == "A") <= int(match[2]) <= _LARGEST[match[1]]
    return (match[1], int(match[2])) if match and is_known else None


@functools.cache
def _products(kind: str, n: int) -> np.ndarray:
    """table[p, g] is p, then g. A permutation's token is its lexicographic rank in the group."""
    if kind == "Z":
        return np.add.outer(np.arange(n), np.arange(n)) % n

    def is_even(g: tuple[int, ...]) -> bool:
        return sum(a > b for a, b in itertools.combinations(g, 2)) % 2 == 0

    elements = np.array([g for g in itertools.permutations(range(n)) if kind == "S" or is_even(g)])
    places = n ** np.arange(n)[::-1]  # As numbers in base n, the elements are in rising order.
    return np.searchsorted(elements @ places, elements[:, elements] @ places).T


@TASKS.register
class GroupProduct(Task):
    """Each prefix product of a word of `size` group elements; the first element acts first."""

    class Options(Task.Options):
        task_group: str = option("S4", "The group: S2 to S6, A3 to A6, or Z2 to Z2048.")

    config: Options

    @property
    def _table(self) -> np.ndarray:
        group = _parse(self.config.task_group)
        assert group is not None
        return _products(*group)

    def vocabulary(self) -> list[str]:
        return [str(token) for token in range(len(self._table))]

    def example(self, rng: np.random.Generator, size: int) -> Example:
        table = self._table
        word = rng.integers(len(table), size=size).tolist()
        return word, list(itertools.accumulate(word, lambda product, g: table[product, g]))

    @classmethod
    def config_problems(cls, config: Options, size: int) -> Iterator[str]:
        if not _parse(config.task_group):
            yield f"data.task_group={config.task_group} is not S2 to S6, A3 to A6, or Z2 to Z2048."
