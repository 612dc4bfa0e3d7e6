"""A study file: what to run. docs/studies.md describes its keys."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..aliases import JsonObject, Location, Settings
from ..config import get_config
from ..config.schema import checked, flatten
from ..errors import UserError, unknown
from ..workdir.storage import as_path
from . import search
from .evaluations import read_evaluations
from .matching import DECIDES, matched
from .rows import METRICS, RUNS_FILE, SEARCH_FILE, stored_rows
from .variant import Variant, folder_of

log = logging.getLogger(__name__)
SEEDS = (42, 123, 456, 789, 1011)
_KINDS: dict[str, tuple[Any, str]] = {
    "dict": (Mapping, "a dict"),
    "list": (list | tuple | range, "a list"),
    "grid": (Mapping | list | tuple | range, "a list of factors, or a dict of lists"),
    "text": (str, "text"),
    "name": (str | None, "text"),
}
_SHARED = {"search": "grid", "evaluations": "dict"}
_STUDY = _SHARED | {"seeds": "list", "presets": "text", "metric": "text", "formerly": "text"}
_STUDY |= dict.fromkeys(("variants", "settings", "search_settings", "fit"), "dict")
_VARIANT = _SHARED | {"config": "text", "group": "name", "init_from": "name", "match": "dict"}


@dataclass(frozen=True)
class Study:
    spec: str
    overrides: Settings
    variants: dict[str, Variant]
    seeds: tuple[int, ...]
    in_trials: dict[str, Variant]  # The same variants, under `search_settings`.
    metric: str = "loss"
    held_out: tuple[str, ...] | None = None  # From the scaling fit, if there is one.

    @property
    def search_seed(self) -> int:
        return min(set(range(len(self.seeds) + 1)) - set(self.seeds))


def _check_kinds(given: Mapping[Any, Any], kinds: dict[str, str], place: str) -> None:
    for key, value in given.items():
        if not isinstance(key, str):
            raise UserError(f"{place}: the key {key!r} must be text.")
        if key in kinds and not isinstance(value, _KINDS[kinds[key]][0]):
            raise UserError(f'{place}: "{key}" must be {_KINDS[kinds[key]][1]}, not {value!r}.')
        if key in kinds and isinstance(value, Mapping):
            _check_kinds(value, {}, f'{place}, "{key}"')


def _read(spec: str) -> JsonObject:
    file, _, preset = spec.partition(":")
    if preset not in ("", "cpu"):
        raise unknown("study preset", preset, ["cpu"])
    found = get_config(file, "studies")
    study = found.to_dict() if hasattr(found, "to_dict") else found
    if not isinstance(study, dict) or not study.get("variants"):
        raise UserError(f'{file} is not a study: get_config() must return a dict with "variants".')
    _check_kinds(study, _STUDY | {"cpu": "dict"}, file)
    cpu = dict(study.get("cpu", {}))
    _check_kinds(cpu, _STUDY, f'{file}, "cpu"')
    for key in (key for key in (*study, *cpu) if key not in (*_STUDY, "cpu")):
        raise unknown("study key", key, (*_STUDY, "cpu"))
    if preset:
        study = study | cpu | {"settings": {**study.get("settings", {}), **cpu.get("settings", {})}}
    if not study["variants"]:
        raise UserError(f'{spec} has no "variants".')
    return study


def _variant(name: str, own: JsonObject, study: JsonObject, overrides: Settings) -> Variant:
    file, _, presets = own["config"].partition(":")
    keys = {key: value for key, value in own.items() if key not in _VARIANT}
    settings = flatten(study.get("settings", {})) | flatten(keys) | overrides
    if "seed" in settings:
        raise UserError('A study takes its seeds from "seeds" in its file, not from the key seed.')
    if settings.get("data.path") or settings.get("data.mix"):
        settings.pop("data.name", None)
    spec = f"{file}:{study.get('presets', '')},{presets}"
    grid = search.read_grid((study | own).get("search", ()))
    evaluations = read_evaluations((study | own).get("evaluations", {}))
    return Variant(name, spec, settings, own.get("group"), own.get("init_from"), grid, evaluations)


def _match(variant: Variant, own: JsonObject, earlier: dict[str, Variant]) -> Variant:
    to, on = own["match"].get("to"), own["match"].get("on")
    on = list(on) if isinstance(on, list | tuple) else [on]
    if set(own["match"]) != {"to", "on"} or not on or any(x not in list(DECIDES) for x in on):
        raise UserError(
            f'Variant {variant.name!r}: "match" must be like {{"to": "tis", "on": "parameters"}}, '
            'or on "flops", or on a list of both.'
        )
    if to not in list(earlier):
        raise UserError(f"Variant {variant.name!r} must match an earlier one, not {to!r}.")
    for key in (DECIDES[x] for x in on if DECIDES[x] in (*own, *variant.grid)):
        raise UserError(f'Variant {variant.name!r}: "match" sets {key}, so drop that key.')
    return matched(variant, earlier[to], on)


def _variants(study: JsonObject, overrides: Settings) -> dict[str, Variant]:
    variants: dict[str, Variant] = {}
    for name, given in study["variants"].items():
        own = {"config": given} if isinstance(given, str) else given
        if not isinstance(own, Mapping) or "config" not in own:
            raise UserError(f'Variant {name!r} needs a "config", such as "tis" or "tim:small".')
        _check_kinds(own, _VARIANT, f"Variant {name!r}")
        variant = _variant(name, dict(own), study, overrides)
        if variant.init_from and (
            variant.init_from not in variants or variants[variant.init_from].init_from
        ):
            raise UserError(f"Variant {name!r} must start from an earlier one that starts afresh.")
        variants[name] = _match(variant, dict(own), variants) if "match" in own else variant
        for point in ({}, *search.points(variant.grid)):
            variants[name].config(search.settings_at(variants[name], point))
    return variants


def _check_search(variants: dict[str, Variant], small: Settings) -> None:
    trials = {name: len(search.points(v.grid)) for name, v in variants.items()}
    if len(set(trials.values())) > 1:
        counts = ", ".join(f"{name!r} has {count}" for name, count in trials.items())
        raise UserError(f"Every variant must have as many trials: {counts}.")
    if any(trials.values()) and any(variant.init_from for variant in variants.values()):
        raise UserError('A study cannot have both "search" and variants with "init_from".')
    for key in (key for variant in variants.values() for key in variant.grid if key in small):
        raise UserError(f'{key} is in both "search" and "search_settings".')


def _held_out(fit: JsonObject, variants: dict[str, Variant]) -> tuple[str, ...]:
    _check_kinds(fit, {"held_out": "list"}, '"fit"')
    for key in fit.keys() - {"held_out"}:
        raise unknown("key of fit", key, ["held_out"])
    for name in (name for name in fit.get("held_out", ()) if name not in list(variants)):
        raise unknown("variant", str(name), variants)
    if any(variant.config({}).train.init_from for variant in variants.values()):
        raise UserError('"fit" is for runs that start afresh, not from another.')
    return tuple(fit.get("held_out", ()))


def _begun(study: JsonObject, root: Path) -> set[tuple[str, str]]:
    """Which of its variants have runs in `root`, and which have trials."""
    levels = (study, *study["variants"].values())
    has_search = any(isinstance(level, Mapping) and level.get("search") for level in levels)
    places = {RUNS_FILE: root} | ({SEARCH_FILE: root / "search"} if has_search else {})
    found = set()
    for table, place in places.items():
        with_rows = {name for name, *_ in stored_rows(root / table)}
        names = study["variants"]
        found |= {(table, n) for n in names if n in with_rows or (place / folder_of(n)).exists()}
    return found


def continued(spec: str, workdir: Location) -> str:
    """`spec`, or the study that had its name when the workdir began."""
    study, root = _read(spec), Path(as_path(workdir))
    if "formerly" not in study:
        return spec
    former = study["formerly"] + "".join(spec.partition(":")[1:])
    if (begun := _begun(_read(former), root)) and _begun(study, root) <= begun:
        log.info("This workdir began as the study that is now %s, and goes on as that.", former)
        return former
    return spec


def load_study(spec: str, overrides: Settings) -> Study:
    study = _read(spec)
    seeds = tuple(checked("seed", seed) for seed in study.get("seeds", SEEDS))
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError('"seeds" needs at least one seed, and may not repeat.')
    if (metric := study.get("metric", "loss")) not in METRICS:
        raise unknown("metric", metric, METRICS)
    variants, small = _variants(study, overrides), flatten(study.get("search_settings", {}))
    _check_search(variants, small)
    is_smaller = small and any(variant.grid for variant in variants.values())
    in_trials = _variants(study, overrides | small) if is_smaller else variants
    held_out = _held_out(study["fit"], variants) if "fit" in study else None
    return Study(spec, overrides, variants, seeds, in_trials, metric, held_out)
