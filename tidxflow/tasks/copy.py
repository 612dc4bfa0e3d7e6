"""Copying bits (Fan et al. 2024)."""

import numpy as np

from .base import TASKS, UNSCORED, Example, Task

_END, _PLACEHOLDER = 2, 3


@TASKS.register
class Copy(Task):
    """`size` bits again, from the end of the query on. The answer is never fed back."""

    def vocabulary(self) -> list[str]:
        return ["0", "1", ">", "#"]

    def answer(self, bits: list[int]) -> list[int]:
        return bits

    def example(self, rng: np.random.Generator, size: int) -> Example:
        bits = rng.integers(2, size=size).tolist()
        answer = self.answer(bits)
        inputs = [*bits, _END, *[_PLACEHOLDER] * len(answer)]
        return inputs, [*[UNSCORED] * size, *answer, _PLACEHOLDER]
