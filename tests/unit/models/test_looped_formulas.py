"""The looped models and their objectives, against float64 NumPy forms of their formulas."""

import jax
import numpy as np
import pytest
from helpers import build, forward
from numpy_layers import TOKENS, attend, dense, rms, silu, softplus, time_network, under
from scipy.special import expit, log_softmax

from tidxflow.config import get_config, resolve
from tidxflow.data import Batch
from tidxflow.models import Context, parameters, with_parameters
from tidxflow.training.loop_sampler import LoopSampler
from tidxflow.training.objectives import StepInputs, build_objective

LOOPS = 3
SETTINGS = {"model.loops": LOOPS, "model.conv": 0}
NOISE = np.random.RandomState(0).standard_normal(32).clip(-3, 3)


def layer(p, prefix, index=0):
    """By "slot.group.name", whether the tensors are shared or stacked by layer."""
    own = under(p, f"{prefix}.block")
    return {
        ".".join(key.split(".")[i] for i in (0, 2, -1)): x[index] if ".layers." in key else x
        for key, x in own.items()
        if ".bases." not in key
    }


def attention(w, u, qk_norm=False):
    q, k, v = (u @ w[f"first.input.{name}"] for name in ("query", "key", "value"))
    if qk_norm:
        q, k = (np.hstack([rms(head) for head in np.hsplit(x, 2)]) for x in (q, k))
    return attend(q, k, v, rotary=True) @ w["first.output.out"]


def mlp(w, u, _=False):
    hidden = (u @ w["second.input.up"]) * silu(u @ w["second.input.gate"])
    return hidden @ w["second.output.down"]


def block(w, h, after="", qk_norm=False):
    for slot, mixer in (("first", attention), ("second", mlp)):
        y = mixer(w, rms(h) * w[f"{slot}.norm.scale"], qk_norm)
        if after == "sum":
            h = rms(h + y) * w[f"{slot}.post_norm.scale"]
        else:
            h = h + (rms(y) * w[f"{slot}.post_norm.scale"] if after else y)
    return h


def final(p, h):
    return rms(h) * p["final_norm.base.scale"]


def looped(p):
    h, e = 0, p["embedding"][TOKENS]
    for _ in range(LOOPS):
        h = rms(block(layer(p, "core"), h + e)) * p["core.loop_norm.base.scale"]
    return h @ p["head"].T


def huginn(p):
    e = block(layer(p, "entry"), np.sqrt(32) * p["embedding"][TOKENS], "sum")
    h = np.tile(np.sqrt(2 / 5) * NOISE, (len(e), 1))
    adapter = np.vstack([p["core.injection.of_state"], p["core.injection.of_input"]])
    for _ in range(LOOPS):
        h = block(layer(p, "core"), np.hstack([h, e]) @ adapter, "sum")
    return final(p, block(layer(p, "exit"), h, "sum")) @ p["embedding"].T


def parcae(p):
    own, h = under(p, "core.injection"), np.sqrt(2 / (5 * 32)) * NOISE
    e = rms(block(layer(p, "entry"), p["embedding"][TOKENS], qk_norm=True)) * own["scale"]
    delta = softplus(own["delta"])
    for _ in range(LOOPS):
        h = np.exp(-delta * np.exp(own["a"])) * h + delta * (e @ own["b"])
        h = block(layer(p, "core"), h, qk_norm=True)
    return final(p, block(layer(p, "exit"), h @ own["c"], qk_norm=True)) @ p["head"].T


def ouro_states(p):
    h = p["embedding"][TOKENS]
    for _ in range(LOOPS):
        yield (h := rms(block(layer(p, "core"), h, "branch")) * p["core.loop_norm.base.scale"])


def ouro(p):
    return list(ouro_states(p))[-1] @ p["head"].T


def loopformer_features(p, bounds):
    def embedded(name, s):
        angles = s * 10000 ** (-np.arange(128) / 128)
        return time_network(own, name, np.concatenate([np.cos(angles), np.sin(angles)]))

    h, w, own = p["embedding"][TOKENS], layer(p, "core"), under(p, "core.conditioning")
    for start, size in zip(bounds, np.diff(bounds), strict=False):
        c = embedded("start", start) + embedded("size", size)
        gamma_1, alpha_1, gamma_2, alpha_2 = np.split(dense(own, "maps", silu(c)), 4)
        h = h + alpha_1 * attention(w, (1 + gamma_1) * rms(h))
        h = h + alpha_2 * mlp(w, (1 + gamma_2) * rms(h))
    return final(p, h)


