"""The loops that each step of a run takes, and the FLOPs that they cost."""

import functools

import numpy as np

from ..config import Config, build_task
from ..config.loops import Draw, LoopSampler
from ..data import Generated
from ..models import LanguageModel
from ..models.context import Loops

_COUNTED_STEPS = 10_000  # A longer run's mean is over so many, evenly spread.


class Draws:
    def __init__(self, config: Config) -> None:
        self._config, self._sampler = config, LoopSampler(config)
        self._task = None
        if config.train.loop_sampling == "length":
            self._task = Generated(build_task(config.data), "train", config.data.task_length)

    def at(self, step: int) -> Draw | None:
        """None if all steps are alike."""
        config = self._config
        if self._sampler.is_fixed and not config.train.shortcut_weight:
            return None
        size = self._task.size_at(config.seed, step, config.train.steps) if self._task else 0
        return self._sampler.draw(step, size)

    def flops_per_step(self, model: LanguageModel, teacher: LanguageModel | None = None) -> int:
        """The mean over the run's own draws, with the teacher's forward pass."""
        train, loops = self._config.train, model.spec.core.loops
        shape = train.batch_size, self._config.data.seq_len
        forward = teacher.training_flops(*shape) // 3 if teacher else 0

        @functools.cache
        def of_pass(count: int) -> int:
            return count and model.training_flops(*shape, Loops(count, count, train.backprop_loops))

        if self.at(1) is None:
            coda = model.segments.get("exit")
            read_out = model.head_flops(*shape) + (coda.training_flops(*shape) if coda else 0)
            return forward + of_pass(loops) + model.spec.exit_gate * (loops - 1) * read_out
        steps = np.linspace(1, train.steps, min(train.steps, _COUNTED_STEPS)).round().astype(int)
        draws = filter(None, map(self.at, steps.tolist()))
        total = sum(of_pass(int(d.loops)) + of_pass(int(d.shortcut_loops)) for d in draws)
        return forward + total // len(steps)
