"""A study's runs: which there are, which are done, and how one is started and recorded."""

import dataclasses
import hashlib
import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path

from ..aliases import Settings
from ..config import Config
from ..config.schema import FIELDS, REVISED, checked
from ..errors import UserError
from ..options import about
from ..workdir import Workdir
from .definition import Study, Variant
from .rows import RUNS_FILE, SEARCH_FILE, Row, describe_run, read_runs, store

log = logging.getLogger(__name__)
COMMAND = [sys.executable, "-m", "tidxflow"]


@dataclass(frozen=True)
class Task:
    """One run: a reported one, or with a `factor` a trial of the learning-rate search."""

    study: Study
    root: Path
    variant: Variant
    seed: int
    factor: float | None = None
    has_old_defaults: bool = False  # Its study began before a default was revised.

    def __str__(self) -> str:
        return f"{self.variant.name}, " + (
            f"search ×{self.factor:g}" if self.factor else f"seed {self.seed}"
        )

    @property
    def phase(self) -> int:
        """A task needs only tasks of earlier phases."""
        return 0 if self.factor else 2 if self.variant.init_from else 1

    @property
    def workdir(self) -> Path:
        if self.factor:
            return self.root / "search" / self.variant.folder / f"rate_x{self.factor:g}"
        return self.root / self.variant.folder / f"seed_{self.seed}"

    @property
    def table(self) -> Path:
        return self.root / (SEARCH_FILE if self.factor else RUNS_FILE)

    @property
    def kept_defaults(self) -> Settings:
        keys = (
            key for key in REVISED if self.has_old_defaults and key not in self.variant.settings
        )
        return {key: FIELDS[key].default for key in keys}

    @property
    def fingerprint(self) -> str:
        """Changes with any setting that the result depends on. New keys at their default do not."""
        source = {"train.init_from": self.variant.init_from} if self.variant.init_from else {}
        flat, blank = self.variant.config(source | self.kept_defaults).flat(), Config().flat()
        kept = ("data.", "train.steps", "train.init_from")
        decisive = {k for k in flat if k.startswith(kept) or not about(FIELDS[k]).may_change}
        decisive -= {"model.loops"}  # It follows from the depth.
        content = [
            {k: flat[k] for k in decisive if flat[k] != blank[k]},
            [] if self.factor else self.study.search,
        ]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]

    def row(self) -> Row | None:
        key = (self.variant.name, self.seed, self.factor)
        return next(
            (
                r
                for r in read_runs(self.table)
                if (r["variant"], r["seed"], r.get("search_factor")) == key
            ),
            None,
        )

    def is_done(self) -> bool:
        """A failed run is tried again; a diverged one would only diverge again."""
        row = self.row()
        if row is None or row["status"] == "failed":
            return False
        if row.get("config_fingerprint") != self.fingerprint:
            raise UserError(
                f"{self} in {self.table} had other settings. "
                "Rename the variant, or use another --workdir."
            )
        return True

    def _learning_rate(self) -> float:
        if self.factor:
            return self.factor * self.variant.config({}).optimizer.learning_rate
        trials = [
            Task(self.study, self.root, self.variant, self.study.search_seed, f).row()
            for f in self.study.search
        ]
        sound = [row for row in trials if row and row["status"] == "ok"]
        if not sound or any(row is None or row["status"] == "failed" for row in trials):
            raise UserError("its learning-rate search is not complete, or every trial diverged")
        best = min(sound, key=lambda row: row["loss"])
        if (
            best["search_factor"] in (min(self.study.search), max(self.study.search))
            and self.seed == self.study.seeds[0]
        ):
            log.warning(
                "The best learning rate of %s is at the edge of the search.", self.variant.name
            )
        return best["learning_rate"]

    def command(self) -> list[str]:
        settings: Settings = self.variant.settings | self.kept_defaults | {"seed": self.seed}
        if self.study.search:
            settings["optimizer.learning_rate"] = self._learning_rate()
        if self.variant.init_from:
            source = Task(
                self.study, self.root, self.study.variants[self.variant.init_from], self.seed
            )
            if not Workdir(source.workdir).summary():
                raise UserError(f"it starts from {source}, which has not finished")
            settings["train.init_from"] = source.workdir
        flags = [f"--config.{key}={checked(key, value)}" for key, value in settings.items()]
        return [*COMMAND, f"--config={self.variant.spec}", f"--workdir={self.workdir}", *flags]

    def record(self, status: str, error: str | None, cores: int) -> Row:
        row = describe_run(Workdir(self.workdir), self.variant.name, self.seed, status)
        row |= {
            "group": self.variant.group,
            "order": list(self.study.variants).index(self.variant.name),
        }
        row |= {"config_fingerprint": self.fingerprint, "cores": cores}
        row |= {
            key: value for key, value in (("search_factor", self.factor), ("error", error)) if value
        }
        store(self.table, row)
        return row


def list_tasks(study: Study, root: Path) -> list[Task]:
    """Seed by seed, so that a study that is cut short has every variant equally often."""
    variants = study.variants.values()
    tasks = [
        Task(study, root, v, study.search_seed, factor) for v in variants for factor in study.search
    ]
    tasks += [Task(study, root, v, seed) for seed in study.seeds for v in variants]
    firsts = [task for task in tasks if task.seed == study.seeds[0] or task.factor]
    stored = {
        row.get("config_fingerprint")
        for name in (RUNS_FILE, SEARCH_FILE)
        for row in read_runs(root / name)
    }
    # All its variants must go on alike, or they could not be compared.
    is_old = any(
        task.fingerprint not in stored
        and dataclasses.replace(task, has_old_defaults=True).fingerprint in stored
        for task in firsts
    )
    tasks = [dataclasses.replace(task, has_old_defaults=is_old) for task in tasks]
    return sorted(tasks, key=lambda task: task.phase)
