"""n-ary addition (Saunshi et al. 2025)."""

import numpy as np

from .base import TASKS, UNSCORED, Example, Task

_SYMBOLS = "0123456789+="


@TASKS.register
class Addition(Task):
    """The sum of `size` numbers of three digits, highest digit first, with no steps between."""

    def vocabulary(self) -> list[str]:
        return list(_SYMBOLS)

    def sizes(self) -> list[int]:
        longest = self.config.task_length
        return sorted({2**n for n in range(1, longest.bit_length())} | {longest})

    def example(self, rng: np.random.Generator, size: int) -> Example:
        numbers = rng.integers(1000, size=size).tolist()
        width = len(str(999 * max(size, self.config.task_length)))
        question, answer = "+".join(f"{n:03}" for n in numbers) + "=", f"{sum(numbers):0{width}}"
        inputs = [_SYMBOLS.index(symbol) for symbol in question + answer[:-1]]
        return inputs, [UNSCORED] * (len(question) - 1) + [int(digit) for digit in answer]
