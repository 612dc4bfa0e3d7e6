"""Merges the layers of a config into a frozen, checked `Config`."""

from collections.abc import Mapping
from typing import Any

from ..aliases import Settings
from ..errors import UserError, unknown
from ..models import MIXERS, RULES, SOURCES
from ..models.mixers.mlp import gated_ratio
from ..optimizers import OPTIMIZERS
from ..parts.registry import Part
from ..tasks import TASKS
from . import catalog, reasoners, rules
from .build import build_optimizer, build_task
from .editable import chosen_settings
from .layers import Layer, Layered, Setting, in_layer
from .loops import has_loop_schedule, max_sampled_loops
from .schema import FIELDS, Config, DataConfig, ModelConfig, flatten

# A config file may size several models alike, so it may set these for one that ignores them.
_SIZE_KEYS = ("model.heads", "model.depth", "model.loops", "model.remat", "data.seq_len")
_CUSTOM_OPTIMIZER_LEARNING_RATE = 2e-3


def _named_model_settings(chosen: Layered) -> Layered:
    """The model layer and the recipe layer."""
    name = chosen["model.name"].value if "model.name" in chosen else ModelConfig.name
    recipe = chosen["model.recipe"].value if "model.recipe" in chosen else ModelConfig.recipe
    if name not in catalog.MODELS:
        raise unknown("model", name, catalog.MODELS)
    if recipe != "reference":
        recipe_settings = catalog.RECIPES[recipe]
    elif name in catalog.REFERENCE:
        recipe_settings = catalog.REFERENCE[name]
    else:
        raise UserError(
            f"{name} has no reference form. The published models are "
            f"{', '.join(catalog.REFERENCE)}."
        )
    model_layer = in_layer(catalog.dotted(catalog.MODELS[name]), Layer.MODEL)
    return model_layer | in_layer(catalog.dotted(recipe_settings), Layer.RECIPE)


def _with_depth_or_loops(chosen: Layered) -> Layered:
    """Each follows from the other, so only the one from the later layer is kept."""
    if "model.depth" not in chosen or "model.loops" not in chosen:
        return chosen
    depth_wins = chosen["model.depth"].layer > chosen["model.loops"].layer
    dropped = "model.loops" if depth_wins else "model.depth"
    return {key: setting for key, setting in chosen.items() if key != dropped}


def _derived_from_model_parts(model: ModelConfig) -> Settings:
    derived: Settings = {}
    mixers = [MIXERS.find(mixer) for mixer in model.mixers]
    if not any(mixer.applies_rotary for mixer in mixers):
        derived["model.positions"] = "none"
    parts: list[type[Part]] = [SOURCES.find(model.sharing), *mixers, RULES.find(model.step)]
    for part in sorted(parts, key=lambda part: part.default_precedence):
        derived |= flatten(part.config_defaults(model), "model.")
    return derived


def _derived_from_activation(model: ModelConfig) -> Settings:
    if model.activation != "swiglu":
        return {}
    return {"model.mlp_ratio": gated_ratio(model.mlp_ratio, model.width)}


def _derived_from_optimizer(config: Config) -> Settings:
    optimizer = config.optimizer
    if ":" in optimizer.name:
        return {"optimizer.learning_rate": _CUSTOM_OPTIMIZER_LEARNING_RATE}
    return flatten(OPTIMIZERS.find(optimizer.name).config_defaults(optimizer), "optimizer.")


def _with_loops_for_the_task(config: Config) -> Config:
    """Where loops follow a task's size, the model's own count is that for the largest size."""
    is_fixed_by_user = config.layer("model.loops").is_users
    is_fixed_by_user |= config.layer("model.depth") in (Layer.SOURCE, Layer.FLAG)
    if config.train.loop_sampling != "length" or is_fixed_by_user:
        return config
    loops = config.data.task_length + config.train.extra_loops
    return config.updated({"model.loops": loops}, Layer.DERIVED)


def _without_min_length_above_largest(config: Config) -> Config:
    """A preset's smallest problem size gives way to a largest one that the user sets below it."""
    data = config.data
    if config.layer("data.task_min_length").is_users or data.task_min_length <= data.task_length:
        return config
    return config.updated({"data.task_min_length": 0}, Layer.DERIVED)


def loops_are_trained(config: Config) -> bool:
    """Whether training can sample `model.loops`, which evaluation and generation use."""
    if config.train.loop_sampling == "fixed":
        return True
    return config.train.min_loops <= config.model.loops <= max_sampled_loops(config)


