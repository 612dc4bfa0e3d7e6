"""The config of a run: the user's, with what its source model and its earlier steps decide."""

import logging
import shlex
from typing import Any

from ..aliases import Settings
from ..config import Config, ModelConfig, at_depth, at_length, at_loops
from ..config.editable import chosen_settings
from ..config.layers import Layer, Layered, Setting, in_layer, users_keys, values_of
from ..config.resolve import fill, loops_are_trained, merge
from ..config.rules import check, check_limit, unused_keys
from ..config.schema import FIELDS
from ..errors import UserError
from ..inference.stored import Packaged, Published, Stored, open_at_step
from ..parts.options import about
from ..parts.plugins import refuse_untrusted
from ..workdir import Workdir, addresses
from .branch_settings import changes_to, check_branch, displaced_by, open_trunk, with_changes

log = logging.getLogger(__name__)

_TOKENIZER_KEYS = ("data.tokenizer", "data.vocab_size")
_MLP_KEYS = ("model.activation", "model.mlp_ratio")


def _architecture(model: ModelConfig) -> Settings:
    """The model keys that decide what the weights mean."""
    config = Config(model=model)
    ignored = unused_keys(config)
    return {
        key: value
        for key, value in config.flat().items()
        if key.startswith("model.")
        and key not in ignored
        and about(FIELDS[key]).inherited
        and not about(FIELDS[key]).may_change
    }


def _adopted_architecture(
    asked: Config, chosen: Layered, theirs: ModelConfig, folder: Stored
) -> Settings:
    """Of a published, packaged or converted source, whose config the user never chose."""
    source = asked.train.init_from
    set_by_user = users_keys(chosen)
    if isinstance(folder, Published):
        if asked.model.name != theirs.name or asked.model.recipe not in ("best", theirs.recipe):
            raise UserError(f"{source} is a plain transformer: use --config=transformer.")
    elif "model.loops" in set_by_user and isinstance(folder, Packaged):  # As for any other run.
        theirs = at_depth(theirs, theirs.depth_with(chosen["model.loops"].value))
    elif "model.loops" in set_by_user:
        theirs = at_loops(theirs, chosen["model.loops"].value)
    elif "model.depth" in set_by_user:
        theirs = at_depth(theirs, chosen["model.depth"].value)

    theirs = at_length(theirs, asked.data.seq_len)
    settings = _architecture(theirs)
    if "model.residual_scale" in set_by_user and not isinstance(folder, Published):
        settings.pop("model.residual_scale", None)
    if theirs.lora_rank:  # Its adapters are part of its weights.
        settings["model.lora_rank"] = theirs.lora_rank
    for key, value in (settings | {"model.loops": theirs.loops}).items():
        if key in set_by_user and chosen[key].value != value:
            raise UserError(
                f"{source} has {key}={value}, not {chosen[key].value}. Drop that key; `convert` "
                "makes a shared model from it."
            )
    log.info("The architecture is that of %s.", source)
    return settings | {"model.name": theirs.name, "model.recipe": theirs.recipe}


def _keys_that_follow_a_run(asked: Config, chosen: Layered, theirs: ModelConfig) -> Settings:
    """Of a source that is a named model, which the user's config must match otherwise."""
    wanted = _architecture(at_length(at_depth(theirs, asked.model.depth), asked.data.seq_len))
    if theirs.lora_rank:
        wanted["model.lora_rank"] = theirs.lora_rank
    following = {
        key: wanted.pop(key, None) for key in ("model.residual_scale", "model.max_positions")
    }
    if "model.residual_scale" in users_keys(chosen):
        del following["model.residual_scale"]
    for key in _MLP_KEYS:  # Their defaults differ between releases and presets.
        if key not in chosen:
            following[key] = wanted.pop(key, None)

    ours = asked.flat()
    flags = [f"--config.{key}={value}" for key, value in wanted.items() if value != ours[key]]
    if flags:
        raise UserError(
            f"train.init_from={asked.train.init_from} is a {theirs.name} of another architecture. "
            f"To match it, use its config and presets, or add:\n  {shlex.join(flags)}"
        )
    return {key: value for key, value in following.items() if value is not None}


def _source_layer(chosen: Layered, trust_code: bool) -> Layered:
    """What `train.init_from` decides: its tokenizer, and some or all of the architecture."""
    folder, step = open_at_step(chosen["train.init_from"].value)
    record = folder.trusted_record(trust_code, "model.")
    folder.check_step(step)
    theirs = record.config
    is_converted = bool(record.export and record.export.get("converted"))
    has_adopted = theirs.layer("model.name") is Layer.SOURCE  # It is a fine-tune of such a model.
    is_packaged = isinstance(folder, Packaged)  # Its shape may differ between releases.
    if is_converted or has_adopted or is_packaged or not folder.has_corpus:
        asked = fill(chosen, clamp_loops=False)
        settings = _adopted_architecture(asked, chosen, theirs.model, folder)
    else:
        asked = fill(chosen)
        settings = _keys_that_follow_a_run(asked, chosen, theirs.model)

    if not (asked.data.is_task or theirs.data.is_task or "data.tokenizer" in chosen):
        values = theirs.flat()
        for key in _TOKENIZER_KEYS:
            if key not in chosen or chosen[key].value == values[key]:
                settings[key] = values[key]
    return in_layer(settings, Layer.SOURCE)


