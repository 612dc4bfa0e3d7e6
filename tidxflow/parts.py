"""Parts, and the registries that find them: ours by file name, a user's as `module:Class`."""

import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from . import options
from .aliases import Settings
from .errors import UserError, unknown
from .plugins import load_plugin

PartConfig = Any  # A part's own `Options`; for a user's part with none, its whole config section.


class Part:
    """One interchangeable piece. It states beside its code all that the config must know of it."""

    class Options(options.Options):
        pass

    # Where two parts propose a default for one key, the higher wins.
    default_precedence: ClassVar[int] = 0

    @classmethod
    def config_defaults(cls, section: Any) -> Settings:
        """Values for keys of its config section that the user leaves unset."""
        return {}

    @classmethod
    def unused_options(cls, config: PartConfig) -> dict[str, str]:
        """Maps each of its options that has no effect, given the others, to what it needs."""
        return {}

    @classmethod
    def config_problems(cls, config: PartConfig, setting: Any) -> Iterator[str]:
        """Reasons to refuse its options, alone or in `setting`: a block, or a task's size."""
        return iter(())


P = TypeVar("P", bound=Part)


def is_ours(part: type) -> bool:
    return part.__module__.startswith(f"{__package__}.")


@dataclass(frozen=True)
class Choice(Generic[P]):
    """A part, and what it is handed: its `Options`, or the whole section if a user's has none."""

    name: str
    part: type[P]
    options: Any

    @property
    def reads_any_key(self) -> bool:
        return not isinstance(self.options, options.Options)

    def used_options(self) -> set[str]:
        fields = {field.name for field in dataclasses.fields(self.options)}
        return fields - self.part.unused_options(self.options).keys()


class Registry(Generic[P]):
    """The subclasses of `base`. Ours are the files of `package`, but `base.py` and `_*.py`."""

    def __init__(self, base: type[P], package: str, wording: str) -> None:
        """`wording` says how a user chooses one, such as "model.step={}"."""
        self.base, self.package, self.wording = base, package, wording
        self._registered: dict[str, type[P]] = {}

    def register(self, part: Any) -> Any:
        """The decorator of a file's part, which takes the file's name."""
        self._registered[part.__module__.rpartition(".")[2]] = part
        return part

    @functools.cached_property
    def parts(self) -> dict[str, type[P]]:
        for file in pkgutil.iter_modules(importlib.import_module(self.package).__path__):
            importlib.import_module(f"{self.package}.{file.name}")
        return dict(sorted(self._registered.items()))

    def find(self, name: str) -> type[P]:
        if ":" not in name:
            if name not in self.parts:
                raise unknown(self.wording.partition("=")[0], name, self.parts)
            return self.parts[name]
        found = load_plugin(name)
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise UserError(f"{name} must be a subclass of tidxflow.{self.base.__name__}.")
        if not issubclass(found.Options, self.base.Options):
            raise UserError(f"{name}.Options must extend tidxflow.{self.base.__name__}.Options.")
        return found

    def naming(self, test: Any) -> str:
        """How to choose a part that passes `test`, for a message. Empty if there is none."""
        *others, last = [name for name, part in self.parts.items() if test(part)] or [""]
        return last and self.wording.format(f"{', '.join(others)} or {last}" if others else last)

    @functools.cached_property
    def declared(self) -> dict[str, dataclasses.Field[Any]]:
        """The config keys that our parts bring."""
        fields = (f for part in self.parts.values() for f in dataclasses.fields(part.Options))
        return {f.name: f for f in fields if f.default is not dataclasses.MISSING}

    def own_options(self, part: type[P]) -> dict[str, dataclasses.Field[Any]]:
        """Those of a user's part that take their values from its section's `options`."""
        return {
            f.name: f
            for f in dataclasses.fields(part.Options)
            if f.default is not dataclasses.MISSING and f is not self.declared.get(f.name)
        }

    def choose(self, name: str, section: Any) -> Choice[P]:
        """Finds a part, and picks its options out of its section of the config."""
        part = self.find(name)
        if not is_ours(part) and is_ours(part.Options):
            return Choice(name, part, section)
        own, given, values = self.own_options(part), getattr(section, "options", {}), {}
        for key in (field.name for field in dataclasses.fields(part.Options)):
            if key in own:
                value = given.get(key, own[key].default)
                values[key] = options.coerce(f"{key} in the options", own[key], value)
            elif hasattr(section, key):
                values[key] = getattr(section, key)
            else:
                raise UserError(f"{name}.Options.{key} is no config key, so it needs a default.")
        return Choice(name, part, part.Options(**values))
