"""One arm of a study."""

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

_STUDYS_OWN = ("search", "report", "slurm")


def folder_of(name: str) -> str:
    """The name where it is safe on every file system; otherwise a stand-in for it."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", name) and name not in _STUDYS_OWN:
        return name
    stem = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")[:50]
    return f"{stem}-{hashlib.sha256(name.encode()).hexdigest()[:6]}".lstrip("-")


@dataclass(frozen=True)
class Variant:
    name: str
    spec: str  # As for --config.
    settings: Settings
    group: str | None
    init_from: str | None  # Another variant, whose run of the same seed it starts from.
    grid: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # The values that are searched.
    evaluations: dict[str, Settings] = field(default_factory=dict)
    matched: Settings = field(default_factory=dict)  # Those of its settings that "match" chose.

    @property
    def folder(self) -> str:
        return folder_of(self.name)

    @functools.cached_property
    def _file(self) -> Any:
        return get_config(self.spec)

    @functools.cached_property
    def _configs(self) -> dict[str, Config]:
        return {}

    def config(self, more: Mapping[str, Any]) -> Config:
        """Its source, if it starts from one, is named as in the study's file."""
        source = {"train.init_from": self.init_from} if self.init_from else {}
        if (key := repr(more)) not in self._configs:
            try:
                self._configs[key] = resolve(self._file, self.settings | source | dict(more))
            except UserError as error:
                raise UserError(f"Variant {self.name!r}: {error}") from None
        return self._configs[key]

    def sized(self, more: Settings) -> "Variant":
        return dataclasses.replace(self, settings=self.settings | more, matched=self.matched | more)
