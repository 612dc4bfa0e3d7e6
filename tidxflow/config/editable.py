"""The editable config that a config file returns, and what the user chose in it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from ..errors import UserError, unknown
from . import catalog, rules
from .layers import Layer, Layered, Setting, in_layer, values_of
from .schema import Config, ModelConfig, checked, flatten, nest

_FEWEST_LOOPS = 2  # Under a size preset, so that a looped model still loops.
_SHOWN_MODEL_KEYS = ("name", "recipe", "width", "depth", "heads", "dropout")
_EXCLUSIVE_KEYS = ("model.recipe", "data.name")  # Two presets may not both set these.
_ORIGINS = "_origins"  # The attribute that remembers how `make_config` filled a ConfigDict.


def _derived_keys() -> set[str]:
    """The keys that follow from the model, the optimiser or the source unless they are set."""
    keys = {"optimizer.learning_rate", "optimizer.weight_decay", "optimizer.factors_as_matrices"}
    keys |= {"optimizer.beta1", "optimizer.adam_ratio", "data.tokenizer"}
    for field in dataclasses.fields(ModelConfig):
        if field.name not in _SHOWN_MODEL_KEYS:
            keys.add(f"model.{field.name}")
    for settings in catalog.MODELS.values():
        keys.update(key for key in settings if "." in key)
    return keys


def _preset_settings(model: str, presets: str) -> Layered:
    names = [name.strip() for name in presets.split(",") if name.strip()]
    values: dict[str, Any] = {}
    for name in names:
        if name not in catalog.PRESETS:
            raise unknown("preset", name, catalog.PRESETS)
        if not catalog.PRESETS[name] and (model, name) not in catalog.MODEL_PRESETS:
            owners = [owner for owner, preset in catalog.MODEL_PRESETS if preset == name]
            raise UserError(f"The preset {name} is for {' and '.join(owners)}.")
        values |= catalog.MODEL_PRESETS.get((model, name), {})

    set_by: dict[str, str] = {}
    for name in names:
        for key, value in catalog.PRESETS[name].items():
            if key in _EXCLUSIVE_KEYS and set_by.setdefault(key, name) != name:
                raise UserError(f"The presets {set_by[key]} and {name} conflict; choose one.")
            values[key] = value
    return in_layer(values, Layer.PRESET)


def _starting_settings(model: str, presets: str) -> Layered:
    """What a new editable config holds, apart from the keys that are None."""
    derived = _derived_keys()
    defaults = {key: value for key, value in Config().flat().items() if key not in derived}
    settings = in_layer(defaults, Layer.DEFAULT) | _preset_settings(model, presets)
    settings["model.name"] = Setting(model, Layer.PRESET)

    # Round the depth to whole loops of this model's core.
    model_settings = catalog.dotted(catalog.MODELS.get(model, {}))
    layout = Config().updated(model_settings | values_of(settings)).model
    depth = layout.depth_with(max(layout.loops, _FEWEST_LOOPS))
    settings["model.depth"] = Setting(depth, Layer.PRESET)
    return settings


def make_config(model: str, presets: str = "") -> Any:
    """Returns the editable `ml_collections.ConfigDict` of a named model.

    Keys that follow from others are None until you set them, so that nothing goes stale when
    you change `model.name` or `optimizer.name`.

    Args:
        model: A named model, such as "tis".
        presets: Preset names with commas between, such as "small,wikitext2".
    """
    settings = _starting_settings(model, presets)
    values = dict.fromkeys(Config().flat()) | values_of(settings)
    config = ConfigDict(nest(values))
    vars(config)[_ORIGINS] = settings  # Not a key, so it is neither shown nor locked.
    return config


def _chosen_in_editable(config: Any) -> Layered:
    """A value that still is what `make_config` put there keeps its layer; others are the file's."""
    values = flatten(config.to_dict())
    # A ConfigDict that was built from another has lost them.
    origins = getattr(config, _ORIGINS, None) or _starting_settings("tis", "")

    chosen = {}
    for key, value in values.items():
        if value is None:
            continue
        value = checked(key, value)
        is_untouched = key in origins and origins[key].value == value
        layer = origins[key].layer if is_untouched else Layer.FILE
        if layer > Layer.DEFAULT:
            chosen[key] = Setting(value, layer)
    return chosen


def _chosen_in_dict(config: Mapping[str, Any]) -> Layered:
    """Like a preset, a config that was written out may have keys that its model ignores."""
    values = flatten(config)
    values = {key: checked(key, value) for key, value in values.items() if value is not None}
    return in_layer(values, Layer.PRESET)


def _chosen_in_resolved(config: Config) -> Layered:
    unused = rules.unused_keys(config)
    chosen = {}
    for key, value in config.flat().items():
        layer = config.layer(key)
        if key not in unused and (layer is Layer.PRESET or layer.is_users):
            chosen[key] = Setting(value, layer)
    return chosen


def _has_recipe_and_preset_activation(chosen: Layered) -> bool:
    if "model.recipe" not in chosen or "model.activation" not in chosen:
        return False
    is_default_recipe = chosen["model.recipe"].value == ModelConfig.recipe
    return not is_default_recipe and chosen["model.activation"].layer is Layer.PRESET


def chosen_settings(config: Any, overrides: Mapping[str, Any] | None = None) -> Layered:
    """Returns what the presets, the file and the flags set.

    Args:
        config: An editable config, a nested dict, or a `Config` that was resolved before.
        overrides: The flags' values, by dotted key.
    """
    if isinstance(config, Config):
        chosen = _chosen_in_resolved(config)
    elif isinstance(config, ConfigDict):
        chosen = _chosen_in_editable(config)
    else:
        chosen = _chosen_in_dict(config)
    for key, value in (overrides or {}).items():
        chosen[key] = Setting(checked(key, value), Layer.FLAG)
    for key, setting in chosen.items():
        rules.check_limit(key, setting.value)
    if isinstance(config, ConfigDict) and _has_recipe_and_preset_activation(chosen):
        del chosen["model.activation"]  # The recipe's own replaces it.
    return chosen
