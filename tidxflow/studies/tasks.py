"""A study's runs: which there are, which are done, and how one is started and recorded."""

import dataclasses
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

from ..aliases import Settings
from ..config import Config
from ..config.schema import FIELDS, REVISED, checked
from ..errors import UserError
from ..workdir import Workdir
from ..workdir.storage import as_path, to_json, write_whole
from . import search
from .definition import Study
from .evaluations import COMMAND
from .rows import (
    RATE,
    RUNS_FILE,
    SEARCH_FILE,
    Point,
    Row,
    decisive_settings,
    describe_run,
    digest,
    point_of,
    run_key,
    store,
    stored_rows,
)
from .variant import Variant

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """One run: a reported one, or with a `point` a trial of the search."""

    study: Study
    root: Path
    variant: Variant
    seed: int
    point: Point = dataclasses.field(default_factory=dict)
    has_old_defaults: bool = False  # Its study began before a default was revised.

    def __str__(self) -> str:
        which = f"search {search.shown(self.point).removeprefix('rate ')}"
        return f"{self.variant.name}, {which if self.point else f'seed {self.seed}'}"

    @property
    def phase(self) -> int:
        """A task needs only tasks of earlier phases."""
        return 0 if self.point else 2 if self.variant.init_from else 1

    @property
    def workdir(self) -> Path:
        if not self.point:
            return self.root / self.variant.folder / f"seed_{self.seed}"
        parts = [f"rate_x{self.point[RATE]:g}"] if RATE in self.point else []
        parts += [digest(others)] if (others := search.without_rate(self.point)) else []
        return self.root / "search" / self.variant.folder / "_".join(parts)

    @property
    def table(self) -> Path:
        return self.root / (SEARCH_FILE if self.point else RUNS_FILE)

    @property
    def kept_defaults(self) -> Settings:
        own = (*self.variant.settings, *self.variant.grid)
        keys = (key for key in REVISED if self.has_old_defaults and key not in own)
        return {key: FIELDS[key].default for key in keys}

    @property
    def config(self) -> Config:
        """Without the seed and the search's choice."""
        return self.variant.config(self.kept_defaults | search.without_rate(self.point))

    @property
    def fingerprint(self) -> str:
        """Changes with any setting that the result depends on. New keys at their default do not."""
        return digest([decisive_settings(self.config), []])

    def first_release_fingerprints(self) -> set[str]:
        """Those had no `model.dtype`, and held the grid, which may have been widened since."""
        settings = decisive_settings(self.config)
        settings.pop("model.dtype", None)
        grid = () if self.point else self.variant.grid.get(RATE, ())
        trials = [self._trial({RATE: factor}).row() for factor in grid]
        earlier = [row["search_factor"] for row in trials if row and "dtype" not in row]
        return {digest([settings, factors]) for factors in (grid, earlier or grid)}

    def row(self) -> Row | None:
        return stored_rows(self.table).get(run_key(self.variant.name, self.seed, self.point))

    def result(self) -> Row | None:
        """A failed run is tried again; a diverged one would only diverge again."""
        row = self.row()
        return row if row and row["status"] in ("ok", "diverged") else None

    def _trial(self, point: Point) -> "Task":
        variant = self.study.in_trials[self.variant.name]
        return dataclasses.replace(self, variant=variant, seed=self.study.search_seed, point=point)

    def choice(self) -> Point | None:
        """Empty with no search. None while it is not complete, or if every trial diverged."""
        if self.point or not self.variant.grid:
            return {}
        trials = [self._trial(point).result() for point in search.points(self.variant.grid)]
        sound = [row for row in trials if row and row["status"] == "ok"]
        if not sound or None in trials:
            return None
        return point_of(search.best(sound, self.study.metric))

    def _stored_config(self) -> Config | None:
        try:
            return Workdir(self.workdir).record().config
        except UserError:  # It is on another machine, or `train` will name the damage.
            return None

    def _had_these_settings(self, row: Row) -> bool:
        if row.get("search_choice") and not self.variant.grid:
            return False
        if "dtype" in row:
            return row.get("config_fingerprint") == self.fingerprint
        stored = self._stored_config()
        return row.get("config_fingerprint") in self.first_release_fingerprints() and (
            stored is None or stored.model.dtype == self.config.model.dtype
        )

    def _followed(self, choice: Point, row: Row) -> bool:
        rate = {search.LEARNING_RATE: row["learning_rate"]}
        then = search.without_rate(row.get("search_choice", {})) | rate
        now = search.settings_at(self.variant, choice)
        return self.variant.config(then) == self.variant.config(now)

    def is_done(self) -> bool:
        if (row := self.result()) is None:
            return False
        if not self._had_these_settings(row):
            raise UserError(
                f"{self} in {self.table} had other settings. "
                "Rename the variant, or use another --workdir."
            )
        choice = self.choice()
        return choice is not None and (not choice or self._followed(choice, row))

    def _settings(self) -> Settings:
        if (choice := self.choice()) is None:
            raise UserError("its search is not complete, or every trial diverged")
        if self.seed == self.study.seeds[0]:
            search.warn_of_edge(self.variant.name, search.at_edge(choice, self.variant.grid))
        return self.kept_defaults | search.settings_at(self.variant, self.point or choice)

    def _set_aside(self, settings: Settings) -> None:
        """Keeps a run that a wider grid has outdated, with its row, beside its successor."""
        row, stored = self.result(), self._stored_config()
        wanted = self.variant.config(settings).flat()
        keys = (*search.without_rate(dict(self.variant.grid)), search.LEARNING_RATE)
        is_outdated = stored is not None and any(stored.flat()[k] != wanted[k] for k in keys)
        if is_outdated or row:
            places = (Path(f"{self.workdir}_superseded_{n}") for n in itertools.count(1))
            place = next(place for place in places if not place.exists())
            if self.workdir.exists():
                self.workdir.rename(place)
            write_whole(as_path(place / "row.json"), to_json(row))
            store(self.table, describe_run(None, self.variant.name, self.seed, "unfinished"))
            log.info("%s: the search's choice has changed. The earlier run is in %s.", self, place)

    def begin(self) -> list[str]:
        """Makes way for the run, and returns its command."""
        settings = self._settings()
        if self.variant.grid and not self.point:
            self._set_aside(settings)
        settings = self.variant.settings | settings | {"seed": self.seed}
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
        name = self.variant.name
        try:
            row = describe_run(Workdir(self.workdir), name, self.seed, status)
        except UserError as damage:
            row = describe_run(None, name, self.seed, "failed")
            error = str(damage).replace(str(self.root), ".")
        row |= {"group": self.variant.group, "order": list(self.study.variants).index(name)}
        row |= {"config_fingerprint": self.fingerprint, "cores": cores}
        optional = {
            "search_factor": self.point.get(RATE),
            "search_values": search.without_rate(self.point),
            "search_choice": self.choice(),
            "error": error,
        }
        row |= {key: value for key, value in optional.items() if value}
        store(self.table, row)
        return row


def list_tasks(study: Study, root: Path) -> list[Task]:
    """Seed by seed, so that a study that is cut short has every variant equally often."""
    tasks = [
        Task(study, root, v, study.search_seed, point)
        for v in study.in_trials.values()
        for point in search.points(v.grid)
    ]
    tasks += [Task(study, root, v, seed) for seed in study.seeds for v in study.variants.values()]
    stored = {
        row.get("config_fingerprint")
        for name in (RUNS_FILE, SEARCH_FILE)
        for row in stored_rows(root / name).values()
    }

    def is_stored(task: Task) -> bool:
        return bool(stored & {task.fingerprint, *task.first_release_fingerprints()})

    # All its variants must go on alike, or they could not be compared.
    is_old = any(
        not is_stored(task) and is_stored(dataclasses.replace(task, has_old_defaults=True))
        for task in tasks
        if task.seed == study.seeds[0] or task.point
    )
    tasks = [dataclasses.replace(task, has_old_defaults=is_old) for task in tasks]
    return sorted(tasks, key=lambda task: task.phase)
