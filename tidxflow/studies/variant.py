"""One arm of a study: a config that is trained with each seed."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..aliases import Settings
from ..config import Config, get_config, resolve
from ..errors import UserError
from ..migrations.recipe import format_1_recipe

_RESERVED_FOLDERS = ("search", "report", "slurm")


def folder_of(name: str) -> str:
    """Returns the name if it is safe on every file system, and otherwise a unique stand-in."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name) and name not in _RESERVED_FOLDERS:
        return name
    stem = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:50]
    suffix = hashlib.sha256(name.encode()).hexdigest()[:6]
    return f"{stem}-{suffix}" if stem else suffix


@dataclass(frozen=True)
class Variant:
    """An entry of a study file's `variants`, merged with the study's own settings."""

    name: str
    spec: str  # As for --config.
    settings: Settings
    group: str | None
    init_from: str | None  # Another variant, whose run of the same seed it starts from.
    grid: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # The values that are searched.
    evaluations: dict[str, Settings] = field(default_factory=dict)
    matched: Settings = field(default_factory=dict)  # Those of its settings that "match" chose.
    keeps_format_1_recipe: bool = False  # Its study began with those defaults.

    @property
    def folder(self) -> str:
        """The name of the folder that holds its runs."""
        return folder_of(self.name)

    @functools.cached_property
    def _unresolved(self) -> Any:
        return get_config(self.spec)

    @functools.cached_property
    def _resolved(self) -> dict[str, Config]:
        return {}

    def kept_defaults(self, overrides: Mapping[str, Any]) -> Settings:
        """Returns the earlier defaults that its runs have in place of today's."""
        if not self.keeps_format_1_recipe:
            return {}
        return format_1_recipe(self._with_todays_defaults(overrides))

    def config(self, overrides: Mapping[str, Any]) -> Config:
        """Returns its config. `train.init_from` is then a variant's name, and not a folder."""
        return self._with_todays_defaults(self.kept_defaults(overrides) | dict(overrides))

    def _with_todays_defaults(self, overrides: Mapping[str, Any]) -> Config:
        cache_key = repr(overrides)
        if cache_key not in self._resolved:
            source = {"train.init_from": self.init_from} if self.init_from else {}
            settings = self.settings | source | dict(overrides)
            try:
                self._resolved[cache_key] = resolve(self._unresolved, settings)
            except UserError as error:
                raise UserError(f"Variant {self.name!r}: {error}") from None
        return self._resolved[cache_key]

    def with_matched(self, settings: Settings) -> "Variant":
        """Returns a copy with the settings that "match" chose."""
        return dataclasses.replace(
            self, settings=self.settings | settings, matched=self.matched | settings
        )
