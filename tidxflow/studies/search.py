"""A variant's grid of settings, and the choice among its trials."""

import itertools
import json
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..aliases import JsonObject, Settings
from ..config.schema import checked
from ..errors import UserError
from .rows import HIGHER_IS_BETTER, RATE, Point, Row, point_of
from .variant import Variant

log = logging.getLogger(__name__)
Grid = dict[str, tuple[Any, ...]]
LEARNING_RATE = "optimizer.learning_rate"
_MOST_TRIALS = 10_000
# These decide what a loss is of, so their trials could not be compared.
_NOT_TUNED = ("seed", "data.name", "data.path", "data.mix", "data.tokenizer", "data.vocab_size")


def read_grid(given: Sequence[float] | Mapping[str, Any]) -> Grid:
    """A bare list holds factors on the rate."""
    grid = {}
    for key, values in (given if isinstance(given, Mapping) else {RATE: given}).items():
        if key in _NOT_TUNED:
            raise UserError(f'"search" cannot choose {key}: make a variant for each value.')
        if not isinstance(values, list | tuple | range) or (given and not values):
            raise UserError(f'"search" needs a list of values for {key}, not {values!r}.')
        grid[key] = tuple(checked(LEARNING_RATE if key == RATE else key, x) for x in values)
        if len(set(grid[key])) < len(values):
            raise UserError(f'"search" repeats a value of {key}.')
    if {RATE, LEARNING_RATE} <= grid.keys():
        raise UserError(f'"search" takes "{RATE}" or {LEARNING_RATE}, not both.')
    if math.prod(map(len, grid.values())) > _MOST_TRIALS:
        raise UserError(f'"search" may have at most {_MOST_TRIALS:,} trials for each variant.')
    return grid if given else {}


def points(grid: Grid) -> list[Point]:
    values = itertools.product(*grid.values()) if grid else ()
    return [dict(zip(grid, own, strict=True)) for own in values]


def without_rate(point: Point) -> Settings:
    return {key: value for key, value in point.items() if key != RATE}


def settings_at(variant: Variant, point: Point) -> Settings:
    """The rate is a factor on the variant's own, so it carries over from another size."""
    settings = without_rate(point)
    if RATE in point:
        own = variant.config(without_rate(point)).optimizer.learning_rate
        settings[LEARNING_RATE] = point[RATE] * own
    return settings


def best(trials: Iterable[Row], metric: str) -> Row:
    """The loss breaks a tie, as between trials that are all exactly right."""
    sign = -1 if metric in HIGHER_IS_BETTER else 1

    def rank(row: Row) -> tuple[float, float]:
        return math.inf if row.get(metric) is None else sign * row[metric], row["loss"]

    return min(trials, key=rank)


def values_tried(trials: Iterable[Row]) -> dict[str, list[Any]]:
    found: dict[str, dict[str, Any]] = {}
    for key, value in (item for row in trials for item in point_of(row).items()):
        found.setdefault(key, {})[json.dumps(value, sort_keys=True)] = value
    return {key: list(values.values()) for key, values in found.items()}


def at_edge(choice: Point, grid: Mapping[str, Sequence[Any]]) -> list[str]:
    """The keys whose best value may lie outside the grid. Nothing lies below zero."""
    return [
        key
        for key, value in choice.items()
        if type(value) in (int, float) and value and value in (min(grid[key]), max(grid[key]))
    ]


def warn_of_edge(variant: str, keys: list[str]) -> None:
    if keys:
        log.warning("The best %s of %s is at the edge of the search.", " and ".join(keys), variant)


def shown(point: Point) -> str:
    return ", ".join(f"rate ×{x:g}" if key == RATE else f"{key}={x}" for key, x in point.items())


def choices(runs: list[Row], trials: list[Row]) -> list[JsonObject]:
    """What each variant's runs were given, and where that lies among its trials."""
    tried: dict[str, dict[str, Row]] = {}
    for row in trials:
        tried.setdefault(row["variant"], {})[shown(point_of(row))] = row
    found = {}
    for run in (run for run in runs if run["variant"] in tried and "learning_rate" in run):
        own = tried[run["variant"]].values()
        # A row of the first release has only its rate.
        by_rate = (point_of(t) for t in own if t.get("learning_rate") == run["learning_rate"])
        choice = run.get("search_choice") or next(by_rate, {})
        grid = values_tried(own)
        edge = at_edge({key: x for key, x in choice.items() if key in grid}, grid)
        entry = {"variant": run["variant"], "trials": len(own), "choice": choice, "at_edge": edge}
        found[run["variant"], shown(choice)] = entry
    return list(found.values())
