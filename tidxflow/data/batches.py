"""Training batches, from Grain. They follow from the seed and the step alone."""

from collections.abc import Sequence
from typing import NamedTuple

import grain
import numpy as np
from jaxtyping import Bool, Int

from ..config import Config
from .splits import Split
from .windows import example_windows, gather

_PREFETCHED = 32  # Batches, which is several dispatches.


class Batch(NamedTuple):
    """A target belongs to the output at its own position."""

    inputs: Int[np.ndarray, "batch time"]
    targets: Int[np.ndarray, "batch time"]
    scored: Bool[np.ndarray, "batch time"]

    @classmethod
    def of_next_tokens(cls, tokens: np.ndarray, scored: np.ndarray) -> "Batch":
        return cls(tokens[:, :-1], tokens[:, 1:], scored[:, 1:])


class TrainingBatches:
    """Row r of step s is item (s-1)·batch + r of one endless shuffled stream of windows.

    So there is no iterator state to save, and any number of hosts reads the same batches.
    """

    def __init__(self, split: Split, config: Config) -> None:
        self.split, self.length = split, config.data.seq_len
        self.batch_size, self.steps = config.train.batch_size, config.train.steps
        pairs = split.examples is not None
        self.epoch_size = (
            split.stats["examples"] if pairs else (len(split.tokens) - 1) // self.length
        )
        self._stream = (
            grain.MapDataset.range(self.epoch_size).shuffle(config.seed).repeat().map(self._window)
        )

    def _window(self, index: int) -> np.ndarray:
        if self.split.examples is None:
            return index * self.length + np.array([0, 1, self.length + 1])
        windows = example_windows(self.split.examples[index], self.length)
        return windows[0] if len(windows) else np.zeros(3, int)

    def read(self, step: int, rows: Sequence[int] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Returns (tokens, scored) for a step's batch, or for some of its rows."""
        offset = (step - 1) * self.batch_size
        windows = [self._stream[offset + row] for row in rows or range(self.batch_size)]
        return gather(self.split.tokens, np.array(windows), self.length)

    def stream(self, start: int, rows: Sequence[int]) -> grain.DatasetIterator[Batch]:
        """The batches after step `start`, which a thread reads ahead."""
        steps = grain.MapDataset.range(start + 1, self.steps + 2)  # Grain needs at least one.
        batches = steps.map(lambda step: Batch.of_next_tokens(*self.read(step, rows)))
        return iter(batches.to_iter_dataset(grain.ReadOptions(1, _PREFETCHED)))
