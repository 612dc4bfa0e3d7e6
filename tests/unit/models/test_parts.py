"""A researcher's own parts inside a model."""

import jax
import numpy as np
import pytest
from helpers import ROOT, build, forward, tiny
from sweeps import quick_sample

from tidxflow.config import build_optimizer, build_spec
from tidxflow.config.catalog import MODELS
from tidxflow.inference.compression import pack
from tidxflow.models import Context, declared, parameters, unroll, with_parameters
from tidxflow.optimizers import Optimizer

TOKENS = np.random.default_rng(0).integers(50, size=(2, 12))
MOMENTUM = {"model.step": "my_rule:Momentum"}


@pytest.fixture(autouse=True)
def examples(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def logits(model):
    return forward(model)(TOKENS)


def test_a_users_rule_reads_its_option():
    def with_friction(value):
        return logits(build("tim", MOMENTUM | {"model.options": {"friction": value}}))

    np.testing.assert_allclose(with_friction(1), logits(build("tim")), atol=1e-6)
    np.testing.assert_array_equal(with_friction(0.5), logits(build("tim", MOMENTUM)))
    assert np.abs(with_friction(0.5) - with_friction(1)).max() > 0.01


def test_a_users_rule_decodes_from_a_cache():
    model = build("tis", MOMENTUM)
    decode = jax.jit(lambda model, *rest: model.decode(*rest))
    first, cache = decode(model, TOKENS[:, :7], model.init_cache(2, 12), 0)
    second, _ = decode(model, TOKENS[:, 7:], cache, 7)
    np.testing.assert_allclose(np.concatenate([first, second], 1), logits(model), atol=1e-4)


def test_a_subclass_of_attention_keeps_rotary_positions():
    own = build("tim", {"model.first_mixer": "user_parts:MyAttention"})
    np.testing.assert_array_equal(logits(own), logits(build("tim")))


def test_a_users_tensors_may_have_our_names():
    theirs = build("albert", {"model.first_mixer": "user_parts:OurNames"})
    renamed = {
        name.replace("mixer_norm.base.norm_scale", "a.base.one").replace(
            "mixer_conv.base.conv", "b.base.two"
        ): value
        for name, value in parameters(theirs).items()
    }
    other = build("albert", {"model.first_mixer": "user_parts:OtherNames"})
    np.testing.assert_array_equal(logits(theirs), logits(with_parameters(other, renamed)))


def test_each_call_of_dropout_draws_a_new_mask():
    context, ones = Context(dropout_key=jax.random.key(0)), np.ones((4, 1000))
    masks = [context.dropout(ones, 0.5) for _ in range(3)]
    masks += [context.child(i).dropout(ones, 0.5) for i in range(3)]
    correlations = np.corrcoef(np.reshape(masks, (6, -1))) - np.eye(6)
    assert np.abs(correlations).max() < 0.06


@pytest.mark.parametrize("name", MODELS)
def test_two_builds_are_one_pytree(name, corpus):
    first, second = (build_spec(tiny(name, corpus).model) for _ in range(2))
    assert first == second and hash(first) == hash(second)
    assert jax.tree.structure(build(name)) == jax.tree.structure(build(name))


@pytest.mark.parametrize("settings", [{}, {"model.lora_rank": 2, "train.init_from": "x"}], ids=str)
def test_low_rank_factors_are_treated_as_matrices(settings, corpus):
    model = build("tim" if settings else "recursive", settings)
    spec = build_optimizer(tiny("tim" if settings else "recursive", corpus, settings))
    factors = [name for name in declared(model) if name.split(".")[-2:-1] in (["down"], ["up"])]
    labels, stored = (
        Optimizer(spec, declared(model)).labels,
        pack(parameters(model), declared(model), "int8", 0),
    )
    assert len(factors) == 14 and all(labels[name] == "matrices" for name in factors)
    assert all(stored[f"{name}:values"].dtype == np.int8 for name in factors)


@pytest.mark.parametrize(
    ("name", "settings"),
    quick_sample(
        [("tis", {"model.unshared_ends": True, "model.depth": 4}), ("node", {}), ("recursive", {})],
        lambda name, _: name == "tis",
    ),
    ids=str,
)
def test_the_unrolled_layers_are_the_model(name, settings):
    model = build(name, settings)

    @jax.jit
    def by_layers(layers):
        x = model.embed(TOKENS)
        for layer, weights in zip(plain, layers, strict=True):
            block = model.segments[layer.segment.name].block
            x += layer.step_size * block(weights, x, None, Context())[0]
        return model.logits(model.read_out(x))

    plain = list(unroll(model))
    np.testing.assert_allclose(by_layers([p.weights for p in plain]), logits(model), atol=1e-4)
