"""Lets a section of the config take the keys that parts declare."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from ..parts import Registry

Section = TypeVar("Section")
USERS_CLASS = "module:Class"


def with_options_of(*registries: Registry) -> Callable[[type[Section]], type[Section]]:
    def extend(section: type[Section]) -> type[Section]:
        for name, field in (item for registry in registries for item in registry.declared.items()):
            section.__annotations__[name] = type(field.default)
            setattr(
                section, name, dataclasses.field(default=field.default, metadata=field.metadata)
            )
        return section

    return extend
