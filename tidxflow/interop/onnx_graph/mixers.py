"""The mixers that have an ONNX form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...models.mixers.attention import QKV, Attention
from ...models.mixers.mlp import MLP
from ...models.mixers.ssm import SSM
from ...models.norms import EPSILON
from ...models.sources.base import Terms
from ...models.tensors import Weights
from .builder import Value
from .operations import Pass


@dataclass(frozen=True)
class Maps:
    """A mixer's tensors in one layer, and its matrices in the factors that are stored."""

    graph: Pass
    weights: Weights
    terms: dict[str, Terms]

    def __call__(self, name: str, x: Value) -> Value:
        y, bias = self.graph.apply(x, self.terms[name]), self.weights.get(f"{name}_bias")
        return y if bias is None else y + bias


def _silu(g: Pass, x: Value) -> Value:
    return x * g.op("Sigmoid", x)


def _attention(g: Pass, mixer: Attention, maps: Maps, x: Value) -> Value:
    config, size = mixer.config, mixer.head_size

    def prepared(x: Value, heads: int) -> Value:
        if config.qk_norm:
            by_head = g.op("Reshape", x, [0, 0, heads, size])
            normal = g.op("RMSNormalization", by_head, np.ones(size, "f4"), epsilon=EPSILON)
            x = g.op("Reshape", normal, [0, 0, heads * size])
        return g.rotate(x, heads, size, config.rotary_base) if config.positions == "rotary" else x

    q, k, v = (maps(name, x) for name in QKV)
    q, k = prepared(q, config.heads), prepared(k, mixer.kv_heads)
    return maps("out", g.attend(q, k, v, config.heads, mixer.kv_heads, size))


def _mlp(g: Pass, mixer: MLP, maps: Maps, x: Value) -> Value:
    up, activation = maps("up", x), mixer.config.activation
    if mixer.is_gated:
        hidden = up * _silu(g, maps("gate", x))
    elif activation == "relu2":
        hidden = up * g.op("Relu", up)
    else:
        hidden = g.op("Gelu", up, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation])
    return maps("down", hidden)


def _ssm(g: Pass, mixer: SSM, maps: Maps, x: Value) -> Value:
    w, states, b = maps.weights, mixer.config.ssm_state, maps("b", x)
    if mixer.config.ssm_kind == "published":
        return maps("c", g.recur(np.exp(w["delta"] * w["a"]), b * w["delta"], states)) + x * w["d"]
    if "rate" in w:
        share = g.op("Sigmoid", maps("rate", x) + w["base_rate"])
        h = g.recur(g.op("Sub", 1.0, share), b * share, states)
    else:
        decay = 1 / (1 + np.exp(w["base_rate"]))
        h = g.recur(decay, b * (1 - decay), states)
    return maps("out", (maps("c", h) + x * w["d"]) * _silu(g, maps("z", x)))


FORMS: dict[type, Callable[[Pass, Any, Maps, Value], Value]] = {
    Attention: _attention,
    MLP: _mlp,
    SSM: _ssm,
}