def loopformer(p):
    return loopformer_features(p, np.linspace(0, 1, LOOPS + 1)) @ p["head"].T


def basis(p):
    h = p["embedding"][TOKENS]
    owners = dict.fromkeys(("query", "key", "value"), "first.input.query")
    owners |= dict.fromkeys(("up", "gate"), "second.input.up")
    owners |= {"out": "first.output.out", "down": "second.output.down"}
    for i in range(LOOPS):
        w = layer(p, "core", i)
        for name, owner in owners.items():
            slot, group, first = owner.split(".")
            bases = p[f"core.block.{slot}.sources.{group}.bases.{first}"]
            w[f"{slot}.{group}.{name}"] = (
                bases[i if name == "down" else i // 2] @ w[f"{slot}.{group}.{name}"]
            )
        h = block(w, h)
    return final(p, h) @ p["head"].T


def built(name):
    model = build(name, SETTINGS)
    return model, {key: np.float64(x) for key, x in parameters(model).items()}


@pytest.mark.parametrize("formula", [looped, huginn, parcae, ouro, loopformer, basis])
def test_a_recurrence_equals_its_formula(formula):
    model, p = built(formula.__name__)
    np.testing.assert_allclose(forward(model)(TOKENS[None])[0], formula(p), atol=1e-4)


TARGETS = np.roll(TOKENS, -1)


def cross_entropy(p, features):
    return -log_softmax(features @ p["head"].T, -1)[np.arange(len(TOKENS)), TARGETS]


def trained_loss(name, model, step=None):
    config = resolve(get_config(f"{name}:tiny"), SETTINGS)
    draw = step and LoopSampler(config).draw(step)
    batch = Batch(TOKENS[None], TARGETS[None], np.ones((1, len(TOKENS)), bool))

    def loss(params):
        loaded = with_parameters(model, params)
        return build_objective(config)(loaded, batch, Context(), StepInputs(draw)).objective[0]

    return jax.jit(loss)(parameters(model)), draw


def test_ouros_loss_is_the_expected_one_less_the_entropy():
    (model, p), survival, expected = built("ouro"), 1, 0
    for loop, h in enumerate(ouro_states(p), 1):
        gate = expit(dense(p, "exit_gate", h))[:, 0] if loop < LOOPS else 1
        chance, survival = gate * survival, survival * (1 - gate)
        expected += chance * cross_entropy(p, h) + 0.05 * chance * np.log(chance)
    np.testing.assert_allclose(trained_loss("ouro", model)[0], expected, atol=1e-4)


def test_loopformers_loss_has_a_shortcut_and_its_consistency():
    model, p = built("loopformer")
    found, draw = trained_loss("loopformer", model, step=2)
    long = loopformer_features(p, np.linspace(0, 1, LOOPS + 1))
    short = loopformer_features(p, draw.shortcut_bounds[: draw.shortcut_loops + 1])
    extra = cross_entropy(p, short) + ((long - short) ** 2).mean(1)
    np.testing.assert_allclose(found, cross_entropy(p, long) + 0.1 * extra, atol=1e-4)


@pytest.mark.parametrize("row_loops", [[2, 2], [1, 3]])
def test_ouros_loss_covers_the_sampled_loops_of_each_row_when_truncated(row_loops):
    model, p = built("ouro")
    sampled = {"train.loop_sampling": "uniform", "train.max_loops": 4, "train.backprop_loops": 1}
    config = resolve(get_config("ouro:tiny"), SETTINGS | sampled)
    draw = LoopSampler(config).draw(1)._replace(loops=np.int32(max(row_loops)))
    batch = Batch(*(np.stack([x, x]) for x in (TOKENS, TARGETS, TARGETS >= 0)))
    batch = batch._replace(loops=np.array(row_loops)[:, None])
    objective = build_objective(config)
    losses = jax.jit(lambda model: objective(model, batch, Context(), StepInputs(draw)))(model)

    for row, count in enumerate(row_loops):
        survival = 1
        expected = 0
        for loop, h in enumerate(list(ouro_states(p))[:count], 1):
            gate = expit(dense(p, "exit_gate", h))[:, 0] if loop < count else 1
            probability = gate * survival
            survival = survival * (1 - gate)
            expected += probability * (cross_entropy(p, h) + 0.05 * np.log(probability))
        np.testing.assert_allclose(losses.objective[row], expected, atol=1e-4)
        np.testing.assert_allclose(losses.by_token[row], cross_entropy(p, h), atol=1e-4)