def _with_loops_in_trained_range(config: Config) -> Config:
    loops = config.model.loops
    fewest = config.train.min_loops
    most = max_sampled_loops(config)
    if loops_are_trained(config) or fewest > most:  # `rules.check` refuses an empty range.
        return config
    if config.layer("model.loops").is_users or config.layer("model.depth").is_users:
        raise UserError(
            f"This model would be evaluated at model.loops={loops}, but trained only with "
            f"{fewest} to {most} loops. Set model.loops within that range; `eval --loops` scores "
            "any other count."
        )
    return config.updated({"model.loops": min(max(loops, fewest), most)}, Layer.DERIVED)


def _another_axis_takes_all_devices(chosen: Layered) -> bool:
    """Whether `mesh.data` must give up its default of -1."""
    data = chosen.get("mesh.data")
    if data and (data.value != -1 or data.layer.is_users):
        return False
    return any(key in chosen and chosen[key].value == -1 for key in ("mesh.fsdp", "mesh.tensor"))


def fill(chosen: Layered, clamp_loops: bool = True) -> Config:
    """Fills in every key that `chosen` leaves unset. The combination is not checked.

    Args:
        chosen: The settings of the presets and later layers.
        clamp_loops: Whether to move a default loop count into the range that training samples.
    """
    named_model = _named_model_settings(chosen)
    settings = named_model | _with_depth_or_loops(chosen)
    if _another_axis_takes_all_devices(chosen):
        settings["mesh.data"] = Setting(1, Layer.DERIVED)
    config = _without_min_length_above_largest(Config().with_settings(settings))
    rules.check_data_name(config.data)

    derived = _derived_from_model_parts(config.model) | _derived_from_optimizer(config)
    if "model.activation" not in named_model:  # Its `mlp_ratio` is then that of an ungated MLP.
        derived |= _derived_from_activation(config.model)
    unset = {key: value for key, value in derived.items() if key not in chosen}
    config = _with_loops_for_the_task(config.updated(unset, Layer.DERIVED))
    rules.check_limit("model.depth", config.model.depth)
    if clamp_loops:
        config = _with_loops_in_trained_range(config)
    derived = reasoners.derived_settings(config)
    unset = {key: value for key, value in derived.items() if key not in chosen}
    return config.updated(unset, Layer.DERIVED)


def _check_depth_and_loops_agree(chosen: Layered, config: Config) -> None:
    depth = chosen.get("model.depth")
    if depth and depth.layer is Layer.FLAG and depth.value != config.model.depth:
        raise UserError(
            f"Set model.depth or model.loops: these loops make a depth of {config.model.depth}."
        )


def check_no_effect(chosen: Layered, unused: Mapping[str, str]) -> None:
    """Refuses a key that the user set to a value of their own, if nothing reads it."""
    named_model = _named_model_settings(chosen)
    for key, need in unused.items():
        if key not in chosen or not chosen[key].layer.is_users:
            continue
        if key in _SIZE_KEYS and chosen[key].layer is Layer.FILE:
            continue
        usual = [FIELDS[key].default]
        if key in catalog.PRESETS["relu2"]:  # So that a study can spell out either recipe.
            usual.append(catalog.PRESETS["relu2"][key])
        if key in named_model:
            usual.append(named_model[key].value)
        if chosen[key].value not in usual:
            raise UserError(f"{key}={chosen[key].value} would have no effect: it needs {need}.")


def _task_positions(data: DataConfig) -> int:
    task = build_task(data)
    choice = TASKS.choose(data.name, data)
    known = TASKS.own_options(choice.part)
    if not choice.reads_any_key:
        for name in data.options.keys() - known.keys():
            raise unknown("key in data.options", name, known)
    return task.positions(data.task_length)


def merge(chosen: Layered, clamp_loops: bool = True) -> Config:
    """Returns the checked config of `chosen`. The arguments are those of `fill`."""
    config = fill(chosen, clamp_loops)
    _check_depth_and_loops_agree(chosen, config)
    unused = rules.unused_keys(config)
    check_no_effect(chosen, unused)
    # So that two configs that differ only in ignored keys are equal.
    config = config.updated({key: FIELDS[key].default for key in unused}, Layer.DEFAULT)

    if config.data.is_task:
        config = config.updated({"data.seq_len": _task_positions(config.data)}, Layer.DERIVED)
    if "model.max_positions" not in unused and not config.model.max_positions:
        config = config.updated({"model.max_positions": config.data.seq_len}, Layer.DERIVED)
    reasoners.refuse_if_input_is_hidden(config)
    if has_loop_schedule(config) and not config.train.loop_schedule_steps:
        config = config.updated({"train.loop_schedule_steps": config.train.steps}, Layer.DERIVED)
    rules.check(config)
    build_optimizer(config)
    return config


def resolve(config: Any, overrides: Mapping[str, Any] | None = None) -> Config:
    """Returns the checked `Config` of an editable one, with dotted `overrides` applied.

    It reads no folder. `training.settings.run_config` also adds what `train.init_from`, or the run
    that is resumed, decides.
    """
    return merge(chosen_settings(config, overrides))
