"""The default recipe of format 1, which a study that began with it must keep to its end."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from ..aliases import JsonObject, Settings
from ..config import Config, catalog
from ..config.layers import Layer
from ..config.rules import unused_keys
from ..json_text import parse_json

# In a row: the format whose defaults its study began with, if that is not the row's own.
DEFAULTS_VERSION = "defaults_version"
_DEFAULTS: Settings = {
    "model.activation": "relu2",
    "model.mlp_ratio": 4.0,
    "optimizer.beta1": 0.9,
    "optimizer.adam_ratio": 0.3,
}


def changed_defaults(model_name: str) -> Settings:
    """Returns the defaults that a named model had in format 1, and has no longer."""
    named_model = catalog.dotted(catalog.MODELS.get(model_name, {}))
    return {key: named_model.get(key, value) for key, value in _DEFAULTS.items()}


def format_1_recipe(config: Config) -> Settings:
    """Returns format 1's value for each key to which `config` has given another by default."""
    unused = unused_keys(config)
    return {
        key: value
        for key, value in changed_defaults(config.model.name).items()
        if config.layer(key) in (Layer.DEFAULT, Layer.DERIVED) and key not in unused
    }


def _is_format_1(record: Path) -> bool:
    try:
        return parse_json(record.read_text(), "it")["format_version"] == 1
    except (OSError, ValueError, KeyError, TypeError):  # Its own run will report the damage.
        return False


def began_in_format_1(root: Path, rows: Iterable[JsonObject]) -> bool:
    """Whether the study in `root` has a row, or an unfinished run, of format 1's defaults."""
    if any(row.get(DEFAULTS_VERSION, row.get("format_version")) == 1 for row in rows):
        return True
    runs = root.glob("*/seed_*/config.json")
    trials = root.glob("search/*/*/config.json")
    return any(map(_is_format_1, itertools.chain(runs, trials)))
