"""Reads and checks a study file. docs/studies.md describes its keys."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..aliases import JsonObject, Location, Settings
from ..config import get_config
from ..config.files import shipped_folder
from ..config.schema import checked, flatten
from ..errors import UserError, unknown
from ..migrations.recipe import began_in_format_1
from ..migrations.study import study_to_continue
from ..workdir.storage import as_path
from . import search
from .evaluations import read_evaluations
from .matching import ADJUSTED_KEY, SIZES, matched
from .rows import METRICS, RUNS_FILE, SEARCH_FILE, stored_rows
from .variant import Variant, folder_of

DEFAULT_SEEDS = (42, 123, 456, 789, 1011)

# The Python types that a key takes, and how an error describes them.
Kind = tuple[Any, str]
_DICT: Kind = (Mapping, "a dict")
_LIST: Kind = (list | tuple | range, "a list")
_GRID: Kind = (Mapping | list | tuple | range, "a list of factors, or a dict of lists")
_TEXT: Kind = (str, "text")
_OPTIONAL_TEXT: Kind = (str | None, "text")

_STUDY_KEYS = {
    "variants": _DICT,
    "presets": _TEXT,
    "settings": _DICT,
    "seeds": _LIST,
    "search": _GRID,
    "search_settings": _DICT,
    "evaluations": _DICT,
    "metric": _TEXT,
    "fit": _DICT,
}
_VARIANT_KEYS = {
    "config": _TEXT,
    "group": _OPTIONAL_TEXT,
    "init_from": _OPTIONAL_TEXT,
    "match": _DICT,
    "search": _GRID,
    "evaluations": _DICT,
}


@dataclass(frozen=True)
class Study:
    """A checked study file, with the command line's overrides applied."""

    spec: str  # As for --config.
    overrides: Settings
    variants: dict[str, Variant]
    seeds: tuple[int, ...]
    trial_variants: dict[str, Variant]  # The same variants, under `search_settings`.
    metric: str = "loss"
    held_out: tuple[str, ...] | None = None  # From the scaling-law fit, if there is one.

    @property
    def search_seed(self) -> int:
        """The seed of the trials: the smallest that no reported run uses."""
        return min(set(range(len(self.seeds) + 1)) - set(self.seeds))


def _check_kinds(entries: Mapping[Any, Any], kinds: dict[str, Kind], where: str) -> None:
    for key, value in entries.items():
        if not isinstance(key, str):
            raise UserError(f"{where}: the key {key!r} must be text.")
        if key not in kinds:
            continue
        types, description = kinds[key]
        if not isinstance(value, types):
            raise UserError(f'{where}: "{key}" must be {description}, not {value!r}.')
        if isinstance(value, Mapping):
            _check_kinds(value, {}, f'{where}, "{key}"')


def _read(spec: str) -> JsonObject:
    """Runs a study file, and applies its `cpu` preset if `spec` asks for that."""
    file, _, preset = spec.partition(":")
    if preset not in ("", "cpu"):
        raise unknown("study preset", preset, ["cpu"])
    study = get_config(file, "studies")
    if hasattr(study, "to_dict"):
        study = study.to_dict()
    if not isinstance(study, dict) or not study.get("variants"):
        raise UserError(f'{file} is not a study: get_config() must return a dict with "variants".')
    kinds = _STUDY_KEYS | {"cpu": _DICT}
    _check_kinds(study, kinds, file)
    cpu = dict(study.get("cpu", {}))
    _check_kinds(cpu, _STUDY_KEYS, f'{file}, "cpu"')
    for key in (*study, *cpu):
        if key not in kinds:
            raise unknown("study key", key, kinds)
    if preset:
        settings = {**study.get("settings", {}), **cpu.get("settings", {})}
        study = study | cpu | {"settings": settings}
    if not study["variants"]:
        raise UserError(f'{spec} has no "variants".')
    return study


def _variant(name: str, entry: JsonObject, study: JsonObject, overrides: Settings) -> Variant:
    file, _, presets = entry["config"].partition(":")
    config_keys = {key: value for key, value in entry.items() if key not in _VARIANT_KEYS}
    settings = flatten(study.get("settings", {})) | flatten(config_keys) | overrides
    if "seed" in settings:
        raise UserError('A study takes its seeds from "seeds" in its file, not from the key seed.')
    if settings.get("train.branch_from"):
        raise UserError('A study cannot use train.branch_from. Give the variant an "init_from".')
    if settings.get("data.path") or settings.get("data.mix"):
        settings.pop("data.name", None)
    inherited = study | entry
    return Variant(
        name=name,
        spec=f"{file}:{study.get('presets', '')},{presets}",
        settings=settings,
        group=entry.get("group"),
        init_from=entry.get("init_from"),
        grid=search.read_grid(inherited.get("search", ())),
        evaluations=read_evaluations(inherited.get("evaluations", {})),
    )


def _match(variant: Variant, entry: JsonObject, earlier: dict[str, Variant]) -> Variant:
    match = entry["match"]
    target = match.get("to")
    costs = list(match["on"]) if isinstance(match.get("on"), list | tuple) else [match.get("on")]
    # Lists are searched here, since a mistaken value need not be hashable.
    are_costs = costs and all(cost in list(ADJUSTED_KEY) for cost in costs)
    if set(match) != {"to", "on"} or not are_costs or len(SIZES.keys() & costs) > 1:
        raise UserError(
            f'Variant {variant.name!r}: "match" must be like {{"to": "tis", "on": "parameters"}}, '
            f'on one size ({", ".join(SIZES)}), on "flops", or on a list of a size and "flops".'
        )
    if target not in list(earlier):
        raise UserError(f"Variant {variant.name!r} must match an earlier one, not {target!r}.")
    for cost in costs:
        key = ADJUSTED_KEY[cost]
        if key in entry or key in variant.grid:
            raise UserError(f'Variant {variant.name!r}: "match" sets {key}, so drop that key.')
    return matched(variant, earlier[target], costs)


