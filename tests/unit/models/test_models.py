"""Properties of every registered model, so that a new one is covered too."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import build, forward
from sweeps import quick_sample
from switches import SWITCHES, sample

from tidxflow.config import build_model, get_config, resolve
from tidxflow.config.catalog import MODELS, REFERENCE
from tidxflow.models import count_parameters, parameters, with_parameters

SPECS = [*MODELS, *(f"{name}:reference" for name in REFERENCE)]
CASES = [(spec, {}) for spec in SPECS] + sample(8)
TOKENS = np.random.default_rng(0).integers(50, size=(2, 24))


def has_its_own_cache(spec, settings):
    """One model for each kind of decoding cache."""
    kinds = ("tis", "mamba", "s5", "performer", "linformer", "fnet", "huginn", "universal", "deq")
    return spec in kinds and not settings


def full_size(spec, settings=None):
    return build_model(resolve(get_config(spec), settings).model, 256)


@pytest.mark.parametrize(
    ("spec", "settings"),
    quick_sample(CASES, lambda spec, settings: spec in MODELS and not settings),
    ids=str,
)
def test_a_token_moves_later_logits_and_no_earlier_one(spec, settings):
    logits = forward(build(spec, settings))
    before = logits(TOKENS)
    assert np.isfinite(before).all()
    for position in (0, 1, 11, 22):
        changed = TOKENS.copy()
        changed[0, position] = (changed[0, position] + 1) % 50
        after = logits(changed)
        assert np.array_equal(after[0, :position], before[0, :position])
        assert np.array_equal(after[1], before[1])
        assert np.abs(after[0, position + 1] - before[0, position + 1]).max() > 1e-5


@pytest.mark.parametrize(("spec", "settings"), quick_sample(CASES, has_its_own_cache), ids=str)
def test_cached_logits_equal_uncached(spec, settings):
    model = build(spec, settings)
    if spec == "deq":
        assert model.init_cache(2, 32) is None
        return
    expected = forward(model)(TOKENS)
    decode = jax.jit(lambda params, *rest: with_parameters(model, params).decode(*rest))
    params = parameters(model)
    empty = jax.jit(lambda: model.init_cache(2, 32))()
    for prompt in (1, 3, 17):
        logits, cache = decode(params, TOKENS[:, :prompt], empty, 0)
        found = [logits]
        for i in range(prompt, 24):
            logits, cache = decode(params, TOKENS[:, i : i + 1], cache, i)
            found.append(logits)
        np.testing.assert_allclose(np.concatenate(found, 1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "published"),
    [("tis", 4_901_760), ("tim", 715_840), ("node", 51_512_960), ("hyper_stack", 308_460_480)],
)
def test_published_parameter_counts(name, published):
    assert count_parameters(full_size(f"{name}:reference")) == published


@pytest.mark.parametrize("name", ["tis", "tim"])
def test_best_recipes_stay_within_the_budget(name):
    assert count_parameters(full_size(name)) <= 715_840


@pytest.mark.parametrize("name", ["tis", "tim", "node", "albert", "universal"])
def test_depth_adds_no_parameters_to_a_shared_model(name):
    assert count_parameters(full_size(name)) == count_parameters(
        full_size(name, {"model.depth": 48})
    )


@pytest.mark.parametrize(
    "spec",
    quick_sample(
        [*(name for name in MODELS if name != "deq"), "tis:reference"],
        lambda spec: spec in ("tis", "transformer", "huginn"),
    ),
)
def test_flops_agree_with_xla(spec):
    depth = 4 if spec == "trm" else 3  # Its core has two blocks.
    model = full_size(spec, {"model.loop": "unroll", "model.depth": depth})

    def loss(params, tokens):
        return (with_parameters(model, params)(tokens) ** 2).sum()

    tokens = jax.ShapeDtypeStruct((8, 128), jnp.int32)
    counted = jax.jit(jax.grad(loss)).lower(parameters(model), tokens).cost_analysis()["flops"]
    assert model.training_flops(8, 128) == pytest.approx(counted, rel=0.1)


@pytest.mark.parametrize(
    ("spec", "settings"),
    [("huginn", {}), ("node", {}), ("looped", {"model.kv_sharing": "first_loop"})],
)
def test_inference_flops_are_those_of_one_more_window(spec, settings):
    model = full_size(spec, settings | {"model.loop": "unroll", "model.depth": 4})

    def counted(rows):
        tokens = jax.ShapeDtypeStruct((rows, 128), jnp.int32)
        run = jax.jit(lambda params, tokens: with_parameters(model, params)(tokens))
        return run.lower(parameters(model), tokens).cost_analysis()["flops"]

    assert 128 * model.inference_flops(128) == pytest.approx(counted(2) - counted(1), rel=0.1)


def test_inference_flops_follow_the_loop_budget():
    def flops(budget):
        return full_size("looped:sudoku", {"model.loop_budget": budget}).inference_flops(81)

    one_loop = 2 * 12 * 64**2 + 4 * 81 * 64  # The matrices, and attention's two products.
    assert flops(24) - flops(4) == pytest.approx(20 * one_loop, rel=0.02)


@pytest.mark.parametrize(("key", "values"), SWITCHES.items())
def test_each_switch_changes_the_output(key, values):
    spec = "tim" if key in ("model.activation", "model.mlp_ratio") else "tis"
    layout = {"model.depth": 3, "model.loop": "scan"}  # One block to compile, and not three.
    outputs = [forward(build(spec, layout | {key: value}))(TOKENS) for value in values]
    for i, output in enumerate(outputs):
        assert all(np.abs(output - other).max() > 1e-5 for other in outputs[:i])


def test_a_tensor_that_a_switch_adds_changes_no_other_tensors_noise():
    """Otherwise the test above would pass for a switch that adds weights and never uses them."""
    without, with_conv = (parameters(build("tis", {"model.conv": taps})) for taps in (0, 3))
    assert len(with_conv) > len(without)
    assert all(np.array_equal(value, with_conv[name]) for name, value in without.items())


@pytest.mark.parametrize(
    ("spec", "settings"),
    quick_sample(
        [*CASES, ("huginn", {"model.conv": 0}), ("ouro", {"model.coda": 1})],
        lambda spec, _: spec in ("tis", "tim", "huginn", "ouro"),
    ),
    ids=str,
)
def test_every_parameter_reaches_the_loss(spec, settings):
    """Found without compiling: a parameter that is never read is dead code in the program."""
    model = build(spec, settings | ({"model.loops": 2} if "model.coda" in settings else {}))

    def outputs(params):
        loaded = with_parameters(model, params)
        features = loaded.features(TOKENS)
        return loaded.logits(features), model.spec.exit_gate and loaded.exit_logits(features)

    params = parameters(model)
    main = re.search(r"@main\((.*)\) ->", jax.jit(outputs).lower(params).as_text())
    assert len(re.findall(r"%arg\d+:", main[1])) == len(params)


@pytest.mark.parametrize(
    "spec", quick_sample(["tis", "transformer", "universal"], lambda spec: spec == "tis")
)
def test_a_rematerialised_scan_equals_the_unrolled_loop(spec):
    def gradient(settings):
        model = build(spec, settings)
        loss = jax.grad(lambda params: (with_parameters(model, params)(TOKENS) ** 2).mean())
        traced = jax.jit(loss).trace(parameters(model))
        assert ("remat" in str(traced.jaxpr)) == ("model.remat" in settings)
        return traced.lower().compile()(parameters(model))

    plain, looped = (
        gradient({"model.loop": "unroll"}),
        gradient({"model.loop": "scan", "model.remat": True}),
    )
    for name in plain:
        np.testing.assert_allclose(looped[name], plain[name], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("spec", ["tis", "transformer"])
def test_the_program_does_not_grow_with_depth(spec):
    def size(depth):
        model = full_size(spec, {"model.depth": depth})
        lowered = jax.jit(lambda params: with_parameters(model, params)(TOKENS)).lower(
            parameters(model)
        )
        return len(lowered.as_text().splitlines())

    assert size(48) == size(12) < size(6)


@pytest.mark.parametrize(
    "name", quick_sample(MODELS, lambda name: name in ("tis", "transformer", "mamba", "node"))
)
def test_bfloat16_is_close_to_float32(name):
    exact, fast = (
        forward(build(name, {"model.dtype": t}, noise=0.02))(TOKENS)
        for t in ("float32", "bfloat16")
    )
    assert 0 < np.abs(exact - fast).mean() < 0.03 * np.abs(exact).mean()
