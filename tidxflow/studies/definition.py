"""A study file: what to run. docs/studies.md describes its keys."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..aliases import Settings
from ..config import Config, get_config, resolve
from ..config.schema import checked
from ..errors import UserError, unknown

SEEDS = (42, 123, 456, 789, 1011)
_KEYS = ("variants", "seeds", "presets", "settings", "search", "cpu")


@dataclass(frozen=True)
class Variant:
    name: str
    spec: str  # As for --config.
    settings: Settings
    group: str | None
    init_from: str | None  # Another variant, whose run of the same seed it starts from.

    @property
    def folder(self) -> str:
        """The name where it is safe on every file system; otherwise a stand-in for it."""
        if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", self.name) and self.name not in (
            "search",
            "report",
            "slurm",
        ):
            return self.name
        suffix = hashlib.sha256(self.name.encode()).hexdigest()[:6]
        return f"{re.sub(r'[^a-z0-9]+', '_', self.name.lower()).strip('_')[:50]}-{suffix}".lstrip(
            "-"
        )

    def config(self, more: Mapping[str, Any]) -> Config:
        try:
            return resolve(get_config(self.spec), self.settings | dict(more))
        except UserError as error:
            raise UserError(f"Variant {self.name!r}: {error}") from None


@dataclass(frozen=True)
class Study:
    spec: str
    overrides: Settings
    variants: dict[str, Variant]
    seeds: tuple[int, ...]
    search: tuple[float, ...]  # Factors on each variant's learning rate.

    @property
    def search_seed(self) -> int:
        return min(set(range(len(self.seeds) + 1)) - set(self.seeds))


def _variant(name: str, given: Any, study: Settings, overrides: Settings) -> Variant:
    own = {"config": given} if isinstance(given, str) else dict(given)
    if "config" not in own:
        raise UserError(f'Variant {name!r} needs a "config", such as "tis" or "tim:small".')
    file, _, presets = own.pop("config").partition(":")
    group, init_from = own.pop("group", None), own.pop("init_from", None)
    settings = dict(study.get("settings", {})) | own | overrides
    if "seed" in settings:
        raise UserError('A study takes its seeds from "seeds" in its file, not from the key seed.')
    if settings.get("data.path") or settings.get("data.mix"):
        settings.pop("data.name", None)
    return Variant(name, f"{file}:{study.get('presets', '')},{presets}", settings, group, init_from)


def load_study(spec: str, overrides: Settings) -> Study:
    file, _, preset = spec.partition(":")
    if preset not in ("", "cpu"):
        raise unknown("study preset", preset, ["cpu"])
    found = get_config(file, "studies")
    study = found.to_dict() if hasattr(found, "to_dict") else found
    if (
        not isinstance(study, dict)
        or not isinstance(study.get("variants"), dict)
        or not study["variants"]
    ):
        raise UserError(f'{file} is not a study: get_config() must return a dict with "variants".')
    for key in (*study, *study.get("cpu", {})):
        if key not in _KEYS:
            raise unknown("study key", key, _KEYS)
    if preset:
        settings = study.get("settings", {}) | study.get("cpu", {}).get("settings", {})
        study = study | study.get("cpu", {}) | {"settings": settings}

    variants: dict[str, Variant] = {}
    for name, given in study["variants"].items():
        variant = _variant(name, given, study, overrides)
        if variant.init_from and (
            variant.init_from not in variants or variants[variant.init_from].init_from
        ):
            raise UserError(f"Variant {name!r} must start from an earlier one that starts afresh.")
        variant.config({"train.init_from": variant.init_from} if variant.init_from else {})
        variants[name] = variant
    seeds = tuple(checked("seed", seed) for seed in study.get("seeds", SEEDS))
    search = tuple(checked("optimizer.learning_rate", factor) for factor in study.get("search", ()))
    if not seeds or len(set(seeds)) < len(seeds) or len(set(search)) < len(search):
        raise UserError('"seeds" needs at least one seed, and neither it nor "search" may repeat.')
    if search and any(variant.init_from for variant in variants.values()):
        raise UserError('A study cannot have both "search" and variants with "init_from".')
    return Study(spec, overrides, variants, seeds, search)