def _variants(study: JsonObject, overrides: Settings, is_format_1: bool) -> dict[str, Variant]:
    variants: dict[str, Variant] = {}
    for name, entry in study["variants"].items():
        if isinstance(entry, str):
            entry = {"config": entry}
        if not isinstance(entry, Mapping) or "config" not in entry:
            raise UserError(f'Variant {name!r} needs a "config", such as "tis" or "tim:small".')
        _check_kinds(entry, _VARIANT_KEYS, f"Variant {name!r}")
        variant = _variant(name, dict(entry), study, overrides)
        variant = dataclasses.replace(variant, keeps_format_1_recipe=is_format_1)
        source = variant.init_from
        if source and (source not in variants or variants[source].init_from):
            raise UserError(
                f"Variant {name!r} must start from an earlier one that trains from scratch."
            )
        if "match" in entry:
            variant = _match(variant, dict(entry), variants)
        # Resolving every config now finds a mistake before the first run.
        for point in ({}, *search.points(variant.grid)):
            variant.config(search.settings_at(variant, point))
        variants[name] = variant
    return variants


def _check_search(variants: dict[str, Variant], search_settings: Settings) -> None:
    trials = {name: len(search.points(variant.grid)) for name, variant in variants.items()}
    if len(set(trials.values())) > 1:
        counts = ", ".join(f"{name!r} has {count}" for name, count in trials.items())
        raise UserError(f"Every variant must have the same number of trials: {counts}.")
    if any(trials.values()) and any(variant.init_from for variant in variants.values()):
        raise UserError('A study cannot have both "search" and variants with "init_from".')
    for variant in variants.values():
        for key in variant.grid:
            if key in search_settings:
                raise UserError(f'{key} is in both "search" and "search_settings".')


def _held_out(fit: JsonObject, variants: dict[str, Variant]) -> tuple[str, ...]:
    _check_kinds(fit, {"held_out": _LIST}, '"fit"')
    for key in fit:
        if key != "held_out":
            raise unknown("key of fit", key, ["held_out"])
    names = tuple(fit.get("held_out", ()))
    for name in names:
        if name not in list(variants):
            raise unknown("variant", str(name), variants)
    if any(variant.config({}).train.init_from for variant in variants.values()):
        raise UserError('"fit" is for runs that train from scratch, not from another run.')
    return names


def _begun(study: JsonObject, root: Path) -> set[tuple[str, str]]:
    """Returns (file, variant) for each variant that has runs or trials in `root`."""
    levels = (study, *study["variants"].values())
    folders = {RUNS_FILE: root}
    if any(isinstance(level, Mapping) and level.get("search") for level in levels):
        folders[SEARCH_FILE] = root / "search"
    begun = set()
    for file, folder in folders.items():
        with_rows = {row["variant"] for row in stored_rows(root / file).values()}
        for name in study["variants"]:
            if name in with_rows or (folder / folder_of(name)).exists():
                begun.add((file, name))
    return begun


def continued(spec: str, workdir: Location) -> str:
    """Returns the spec of the study that `workdir` continues, which is normally `spec`."""
    file, colon, preset = spec.partition(":")
    path = Path(file).expanduser()
    shipped = shipped_folder() / "studies"
    if path.is_file() and path.resolve().parent != shipped:
        return spec
    _read(spec)  # Reports a mistyped name or preset.

    def shipped_spec(name: str) -> str:
        return f"{name}{colon}{preset}"

    root = Path(as_path(workdir))
    name = study_to_continue(path.stem, lambda name: _begun(_read(shipped_spec(name)), root))
    return spec if name == path.stem else shipped_spec(name)


def _began_in_format_1(workdir: Location) -> bool:
    root = Path(as_path(workdir))
    rows = [*stored_rows(root / RUNS_FILE).values(), *stored_rows(root / SEARCH_FILE).values()]
    return began_in_format_1(root, rows)


def load_study(spec: str, overrides: Settings, workdir: Location | None = None) -> Study:
    """Reads a study file.

    Args:
        spec: As for `--config`.
        overrides: Config keys for every variant.
        workdir: The study's folder. If the study has begun there, it keeps its default recipe.
    """
    study = _read(spec)
    is_format_1 = workdir is not None and _began_in_format_1(workdir)
    seeds = tuple(checked("seed", seed) for seed in study.get("seeds", DEFAULT_SEEDS))
    if not seeds or len(set(seeds)) < len(seeds):
        raise UserError('"seeds" needs at least one seed, and may not repeat one.')
    metric = study.get("metric", "loss")
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    variants = _variants(study, overrides, is_format_1)
    search_settings = flatten(study.get("search_settings", {}))
    _check_search(variants, search_settings)
    trial_variants = variants
    if search_settings and any(variant.grid for variant in variants.values()):
        trial_variants = _variants(study, overrides | search_settings, is_format_1)
    held_out = _held_out(study["fit"], variants) if "fit" in study else None
    return Study(spec, overrides, variants, seeds, trial_variants, metric, held_out)
