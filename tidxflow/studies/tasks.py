"""A study's runs: which there are, which are done, and how one is started and recorded."""

import dataclasses
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

from ..aliases import Settings
from ..config import Config
from ..config.schema import checked
from ..errors import UserError
from ..migrations.recipe import DEFAULTS_VERSION
from ..migrations.study import PlannedRun, pinned_settings, recorded_settings, with_one_byte_count
from ..workdir import Workdir
from ..workdir.storage import as_path, to_json, writable, write_whole
from . import search
from .definition import Study
from .evaluations import COMMAND
from .rows import (
    RATE,
    RUNS_FILE,
    SEARCH_FILE,
    Point,
    Row,
    describe_run,
    point_of,
    run_key,
    store,
    stored_rows,
)
from .settings import decisive_settings, differences, digest, shareable
from .variant import Variant

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """One run of a study: a reported run, or, if it has a `point`, a trial of the search."""

    study: Study
    root: Path
    variant: Variant
    seed: int
    point: Point = dataclasses.field(default_factory=dict)
    # Values that the study began with, which take the place of today's defaults.
    pinned: Settings = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        if self.point:
            return f"{self.variant.name}, search {search.label(self.point).removeprefix('rate ')}"
        return f"{self.variant.name}, seed {self.seed}"

    @property
    def phase(self) -> int:
        """Trials come first, and fine-tuning runs last. A task needs only earlier phases."""
        if self.point:
            return 0
        return 2 if self.variant.init_from else 1

    @property
    def workdir(self) -> Path:
        """The run's own folder."""
        if not self.point:
            return self.root / self.variant.folder / f"seed_{self.seed}"
        parts = []
        if RATE in self.point:
            parts.append(f"rate_x{self.point[RATE]:g}")
        if other_values := search.without_rate(self.point):
            parts.append(digest(other_values))
        return self.root / "search" / self.variant.folder / "_".join(parts)

    @property
    def table(self) -> Path:
        """The file that holds its row."""
        return self.root / (SEARCH_FILE if self.point else RUNS_FILE)

    def _with_pinned(self, settings: Settings) -> Settings:
        """Adds the pinned values that this run uses and the study file leaves open."""
        if not self.pinned:
            return settings
        used = decisive_settings(self.variant.config(settings))
        chosen = {*self.variant.settings, *self.variant.grid}
        applicable = used.keys() - chosen
        return {key: value for key, value in self.pinned.items() if key in applicable} | settings

    @property
    def config(self) -> Config:
        """Its config, without the seed, a trial's rate factor and the search's choice."""
        return self.variant.config(self._with_pinned(search.without_rate(self.point)))

    def plan(self) -> PlannedRun:
        """Returns what its stored row is compared with."""
        factors = () if self.point else self.variant.grid.get(RATE, ())
        trials = [self._trial({RATE: factor}).row() for factor in factors]
        return PlannedRun(
            settings=decisive_settings(self.config),
            rate_factors=factors,
            trials=[row for row in trials if row],
            stored_config=self._stored_config,
        )

    def row(self) -> Row | None:
        """Returns its stored row, whatever the status."""
        return stored_rows(self.table).get(run_key(self.variant.name, self.seed, self.point))

    def result(self) -> Row | None:
        """Returns its final row. A failed run is retried, but a diverged one is not."""
        row = self.row()
        return row if row and row["status"] in ("ok", "diverged") else None

    def _trial(self, point: Point) -> "Task":
        variant = self.study.trial_variants[self.variant.name]
        return dataclasses.replace(self, variant=variant, seed=self.study.search_seed, point=point)

    def choice(self) -> Point | None:
        """Returns the best point of its variant's search, which is empty if there is no search.

        None means that the search is incomplete, or that every trial diverged.
        """
        if self.point or not self.variant.grid:
            return {}
        trials = [self._trial(point).result() for point in search.points(self.variant.grid)]
        successful = [row for row in trials if row and row["status"] == "ok"]
        if not successful or None in trials:
            return None
        return point_of(search.best(with_one_byte_count(successful), self.study.metric))

    def _stored_config(self) -> Config | None:
        try:
            return Workdir(self.workdir).record().config
        except UserError:  # It is on another machine, or `train` will report the damage.
            return None

    def _check_settings(self, row: Row) -> None:
        """Raises an error if the stored run is not the one that the study file describes."""
        planned = self.plan()
        recorded = recorded_settings(row, planned)
        changes = differences(recorded, planned.settings) if recorded is not None else []
        if row.get("search_choice") and not self.variant.grid:
            changes.append("search: used in the run, absent now")
        if recorded is None or changes:
            details = "".join(f"\n  {change}" for change in changes)
            raise UserError(
                f"{self} in {self.table} had other settings{':' if changes else '.'}{details}\n"
                "Rename the variant, or use another --workdir."
            )

    def _used_choice(self, row: Row, choice: Point) -> bool:
        then = search.without_rate(row.get("search_choice", {}))
        then[search.LEARNING_RATE] = row["learning_rate"]
        now = search.settings_at(self.variant, choice)
        return self.variant.config(then) == self.variant.config(now)

    def is_done(self) -> bool:
        """Whether it has a final row, made with the search's present choice."""
        row = self.result()
        if row is None:
            return False
        self._check_settings(row)
        choice = self.choice()
        if choice is None:
            return False
        return not choice or self._used_choice(row, choice)

    def _overrides(self) -> Settings:
        """The settings that the search and the pinned values add to the variant's."""
        choice = self.choice()
        if choice is None:
            raise UserError("its search is not complete, or every trial diverged")
        if self.seed == self.study.seeds[0]:
            search.warn_of_edge(self.variant.name, search.at_edge(choice, self.variant.grid))
        return self._with_pinned(search.settings_at(self.variant, self.point or choice))

    def _set_aside_if_superseded(self, overrides: Settings) -> None:
        """Moves away a run, with its row, for which a wider grid has found other settings."""
        row = self.result()
        stored = self._stored_config()
        wanted = self.variant.config(overrides).flat()
        searched_keys = (*search.without_rate(dict(self.variant.grid)), search.LEARNING_RATE)
        is_outdated = stored is not None and any(
            stored.flat()[key] != wanted[key] for key in searched_keys
        )
        if not (is_outdated or row):
            return
        candidates = (Path(f"{self.workdir}_superseded_{n}") for n in itertools.count(1))
        target = writable(self.root, next(path for path in candidates if not path.exists()))
        if self.workdir.exists():
            self.workdir.rename(target)
        write_whole(as_path(target / "row.json"), to_json(row))
        self._store(describe_run(None, self.variant.name, self.seed, "unfinished"))
        log.info("%s: the search's choice has changed. The earlier run is in %s.", self, target)

    def _kept_defaults(self, overrides: Settings) -> Settings:
        kept = self.variant.kept_defaults(overrides)
        if not self.config.train.init_from:
            return kept
        # The source decides the architecture.
        return {key: value for key, value in kept.items() if not key.startswith("model.")}

    def begin(self) -> list[str]:
        """Makes way for the run, and returns the command that trains it."""
        overrides = self._overrides()
        if self.variant.grid and not self.point:
            self._set_aside_if_superseded(overrides)
        if self.variant.keeps_format_1_recipe and not self.row():
            # Resuming upgrades the workdir, so only a row can go on showing how the study began.
            self.record("unfinished", None, cores=0)
        settings = self._kept_defaults(overrides) | self.variant.settings | overrides
        settings["seed"] = self.seed
        if self.variant.init_from:
            source_variant = self.study.variants[self.variant.init_from]
            source = Task(self.study, self.root, source_variant, self.seed)
            if not Workdir(source.workdir).summary():
                raise UserError(f"it starts from {source}, which has not finished")
            settings["train.init_from"] = source.workdir
        flags = [f"--config.{key}={checked(key, value)}" for key, value in settings.items()]
        return [*COMMAND, f"--config={self.variant.spec}", f"--workdir={self.workdir}", *flags]

    def _store(self, row: Row) -> Row:
        settings = shareable(decisive_settings(self.config))
        row = row | {"config_fingerprint": digest(settings), "settings": settings}
        if self.pinned:
            row["pinned_settings"] = self.pinned
        if self.variant.keeps_format_1_recipe:
            row[DEFAULTS_VERSION] = 1
        store(self.table, row)
        return row

    def record(self, status: str, error: str | None, cores: int) -> Row:
        """Stores the row of a run that has ended, and returns it."""
        name = self.variant.name
        try:
            row = describe_run(Workdir(self.workdir), name, self.seed, status, trusted=True)
        except UserError as damage:
            row = describe_run(None, name, self.seed, "failed")
            error = str(damage).replace(str(self.root), ".")
        row["group"] = self.variant.group
        row["order"] = list(self.study.variants).index(name)
        row["cores"] = cores
        optional = {
            "search_factor": self.point.get(RATE),
            "search_values": search.without_rate(self.point),
            "search_choice": self.choice(),
            "error": error,
        }
        row |= {key: value for key, value in optional.items() if value}
        return self._store(row)


def list_tasks(study: Study, root: Path) -> list[Task]:
    """Returns the tasks in the order in which they run.

    Runs go seed by seed, so that a study that is cut short has every variant equally often.
    """
    tasks = [
        Task(study, root, variant, study.search_seed, point)
        for variant in study.trial_variants.values()
        for point in search.points(variant.grid)
    ]
    for seed in study.seeds:
        tasks += [Task(study, root, variant, seed) for variant in study.variants.values()]
    # All variants share these, or they could not be compared.
    pinned = pinned_settings((row, task.plan()) for task in tasks if (row := task.row()))
    tasks = [dataclasses.replace(task, pinned=pinned) for task in tasks]
    return sorted(tasks, key=lambda task: task.phase)
