"""Settings that carry their own documentation and limits, and how their values are checked."""

import dataclasses
import json
import math
import numbers
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, dataclass_transform

from .errors import UserError, unknown

Value = TypeVar("Value")


class Json(dict[str, Any]):
    """A JSON object as the value of one key. It prints as JSON, so it can be a flag's value."""

    def __str__(self) -> str:
        return json.dumps(self, sort_keys=True, allow_nan=False)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_KINDS[Json] = 'a JSON object, such as {"name": 1}'
_BOUNDS = {"at least": operator.ge, "above": operator.gt}
_BOUNDS |= {"at most": operator.le, "below": operator.lt}


class About(NamedTuple):
    """What `option` was told. See there."""

    doc: str = ""
    choices: tuple[str, ...] = ()
    bounds: Mapping[str, float] = {}
    limit: int | None = None
    plugin: str = ""
    may_change: bool = False
    inherited: bool = True
    revised: bool = False


def option(
    default: Value,
    doc: str,
    choices: Sequence[str] = (),
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    limit: int | None = None,
    plugin: str = "",
    may_change: bool = False,
    inherited: bool = True,
    revised: bool = False,
) -> Value:
    """Declares a setting, as a field of a part's `Options`.

    Args:
        default: Its type is the setting's: bool, int, float or str.
        doc: One sentence, for the reference.
        choices: The values that text may have.
        least: A bound on a number, as are `above`, `most` and `below`.
        limit: The most that a new run may ask for. A stored run above it still opens.
        plugin: How a user's own is named in place of a choice, such as "module:Class".
        may_change: Whether the value may change when a run resumes.
        inherited: Whether a model key must be that of the run that `train.init_from` names.
        revised: Whether new runs get another value than `default`. A run or a study that began
            with `default` keeps it.
    """
    given = zip(_BOUNDS, (least, above, most, below), strict=True)
    bounds = {word: bound for word, bound in given if bound is not None}
    declared = About(doc, tuple(choices), bounds, limit, plugin, may_change, inherited, revised)
    return dataclasses.field(default=default, metadata={"about": declared})


def about(field: dataclasses.Field[Any]) -> About:
    return field.metadata.get("about", About())


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """A part's frozen settings. A field with no default reads the config key of its name."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


def coerce(name: str, field: dataclasses.Field[Any], value: Any) -> Any:
    """Returns `value` as the setting's type, reading text as it was meant (`1e3`, `false`)."""
    kind, declared = type(field.default), about(field)
    if kind not in _KINDS:
        raise UserError(f"The default of {name} must be a bool, an int, a float or a str.")
    try:
        result = _convert(kind, value)
    except (ValueError, TypeError, KeyError, OverflowError):
        raise UserError(f"{name} must be {_KINDS[kind]}, not {value!r}.") from None
    for word, bound in declared.bounds.items():
        if not _BOUNDS[word](result, bound):
            raise UserError(f"{name} must be {word} {bound}, not {value}.")
    if declared.choices and result not in declared.choices:
        if declared.plugin and ":" in result:
            return result
        raise unknown(name, result, declared.choices)
    return result


def _convert(kind: type, value: Any) -> Any:
    if kind is str:
        return os.fspath(value)
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if kind is Json:
        found = json.loads(value) if isinstance(value, str) else value
        return Json(json.loads(str(Json(**found))))
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)
