"""Training batches, from Grain. They follow from the seed and the step alone."""

from collections.abc import Sequence

import grain
import jax
import numpy as np

from ..config import Config
from .dataset import AnySplit, Mixture
from .examples import Batch, Generated
from .splits import Split
from .windows import evaluation_windows, example_windows, gather, pack, packed_row

_PREFETCHED = 32  # Batches, which is several dispatches.


def epoch(split: Split, length: int, packed: bool = False) -> grain.MapDataset[np.ndarray]:
    """For each row of one pass over a split, its windows."""
    if split.examples is None:
        starts = grain.MapDataset.range((len(split.tokens) - 1) // length)
        return starts.map(lambda i: i * length + np.array([[0, 1, length + 1]]))
    if packed or split.scored is not None:
        windows = evaluation_windows(split, length)
        ends = pack(windows, length) if packed else np.arange(len(windows) + 1)
        return grain.MapDataset.range(len(ends) - 1).map(lambda i: windows[ends[i] : ends[i + 1]])
    examples = split.examples

    def first_window(i: int) -> np.ndarray:
        return np.concatenate([example_windows(examples[i], length), np.zeros((1, 3), int)])[:1]

    return grain.MapDataset.range(len(examples)).map(first_window)


def _rows(split: Split | Mixture, config: Config) -> grain.MapDataset[Batch]:
    """An endless shuffled stream of batches of one row."""
    if isinstance(split, Mixture):
        streams = [_rows(part, config) for part in split.parts.values()]
        return grain.MapDataset.mix(streams, list(split.weights.values()))
    length, packed = config.data.seq_len, config.data.pack

    def row(windows: np.ndarray) -> Batch:
        if packed:
            return packed_row(split, windows, length)
        return Batch.of_next_tokens(*gather(split.tokens, windows, length, split.scored))

    return epoch(split, length, packed).shuffle(config.seed).repeat().map(row)


class TrainingBatches:
    """Row r of step s is item (s-1)·batch + r of one stream, or a task's example of that seed.

    So there is no iterator state to save, and any number of hosts reads the same batches.
    """

    def __init__(self, split: AnySplit, config: Config) -> None:
        self._config = config
        self._source = split if isinstance(split, Generated) else _rows(split, config)

    def read(self, step: int, rows: Sequence[int] | None = None) -> Batch:
        """A step's batch, or some of its rows."""
        config, size = self._config, self._config.train.batch_size
        rows = rows or range(size)
        if isinstance(self._source, Generated):
            steps, length = config.train.steps, config.data.seq_len
            return self._source.training(config.seed, step, steps, rows, length)
        found = [self._source[(step - 1) * size + row] for row in rows]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *found)

    def stream(self, start: int, rows: Sequence[int]) -> grain.DatasetIterator[Batch]:
        """The batches after step `start`, which a thread reads ahead."""
        last = max(self._config.train.steps, start + 1)  # Grain needs at least one.
        batches = grain.MapDataset.range(start + 1, last + 1).map(lambda s: self.read(s, rows))
        return iter(batches.to_iter_dataset(grain.ReadOptions(1, _PREFETCHED)))