def _with_layer(chosen: Layered, settings: Layered) -> Layered:
    """Adds each of `settings` that `chosen` does not set in a later layer."""
    merged = dict(chosen)
    for key, setting in settings.items():
        if key not in chosen or chosen[key].layer < setting.layer:
            merged[key] = setting
    return merged


def _kept_on_resume(stored: Config) -> Layered:
    """What the run took from its source, which may be gone, and from the defaults of its day."""
    kept = {}
    for key, value in stored.flat().items():
        layer = stored.layer(key)
        was_default = layer < Layer.PRESET and not about(FIELDS[key]).may_change
        if layer is Layer.SOURCE or (was_default and key != "model.loops"):
            kept[key] = Setting(value, layer)
    return kept


def _refuse_untrusted_settings(merged: Layered, chosen: Layered, folder: Workdir) -> None:
    """The code and addresses that only the folder names are its own, whatever their layer."""
    names = {}
    for key, setting in merged.items():
        is_repeated = key in chosen and chosen[key].value == setting.value
        if isinstance(setting.value, str) and not is_repeated:
            names[key] = setting
    from_folder = Config().with_settings(names)
    refuse_untrusted(from_folder.plugins(), folder.path)
    addresses.refuse_unknown(addresses.of_config(from_folder), folder.path)


def _resumed(chosen: Layered, folder: Workdir, trust_code: bool) -> Config:
    stored = folder.record().config
    kept = _kept_on_resume(stored)
    merged = _with_layer(chosen, kept)
    for key in ("model.name", "model.recipe"):  # A source replaces these, whoever set them.
        if stored.layer(key) is Layer.SOURCE:
            merged[key] = kept[key]
    if not trust_code:
        _refuse_untrusted_settings(merged, chosen, folder)
    return merge(merged, clamp_loops=loops_are_trained(stored))


def _branched(chosen: Layered, resumed: Workdir | None, trust_code: bool) -> Config:
    """The trunk's settings, or those of the branch once it has a checkpoint, with the user's."""
    folder = resumed or open_trunk(chosen["train.branch_from"].value)
    stored = folder.record().config
    changes = changes_to(stored, chosen)
    if not trust_code:
        inherited = {key: Setting(value, stored.layer(key)) for key, value in stored.flat().items()}
        del inherited["train.init_from"]  # It is not opened.
        _refuse_untrusted_settings(inherited | changes, chosen, folder)
    config = with_changes(stored, changes)
    if not resumed:
        check_branch(stored, config)
        check(config)
    return config


def _stored_config(folder: Workdir, overrides: Settings, trust_code: bool) -> Config:
    """The run's own settings, with the flags that are given now."""
    for key, value in overrides.items():
        check_limit(key, value)
    stored = folder.trusted_record(trust_code).config
    overrides = displaced_by(overrides) | overrides
    config = stored.updated(overrides)

    needed = addresses.corpus_addresses(config.data) + addresses.tracker_addresses(config)
    if folder.is_resumable():
        needed += addresses.teacher_addresses(config)
    else:
        needed += addresses.source_addresses(config)
    if not trust_code:
        named_now = addresses.of_config(Config().updated(overrides))
        addresses.refuse_unknown(set(needed) - set(named_now), folder.path)
    addresses.remember(needed)
    return config


def _merged(config: Any, overrides: Settings, resumed: Workdir | None, trust_code: bool) -> Config:
    if isinstance(config, Config):
        has_source = config.train.init_from or config.train.branch_from
        if not (overrides or resumed or has_source):
            return config
    chosen = chosen_settings(config, overrides)
    if "train.branch_from" in chosen and chosen["train.branch_from"].value:
        if isinstance(config, dict):  # It holds only what the user wrote.
            chosen = in_layer(values_of(chosen), Layer.FILE)
        return _branched(chosen, resumed, trust_code)
    if resumed:
        return _resumed(chosen, resumed, trust_code)
    if "train.init_from" in chosen and chosen["train.init_from"].value:
        # The source's keys were checked against the user's, so they can go on top.
        chosen = chosen | _source_layer(chosen, trust_code)
    return merge(chosen)


def run_config(
    config: Any, overrides: Settings, folder: Workdir | None = None, trust_code: bool = False
) -> Config:
    """Returns the config with which `train` would run.

    Args:
        config: An editable or a resolved config; or None, for the one that `folder` stores.
        overrides: The flags' values, by dotted key.
        folder: The workdir, which may hold a run to resume.
        trust_code: Whether a stored config may have any code imported, and any address read.
    """
    if config is None:
        assert folder is not None
        stored = _stored_config(folder, overrides, trust_code)
        return stored if folder.is_resumable() else _merged(stored, {}, None, trust_code)

    resumed = folder if folder and folder.is_resumable() else None
    merged = _merged(config, overrides, resumed, trust_code)
    addresses.remember(addresses.of_config(merged))
    return merged
