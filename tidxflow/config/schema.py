"""Every config key: those of the sections, and those that the parts declare.

docs/configuration.md is generated from them.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ..aliases import Settings
from ..errors import unknown
from ..optimizers import OPTIMIZERS
from ..parts.options import about, coerce
from ..parts.options import option as key
from ._sections import with_options_of
from .branch import Branch
from .data_keys import DataConfig
from .layers import Layer, Layered, in_layer
from .model_keys import ModelConfig
from .train_keys import TrainConfig


@dataclass(frozen=True)
@with_options_of(OPTIMIZERS)
class OptimizerConfig:
    """The `optimizer` section, which also has the keys that each optimiser declares."""

    name: str = key(
        "muon",
        "The optimiser: a built-in one, or a function that returns an Optax transformation.",
        (*OPTIMIZERS.parts,),
        plugin="module:function",
    )
    learning_rate: float = key(
        0.0,
        "Peak learning rate. Unless you set it, it follows from `optimizer.name`, and is 0.002 "
        "for an optimiser of your own.",
        above=0,
        limit=10**38,  # What float32 holds. A rate that is too high is for the run to find out.
    )
    schedule: str = key(
        "linear",
        "Learning rate schedule after the warm-up. `linear` holds the peak, then decays linearly "
        "over the last `optimizer.decay` of the steps. `cosine` decays from the end of the "
        "warm-up to the last step.",
        ("linear", "cosine"),
    )
    clip: float = key(
        1.0,
        "Gradient clipping: the largest global norm of the gradients. 0 turns clipping off.",
        least=0,
    )
    spike_factor: float = key(
        0.0,
        "Skips a step whose gradient norm is more than this many times the recent geometric mean. "
        "It must be above 1, such as 5. 0 skips no spike.",
        least=0,
        limit=10**9,
    )
    warmup: float = key(
        0.03,
        "Fraction of the steps over which the learning rate rises to its peak. 0 means no warm-up.",
        least=0,
        most=1,
    )
    decay: float = key(
        0.6,
        "Fraction of the steps, at the end of the run, over which the `linear` schedule decays "
        "the learning rate. 0 holds the peak to the end.",
        least=0,
        most=1,
    )


@dataclass(frozen=True)
class CheckpointConfig:
    """The `checkpoint` section: when to save, and what to keep."""

    every: int = key(
        100,
        "Steps between checkpoints. One is also saved at each new best validation loss, and at "
        "the last step.",
        least=1,
        may_change=True,
    )
    minutes: float = key(
        0.0,
        "Minutes between checkpoints. If above 0, it replaces `checkpoint.every`, and a new best "
        "validation loss no longer triggers a save. 0 saves by steps.",
        least=0,
        may_change=True,
    )
    keep: int = key(
        3,
        "Number of most recent checkpoints to keep. The one with the best validation loss is kept "
        "as well.",
        least=1,
        may_change=True,
    )
    keep_every: int = key(
        0,
        "Steps between milestones: checkpoints that are never deleted, to branch from later. 0 "
        "saves none.",
        least=0,
        may_change=True,
    )


@dataclass(frozen=True)
class MeshConfig:
    """The `mesh` section: how the work is split over devices."""

    data: int = key(
        -1,
        "Data parallelism: the number of ways in which the batch is split. -1 takes all remaining "
        "devices. The default becomes 1 if another mesh axis is -1.",
        least=-1,
        limit=2**20,
        may_change=True,
    )
    fsdp: int = key(
        1,
        "Fully sharded data parallelism: the number of ways in which the batch, the parameters "
        "and the optimiser state are split. -1 takes all remaining devices.",
        least=-1,
        limit=2**20,
        may_change=True,
    )
    tensor: int = key(
        1,
        "Tensor parallelism: the number of ways in which attention heads, hidden units and SSM "
        "states are split. -1 takes all remaining devices.",
        least=-1,
        limit=2**20,
        may_change=True,
    )


@dataclass(frozen=True)
class Config:
    """A resolved, checked and frozen config."""

    seed: int = key(
        42,
        "Random seed for the initial weights, the order of the batches, dropout and sampled loop "
        "counts.",
        least=0,
        below=2**31,
    )
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()

    # The layer that set each key, if it is not the default one.
    layers: Mapping[str, Layer] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    # Not a setting, but a fact that a run records as it starts from `train.branch_from`.
    branch: Branch | None = dataclasses.field(default=None, compare=False, repr=False)

    def own_steps(self, last: int | None = None) -> range:
        """The steps that this run takes, and not its trunk, up to `last` or to the end."""
        first = self.branch.step + 1 if self.branch else 1
        return range(first, (self.train.steps if last is None else last) + 1)

    def layer(self, key: str) -> Layer:
        """Where the value of a dotted key comes from."""
        return self.layers.get(key, Layer.DEFAULT)

    def to_dict(self) -> Settings:
        """The values, nested by section."""
        values = dataclasses.asdict(self)
        del values["layers"], values["branch"]
        return values

    def plugins(self, section: str | tuple[str, ...] = "") -> list[str]:
        """The `module:name` values, in some sections or in all."""
        plugins = []
        for name, value in self.flat().items():
            if not name.startswith(section) or not about(FIELDS[name]).plugin:
                continue
            if ":" in value and not value.startswith("tfds:") and value not in plugins:
                plugins.append(value)
        return plugins

    def flat(self) -> Settings:
        """The values, by dotted key."""
        return flatten(self.to_dict())

    def updated(self, values: Mapping[str, Any], layer: Layer = Layer.FLAG) -> "Config":
        """Returns a copy with dotted keys replaced, each checked for type and range."""
        return self.with_settings(in_layer(values, layer))

    def with_settings(self, settings: Layered) -> "Config":
        """Like `updated`, for values that come from different layers."""
        changes = nest({key: checked(key, setting.value) for key, setting in settings.items()})
        model = self.model.replace(**changes.pop("model", {}))
        for name, value in changes.items():
            if isinstance(value, dict):
                changes[name] = dataclasses.replace(getattr(self, name), **value)

        layers = dict(self.layers) | {key: setting.layer for key, setting in settings.items()}
        layers = {key: layer for key, layer in layers.items() if layer is not Layer.DEFAULT}
        return dataclasses.replace(self, model=model, layers=layers, **changes)


def _fields(owner: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(owner):
        if dataclasses.is_dataclass(field.default):
            yield from _fields(field.default, f"{field.name}.")
        elif field.metadata:
            yield prefix + field.name, field


FIELDS = dict(_fields(Config))


def checked(name: str, value: Any) -> Any:
    """Returns `value` as the type of the key `name`. Refuses an unknown key or a bad value."""
    if name not in FIELDS:
        raise unknown("config key", name, FIELDS)
    return coerce(name, FIELDS[name], value)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    """Turns sections into dotted keys. A key whose value is a JSON object stays whole."""
    flat = {}
    for name, value in nested.items():
        if isinstance(value, Mapping) and prefix + name not in FIELDS:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Settings:
    """Turns dotted keys into sections."""
    nested: Settings = {}
    for name, value in flat.items():
        section, _, leaf = name.rpartition(".")
        parent = nested.setdefault(section, {}) if section else nested
        parent[leaf] = value
    return nested
