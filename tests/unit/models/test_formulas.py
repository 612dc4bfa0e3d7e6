"""The main models against float64 NumPy transcriptions of their formulas."""

import jax
import numpy as np
import pytest
from helpers import build
from numpy_layers import (
    DEPTH,
    TOKENS,
    attend,
    dense,
    rms,
    silu,
    softplus,
    time_network,
    under,
)
from scipy.special import erf, expit

from tidxflow.models import parameters, with_parameters


def published_features(t):
    angles = 1000 * t * 10000 ** (-np.arange(32) / 32)
    return np.concatenate([[t], np.sin(angles), np.cos(angles)])


def smooth_features(t):
    angles = 3 * np.pi * t * np.arange(1, 33) / 32
    return np.concatenate([[t], np.sin(angles), np.cos(angles)])


def gelu_tanh(x):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def standardise(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)


def generated_norm(p, s, x):
    e = time_network(p, "time", s)
    return standardise(x) * (1 + e @ p["generator.scale"]) + e @ p["generator.shift"]


def generated_map(p, s, name, x):
    e = time_network(p, "time", s)
    return (
        x @ (np.tensordot(e, p[f"generator.{name}"], 1) + p[f"base.{name}"])
        + e @ p[f"generator.{name}_bias"]
    )


def recur(a, b):
    h, states = 0, []
    for a_i, b_i in zip(np.broadcast_to(a, b.shape), b, strict=True):
        states.append(h := a_i * h + b_i)
    return np.array(states)


def published_gated_layer(p, t, x):
    s, first, second = published_features(t), under(p, "first.sources"), under(p, "second.sources")

    def gate(part, name):
        return expit(dense(part, f"{name}.gate.output", s))

    u = generated_norm(under(first, "norm"), s, x) * gate(first, "input")
    mixed = attend(*(u @ first[f"input.base.{name}"] for name in ("query", "key", "value")))
    x = x + mixed @ first["output.base.out"] * gate(first, "output")
    u = generated_norm(under(second, "norm"), s, x)
    if "input.base.up" in second:
        hidden = gelu_tanh(
            u * gate(second, "input") @ second["input.base.up"] + second["input.base.up_bias"]
        )
        return (
            x
            + hidden * gate(second, "output") @ second["output.base.down"]
            + second["output.base.down_bias"]
        )

    def tensor(name, squash=lambda z: z):
        generated = dense(second, f"state.maps.{name}", time_network(second, "state.time", s))
        return squash(generated) * expit(dense(second, f"state.gates.{name}", s))

    a, delta = tensor("a", lambda z: -softplus(z)), tensor("delta", lambda z: softplus(z) + 1e-4)
    h = recur(np.exp(delta * a), delta * (u @ tensor("b").reshape(-1, 64)))
    return x + h @ tensor("c").reshape(64, -1) + tensor("d") * u


def tong_attention(p, s, x):
    u = generated_norm(under(p, "norm"), s, x)
    mixed = attend(
        *(generated_map(under(p, "input"), s, name, u) for name in ("query", "key", "value"))
    )
    return generated_map(under(p, "output"), s, "out", mixed)


def tong_mlp(p, s, x):
    hidden = generated_map(under(p, "input"), s, "up", generated_norm(under(p, "norm"), s, x))
    return generated_map(under(p, "output"), s, "down", gelu_tanh(hidden))


def node_layer(p, t, x):
    s = published_features(t)
    return (
        x
        + (
            tong_attention(under(p, "first.sources"), s, x)
            + tong_mlp(under(p, "second.sources"), s, x)
        )
        / DEPTH
    )


def hyper_stack_layer(p, t, x):
    own = {k.replace(f".layers.{round(t * DEPTH) - 1}.", "."): v for k, v in p.items()}
    x = x + tong_attention(under(own, "first.sources"), published_features(t), x)
    return x + tong_mlp(under(own, "second.sources"), published_features(t), x)


def best_gated_layer(p, t, x):
    s, first, second = smooth_features(t), under(p, "first.sources"), under(p, "second.sources")

    def gate(part, name):
        return 2 * expit(time_network(part, f"{name}.gate", s))

    def prepare(part, x):
        u = rms(x) * part["norm.scale"] + dense(part, "norm.shift.output", s)
        taps = part["conv.base.conv"]
        return np.stack(
            [np.convolve(u[:, c], taps[::-1, c])[: len(u)] for c in range(u.shape[1])], 1
        )

    u = prepare(first, x) * gate(first, "input")
    mixed = attend(
        *(u @ first[f"input.base.{name}"] for name in ("query", "key", "value")), rotary=True
    )
    x = x + mixed @ first["output.base.out"] * gate(first, "output")
    u = prepare(second, x)
    gated = u * gate(second, "input")
    if "input.base.up" in second:
        hidden = (gated @ second["input.base.up"]) * silu(gated @ second["input.base.gate"])
        return x + hidden * gate(second, "output") @ second["output.base.down"]
    a = np.exp(-softplus(gated @ second["input.base.rate"] + second["input.base.base_rate"]))
    h = recur(a, (1 - a) * (gated @ second["input.base.b"]))
    y = h * gate(second, "state") @ second["state.base.c"] + second["state.base.d"] * u
    return x + y * silu(gated @ second["input.base.z"]) @ second["output.base.out"] * gate(
        second, "output"
    )


def transformer_layer(p, t, x):
    w = {
        k.replace(".sources", "").replace(".layers", ""): v[round(t * DEPTH) - 1]
        for k, v in p.items()
    }
    u = standardise(x) * w["first.norm.scale"] + w["first.norm.shift"]
    x = (
        x
        + attend(*(u @ w[f"first.input.{n}"] for n in ("query", "key", "value")), rotary=True)
        @ w["first.output.out"]
    )
    hidden = (standardise(x) * w["second.norm.scale"] + w["second.norm.shift"]) @ w[
        "second.input.up"
    ]
    return x + hidden * (1 + erf(hidden / np.sqrt(2))) / 2 @ w["second.output.down"]


@pytest.mark.parametrize(
    ("spec", "layer", "final"),
    [
        ("tis:reference", published_gated_layer, "generated"),
        ("tim:reference", published_gated_layer, "generated"),
        ("node:reference", node_layer, standardise),
        ("hyper_stack:reference", hyper_stack_layer, "generated"),
        ("tis", best_gated_layer, rms),
        ("tim", best_gated_layer, rms),
        ("transformer:stock", transformer_layer, standardise),
    ],
)
def test_the_model_is_its_formulas(spec, layer, final):
    model = build(spec, {"model.depth": DEPTH}, noise=0.03)
    p = {name: np.float64(value) for name, value in parameters(model).items()}
    x = p["embedding"][TOKENS]
    for i in range(1, DEPTH + 1):
        x = layer(under(p, "core.block"), i / DEPTH, x)
    if final == "generated":
        x = generated_norm(under(p, "final_norm"), published_features(1.0), x)
    else:
        x = final(x) * p["final_norm.base.scale"] + p.get("final_norm.base.shift", 0)
    found = jax.jit(lambda params: with_parameters(model, params)(TOKENS[None]))(parameters(model))
    np.testing.assert_allclose(found[0], x @ p["head"].T, atol=2e-4, rtol=0)
