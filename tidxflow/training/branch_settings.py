"""The config of a branch: its trunk's, with the changes that the user asks for."""

from ..aliases import Settings
from ..config import Config
from ..config.layers import Layer, Layered, Setting, in_layer, values_of
from ..config.resolve import check_no_effect
from ..config.rules import unused_keys
from ..config.schema import FIELDS
from ..errors import UserError
from ..inference.stored import open_at_step
from ..parts.options import about
from ..workdir import Workdir

# Besides those that may change when a run resumes, which include the steps and the corpus.
BRANCH_KEYS = (
    "optimizer.learning_rate",
    "optimizer.schedule",
    "optimizer.warmup",
    "optimizer.decay",
    "optimizer.weight_decay",
    "optimizer.clip",
    "optimizer.spike_factor",
    "train.batch_size",
    "train.z_loss",
    "train.quantization_noise",
    "train.eval_windows",
    "data.seq_len",
    "seed",
)
# A resume checks these in its own way. They decide what the weights are, and what they mean.
_FIXED_KEYS = ("train.init_from", "data.tokenizer")


def displaced_by(changes: Settings) -> Settings:
    """The stored keys that must give way, because one of `changes` takes their place."""
    displaced: Settings = {}
    if -1 in (changes.get("mesh.fsdp"), changes.get("mesh.tensor")):
        displaced["mesh.data"] = 1
    if "data.name" in changes:
        displaced["data.path"] = ""
    if "data.name" in changes or changes.get("data.path"):
        displaced["data.mix"] = ""
    return displaced


def open_trunk(source: str) -> Workdir:
    """Opens the run that `train.branch_from` names."""
    folder, _ = open_at_step(source)
    is_workdir = not folder.is_read_only and folder.has_record() and not folder.record().export
    if not is_workdir:
        raise UserError(
            f"train.branch_from={source} is not the workdir of a run. To start from the weights of "
            "an export or a published model, use train.init_from."
        )
    return folder


def changes_to(stored: Config, chosen: Layered) -> Layered:
    """What `chosen` changes. A preset does not replace what a file or a flag had set."""
    values = stored.flat()
    changes = {}
    for key, setting in chosen.items():
        is_new_preset = setting.value != values[key] and stored.layer(key) <= Layer.PRESET
        # Every editable config has a depth, whether or not one of its presets set it.
        if setting.layer.is_users or (is_new_preset and key != "model.depth"):
            changes[key] = setting
    has_own_corpus = bool(stored.data.path or stored.data.mix)
    if has_own_corpus and "data.name" in changes and not changes["data.name"].layer.is_users:
        del changes["data.name"]  # The trunk's path or mixture had already replaced that corpus.
    return in_layer(displaced_by(values_of(changes)), Layer.FLAG) | changes


def with_changes(stored: Config, changes: Layered) -> Config:
    """Applies `changes`, and refuses one of the user's that would have no effect."""
    config = stored.with_settings(changes)
    before = stored.flat()
    unused = unused_keys(config)
    check_no_effect({key: new for key, new in changes.items() if new.value != before[key]}, unused)

    unused_before = unused_keys(stored)
    ignored = {}
    for key in unused:
        if key in unused_before:
            ignored[key] = Setting(before[key], stored.layer(key))
        else:
            ignored[key] = Setting(FIELDS[key].default, Layer.DEFAULT)
    return config.with_settings(ignored)


def check_branch(trunk: Config, config: Config) -> None:
    """Refuses the settings that a branch cannot change."""
    theirs = trunk.flat()
    differences = []
    for key, value in config.flat().items():
        may_differ = about(FIELDS[key]).may_change or key in (*BRANCH_KEYS, "train.branch_from")
        if value != theirs[key] and (key in _FIXED_KEYS or not may_differ):
            differences.append(f"{key}: {theirs[key]} in the trunk, {value} now")
    if differences:
        listed = "\n  ".join(differences)
        raise UserError(
            f"A branch cannot change these settings:\n  {listed}\n"
            "Leave them out, and --config too. train.init_from starts a new run from the weights."
        )
    decay = "optimizer.weight_decay"
    if bool(theirs[decay]) != bool(config.flat()[decay]):
        raise UserError(
            f"A branch can change {decay}, but not from or to 0, which changes the optimiser's "
            "state. To turn it off, set 1e-12. To turn it on, use train.init_from."
        )
