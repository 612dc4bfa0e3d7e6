"""The loops of each training step, and the combinations of loop keys that make no sense."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..models import SOURCES
from .build import build_spec
from .schema import Config

_STREAM = 2**31  # Apart from the seeds of a task's rows.


class Draw(NamedTuple):
    """Of one step."""

    loops: np.ndarray  # The most of any row.
    by_row: np.ndarray
    shortcut_loops: np.ndarray
    shortcut_bounds: np.ndarray  # The times between the shortcut's loops; then 1s.


@dataclass(frozen=True)
class LoopSampler:
    """A draw follows from the seed and the step alone, so a resumed run repeats it."""

    config: Config

    @property
    def is_fixed(self) -> bool:
        return self.config.train.loop_sampling == "fixed"

    @property
    def most(self) -> int:
        train, loops = self.config.train, self.config.model.loops
        if train.loop_sampling == "length":
            return max(self.config.data.task_length + train.extra_loops, train.min_loops)
        return train.max_loops or (4 * loops + 8 if train.loop_sampling == "poisson" else loops)

    def _counts(self, rng: np.random.Generator, count: int, size: int) -> np.ndarray:
        train, loops = self.config.train, self.config.model.loops
        if train.loop_sampling == "uniform":
            return rng.integers(train.min_loops, self.most + 1, count)
        if train.loop_sampling == "length":
            return size + rng.integers(train.extra_loops + 1, size=count)
        if spread := train.loop_spread:  # Huginn's, with a mean of `loops`.
            return 1 + rng.poisson((loops - 1) * rng.lognormal(-(spread**2) / 2, spread, count))
        return np.full(count, loops) if self.is_fixed else rng.poisson(loops, count)

    def _shortcut(self, rng: np.random.Generator) -> list[int]:
        """LoopFormer's: a step is uniform over the sizes that leave a unit for each later one."""
        units, bounds = self.config.model.loops, [0]
        for later in reversed(range(1, rng.integers(1, units))):
            bounds.append(int(rng.integers(bounds[-1] + 1, units - later + 1)))
        return [*bounds, units]

    def draw(self, step: int, size: int = 0) -> Draw:
        """`size` is that of a task's examples at this step."""
        train, units = self.config.train, self.config.model.loops
        rng = np.random.default_rng((self.config.seed, step, _STREAM))
        counts = self._counts(rng, train.batch_size if train.loops_by_row else 1, size)
        counts = counts.clip(train.min_loops, self.most).astype(np.int32)
        bounds = self._shortcut(rng) if train.shortcut_weight else [0]
        padded = np.pad(bounds, (0, units + 1 - len(bounds)), constant_values=units) / units
        return Draw(counts.max(), counts, np.int32(len(bounds) - 1), padded.astype("f4"))  # type: ignore[arg-type]


def problems(config: Config) -> Iterator[str]:
    m, train, core = config.model, config.train, build_spec(config.model).core
    source, has_depth = core.block.source.part, core.rule.part.has_fixed_depth
    if m.unshared_ends and (m.sharing == "none" or not has_depth or m.depth < 3):
        yield "model.unshared_ends needs shared weights and a fixed model.depth of 3 or more."
    if m.unshared_ends and m.ends != (1, 1):
        yield "model.unshared_ends is one layer at each end: drop it, or model.prelude and coda."
    if has_depth and m.depth != m.depth_with(m.loops):
        yield (
            f"model.depth={m.depth} is not {sum(m.ends)} unshared layers plus whole loops of "
            f"{m.core_blocks}. Set model.loops, or a depth such as {m.depth_with(m.loops)} or "
            f"{m.depth_with(m.loops + 1)}."
        )
    varying = {
        "train.loop_sampling": train.loop_sampling != "fixed",
        "train.shortcut_weight": train.shortcut_weight,
    }
    shortened = varying | {"train.backprop_loops": train.backprop_loops}
    looping = shortened | {
        "model.core_blocks": m.core_blocks > 1,
        "model.inject": m.inject != "none",
        "model.loop_norm": m.loop_norm,
        "model.step_conditioning": m.step_conditioning,
        "model.exit_gate": m.exit_gate,
    }
    for key in (key for key, is_set in looping.items() if is_set and not has_depth):
        yield f"{key} needs loops, and model.step={m.step} has none."
    if not source.accepts_any_t or m.lora_rank:
        for key in (key for key, is_set in varying.items() if is_set):
            yield (
                f"{key} needs weights for any number of loops: no LoRA, and "
                f"{SOURCES.naming(lambda source: source.accepts_any_t)}."
            )
    for key in (key for key, is_set in shortened.items() if is_set and m.exit_gate):
        yield f"model.exit_gate trains on every loop of a fixed number: drop {key}."
    if train.loop_sampling == "length" and not config.data.is_task:
        yield "train.loop_sampling=length needs a generated task, such as data.name=group_product."
    if train.min_loops > (most := LoopSampler(config).most):
        yield f"train.min_loops={train.min_loops} is above the most that are drawn, {most}."
    is_autonomous = source.is_constant and m.step == "residual" and not m.step_conditioning
    if train.loops_by_row and not is_autonomous:
        yield (
            "train.loops_by_row needs loops that are all alike: model.sharing=shared, "
            "model.step=residual and no model.step_conditioning."
        )
    if train.shortcut_weight and (m.loops < 2 or m.step != "residual"):
        yield "train.shortcut_weight needs model.step=residual and at least two loops."
