"""Every config key: those below, and those that the parts declare.

docs/configuration.md is generated from them.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from ..aliases import Settings
from ..errors import UserError, unknown
from ..kernels import BACKENDS
from ..models import MIXERS, RULES, SOURCES
from ..optimizers import OPTIMIZERS
from ..options import Json, about, coerce
from ..options import option as key
from ..parts import Registry
from ..tasks import TASKS
from .catalog import CORPORA

Section = TypeVar("Section")
_CLASS = "module:Class"


def _with_options_of(*registries: Registry) -> Callable[[type[Section]], type[Section]]:
    def extend(section: type[Section]) -> type[Section]:
        for name, field in (item for registry in registries for item in registry.declared.items()):
            section.__annotations__[name] = type(field.default)
            setattr(
                section, name, dataclasses.field(default=field.default, metadata=field.metadata)
            )
        return section

    return extend


@dataclass(frozen=True)
@_with_options_of(SOURCES, MIXERS, RULES)
class ModelConfig:
    name: str = key(
        "tis", "The named model. It decides every key that is left unset.", inherited=False
    )
    recipe: str = key(
        "best", "Which form of the named model.", ("best", "reference", "stock"), inherited=False
    )
    width: int = key(256, "Size of the residual stream.", least=2)
    depth: int = key(6, "Depth steps, L.", least=1, limit=10_000)
    dropout: float = key(
        0.0, "Dropout on the embedding and each mixer's output.", least=0, below=1, inherited=False
    )

    sharing: str = key(
        "none", "Where a tensor comes from at depth t.", (*SOURCES.parts,), plugin=_CLASS
    )
    first_mixer: str = key("attention", "A block's first mixer.", (*MIXERS.parts,), plugin=_CLASS)
    second_mixer: str = key(
        "mlp", "A block's second mixer.", (*MIXERS.parts, "none"), plugin=_CLASS
    )
    step: str = key("residual", "How depth is stepped.", (*RULES.parts,), plugin=_CLASS)
    options: Json = key(Json(), "Settings of your own parts, as a JSON object.")
    block: str = key(
        "sequential",
        "Whether the second mixer sees the first's output.",
        ("sequential", "parallel"),
    )
    unshared_ends: bool = key(False, "Give the first and last layers weights of their own.")

    time_features: str = key(
        "sinusoidal",
        "How t is encoded. `sinusoidal` is as published.",
        ("sinusoidal", "smooth", "learned", "constant"),
    )
    generated_norms: bool = key(
        False, "Generate each norm's scale and shift, the final one too, from t."
    )
    lora_rank: int = key(
        0, "If above 0, fine-tune only LoRA adapters of this rank.", least=0, inherited=False
    )

    positions: str = key("rotary", "Position encoding.", ("rotary", "learned", "none"))
    max_positions: int = key(
        0, "Length of learned tables over positions; 0 means `data.seq_len`.", least=0
    )
    norm: str = key("layer", "Normalisation.", ("layer", "rms"))
    conv: int = key(
        0,
        "Length of a depthwise causal convolution before each mixer; 0 for none.",
        least=0,
        most=64,
    )
    head: str = key(
        "plain",
        "The output layer. `factorised` is tied, through a narrow embedding.",
        ("plain", "tied", "factorised"),
    )
    embedding_width: int = key(64, "Width of a factorised embedding.", least=1)

    dtype: str = key(
        "auto",
        "Type of activations and products; `auto` is bfloat16 on accelerators.",
        ("auto", "float32", "bfloat16"),
        may_change=True,
    )
    backend: str = key(
        "auto",
        "Kernels for the scan and attention.",
        ("auto", *BACKENDS),
        may_change=True,
    )
    remat: bool = key(
        False,
        "Recompute each block in the backward pass, even if the step fits in memory without.",
        may_change=True,
    )
    loop: str = key(
        "auto",
        "Compile depth as a loop or unrolled; `auto` unrolls up to 6 block applications.",
        ("auto", "scan", "unroll"),
        may_change=True,
    )

    @property
    def mixers(self) -> tuple[str, ...]:
        return tuple(m for m in (self.first_mixer, self.second_mixer) if m != "none")

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
@_with_options_of(TASKS)
class DataConfig:
    # These may change on resume, because the tokens themselves are compared.
    name: str = key(
        "python_code",
        "A named corpus, `tfds:NAME`, or a generated task.",
        plugin=_CLASS,
        may_change=True,
    )
    path: str = key(
        "",
        "Your own file, folder, glob or fsspec address, in place of a named corpus.",
        may_change=True,
    )
    mix: str = key(
        "",
        "Several corpora, by name or path, with weights: `wikitext2=3,my.txt=1`.",
        may_change=True,
    )
    max_tokens: int = key(
        0, "If above 0, take only so much of each training split.", least=0, may_change=True
    )
    pack: bool = key(
        False, "Put several examples or documents in a row, each unseen by the others."
    )
    options: Json = key(Json(), "Settings of your own task, as a JSON object.")
    rules: int = key(
        1,
        "Version of the rules for reading files and TFDS: 2, or 1 for a run that began with those.",
        least=1,
        most=2,
        revised=True,
    )
    tokenizer: str = key(
        "byte", "`byte`, `char`, `word`, `bpe`, or a Hugging Face name or file.", may_change=True
    )
    vocab_size: int = key(
        0, "Cap for `word` (0: none); size for `bpe` (0: 8,192).", least=0, limit=10_000_000
    )
    seq_len: int = key(128, "Tokens of context.", least=1)
    holdout: float = key(
        0.0,
        "Share held out if there is no validation file; 0 is automatic.",
        least=0,
        below=1,
        may_change=True,
    )
    encoding: str = key(
        "", "Encoding of files with no byte-order mark; UTF-8 if empty.", may_change=True
    )
    format: str = key(
        "auto",
        "Format of your files; `auto` goes by extension.",
        ("auto", "text", "jsonl", "csv", "parquet", "arrow"),
        may_change=True,
    )
    separator: str = key("", "CSV separator; found from the header if empty.", may_change=True)
    quoting: str = key(
        "auto",
        "Whether a table's cells are quoted; `auto` decides it for each TSV file.",
        ("auto", "csv", "none"),
        may_change=True,
    )
    chat_template: str = key(
        "auto",
        "How chats are laid out; `auto` is the tokenizer's template, if it has one.",
        ("auto", "plain"),
        may_change=True,
    )
    text_field: str = key(
        "", "The field with the text or the chat; found by name if empty.", may_change=True
    )
    prompt_field: str = key("prompt", "The field that is context only.", may_change=True)
    completion_field: str = key(
        "completion", "The field that is scored after the prompt.", may_change=True
    )

    @property
    def is_task(self) -> bool:
        is_corpus = self.name in CORPORA or self.name.startswith("tfds:")
        return not (is_corpus or self.path or self.mix)

    @property
    def shares(self) -> dict[str, float]:
        """Of each corpus in `mix`. They sum to 1."""
        weights: dict[str, float] = {}
        for entry in self.mix.split(",") if self.mix else ():
            name, _, weight = (part.strip() for part in entry.rpartition("="))
            with contextlib.suppress(ValueError):
                if name and name not in weights and 0 < float(weight) < math.inf:
                    weights[name] = float(weight)
                    continue
            raise UserError(
                f"data.mix has {entry!r}. Give each corpus once, as NAME=WEIGHT, above 0."
            )
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


@dataclass(frozen=True)
class TrainConfig:
    steps: int = key(
        1000, "Optimiser steps. Raise it to extend a run.", least=1, below=2**31, may_change=True
    )
    batch_size: int = key(8, "Sequences per step, over all devices.", least=1)
    microbatches: int = key(
        1, "Parts of a batch whose gradients are accumulated.", least=1, may_change=True
    )
    log_every: int = key(10, "Steps between metric rows.", least=1, may_change=True)
    eval_every: int = key(100, "Steps between evaluations.", least=1, may_change=True)
    eval_windows: int = key(64, "Evenly spread validation windows in those evaluations.", least=1)
    sample_tokens: int = key(
        64, "Length of the sample logged at each evaluation; 0 for none.", least=0, may_change=True
    )
    steps_per_dispatch: int = key(
        0,
        "Steps per call to the device; 0 is up to 10 on accelerators, and 1 on CPU.",
        least=0,
        limit=1000,
        may_change=True,
    )
    deterministic: bool = key(
        False,
        "On a GPU, use only kernels whose results repeat bit for bit. It is slower.",
        may_change=True,
    )
    init_from: str = key(
        "", "A workdir, an export or `hf:NAME` whose weights to start from.", may_change=True
    )


@dataclass(frozen=True)
@_with_options_of(OPTIMIZERS)
class OptimizerConfig:
    name: str = key("muon", "The optimiser.", (*OPTIMIZERS.parts,), plugin="module:function")
    learning_rate: float = key(
        0.0, "Peak rate; by default the optimiser's own, or 0.002 for yours.", above=0
    )
    schedule: str = key(
        "linear",
        "How the rate falls. `cosine` falls from the warm-up's end to the last step.",
        ("linear", "cosine"),
    )
    clip: float = key(1.0, "Largest global gradient norm; 0 for no clipping.", least=0)
    warmup: float = key(0.03, "Share of the steps over which the rate rises.", least=0, most=1)
    decay: float = key(
        0.6, "Share of the steps, at the end, over which it falls linearly.", least=0, most=1
    )


@dataclass(frozen=True)
class CheckpointConfig:
    every: int = key(100, "Steps between checkpoints.", least=1, may_change=True)
    minutes: float = key(
        0.0,
        "If above 0, save by this much time instead, and not at each new best.",
        least=0,
        may_change=True,
    )
    keep: int = key(3, "Latest checkpoints kept. The best is kept too.", least=1, may_change=True)


@dataclass(frozen=True)
class MeshConfig:
    data: int = key(
        -1, "Data-parallel size; -1 takes all remaining devices.", least=-1, may_change=True
    )
    fsdp: int = key(
        1,
        "Ways in which both the batch and the parameters are split; or -1.",
        least=-1,
        may_change=True,
    )
    tensor: int = key(
        1, "Ways in which heads and hidden units are split; or -1.", least=-1, may_change=True
    )


@dataclass(frozen=True)
class Config:
    """A resolved, checked and frozen config."""

    seed: int = key(42, "Seeds the weights, the batches and dropout.", least=0, below=2**31)
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    mesh: MeshConfig = MeshConfig()

    # The keys that the user chose, where that is known. Not a setting, and not stored.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)

    def to_dict(self) -> Settings:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "given"}

    def plugins(self, section: str | tuple[str, ...] = "") -> list[str]:
        """The `module:name` values, in some sections or in all."""
        values = (
            v for k, v in self.flat().items() if k.startswith(section) and about(FIELDS[k]).plugin
        )
        return list(
            dict.fromkeys(value for value in values if ":" in value and value[:5] != "tfds:")
        )

    def flat(self) -> Settings:
        return flatten(self.to_dict())

    def updated(self, values: Mapping[str, Any]) -> "Config":
        """Returns a copy with dotted keys replaced, each checked for type and range."""
        nested = nest({name: checked(name, value) for name, value in values.items()})
        changes = {
            name: dataclasses.replace(getattr(self, name), **value)
            if isinstance(value, dict)
            else value
            for name, value in nested.items()
        }
        return dataclasses.replace(self, **changes)


def _fields(owner: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(owner):
        if dataclasses.is_dataclass(field.default):
            yield from _fields(field.default, f"{field.name}.")
        elif field.metadata:
            yield prefix + field.name, field


FIELDS = dict(_fields(Config))
REVISED = [name for name, field in FIELDS.items() if about(field).revised]


def checked(name: str, value: Any) -> Any:
    if name not in FIELDS:
        raise unknown("config key", name, FIELDS)
    return coerce(name, FIELDS[name], value)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    flat = {}
    for name, value in nested.items():
        if isinstance(value, Mapping) and prefix + name not in FIELDS:
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Settings:
    nested: Settings = {}
    for name, value in flat.items():
        section, _, leaf = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[leaf] = value
    return nested
