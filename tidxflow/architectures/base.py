"""What an architecture declares."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..aliases import JsonObject, Settings
from ..config import ModelConfig
from ..errors import UserError

# Ours, by their names. The first for each of ours is the one that we write.
ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
ACTIVATIONS |= {"gelu_fast": "gelu_tanh", "relu2": "relu2"}


class Module(NamedTuple):
    """One of theirs in a layer: our slot and group, and our tensors that it holds together."""

    slot: str
    group: str
    names: tuple[str, ...]

    @property
    def biases(self) -> tuple[str, ...]:
        return ("shift",) if self.group == "norm" else tuple(f"{n}_bias" for n in self.names)


class TheirConfig:
    """A `config.json` of `transformers`, which refuses a setting by its name."""

    def __init__(self, source: str, stored: JsonObject) -> None:
        self.source = source
        self._stored = {key: value for key, value in stored.items() if value is not None}
        for key in ("rope_scaling", "rope_parameters"):  # The second is version 5's.
            nested = self._stored.get(key)
            if isinstance(nested, dict):
                self._stored |= nested | {
                    key: nested.get("rope_type", nested.get("type", "default"))
                }
            self.among(key, "default")

    def get(self, key: str, default: Any = None) -> Any:
        return self._stored.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if not isinstance(value, int) or value < 1:
            raise UserError(f"The config.json of {self.source} needs a whole number as {key}.")
        return value

    def among(self, key: str, *allowed: Any, default: Any = None) -> Any:
        """Unless it is given, the default is the first that is allowed."""
        value = self.get(key, allowed[0] if default is None else default)
        if value not in allowed:
            usual = " or ".join(map(str, allowed))
            raise UserError(
                f"{self.source} has {key}={str(value)[:80]}, and tidxflow computes only {usual}."
            )
        return value

    def activation(self, key: str, default: str) -> str:
        return ACTIVATIONS[self.among(key, *ACTIVATIONS, default=default)]


class Architecture:
    """The names of the layers and tables are within `body`; that of the head is not."""

    title: ClassVar[str]
    model_type: ClassVar[str]
    class_name: ClassVar[str]
    recipe: ClassVar[str] = "stock"
    body: ClassVar[str]
    layers: ClassVar[str] = "layers"
    embedding: ClassVar[str]
    positions: ClassVar[str] = ""
    final_norm: ClassVar[str]
    head: ClassVar[str] = "lm_head"
    modules: ClassVar[dict[str, Module]]

    def settings(self, theirs: TheirConfig) -> Settings:
        """Our model keys, with no section, and the longest `context`."""
        raise NotImplementedError

    def their_config(self, m: ModelConfig, context: int, has_biases: bool) -> JsonObject:
        raise NotImplementedError

    def required(self, m: ModelConfig) -> Settings:
        """Our model keys that it has no freedom in."""
        return {"norm": "layer", "kv_heads": m.kv_heads and m.heads}

    def obstacles(self, m: ModelConfig) -> Iterator[str]:
        for key, value in (self.required(m) | {"conv": 0, "qk_norm": False}).items():
            if getattr(m, key) != value:
                yield f"model.{key} is {getattr(m, key)}, not {value}"

    def join(self, parts: Sequence[np.ndarray], heads: int) -> np.ndarray:
        """Their tensor, from ours. Ours are (inputs, outputs)."""
        return np.concatenate(parts, -1).T

    def split(self, whole: np.ndarray, count: int, heads: int) -> list[np.ndarray]:
        return np.split(whole.T, count, -1)


def their_activation(m: ModelConfig) -> str:
    return next(theirs for theirs, ours in ACTIVATIONS.items() if ours == m.activation)


def their_sizes(m: ModelConfig, context: int) -> JsonObject:
    """Under the names that most architectures use."""
    return {
        "hidden_size": m.width,
        "num_hidden_layers": m.depth,
        "num_attention_heads": m.heads,
        "intermediate_size": round(m.width * m.mlp_ratio),
        "max_position_embeddings": context,
    }


def our_sizes(theirs: TheirConfig) -> Settings:
    return {
        "width": theirs.size("hidden_size"),
        "depth": theirs.size("num_hidden_layers"),
        "heads": theirs.size("num_attention_heads"),
        "mlp_ratio": theirs.size("intermediate_size") / theirs.size("hidden_size"),
        "context": theirs.size("max_position_embeddings", 2048),
        "head": "tied" if theirs.get("tie_word_embeddings") else "plain",
    }
