"""Sampled loop counts, truncated backpropagation and early exit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import build, forward
from scipy.special import rel_entr, softmax
from sweeps import quick_sample

from tidxflow.models import Context, parameters, with_parameters
from tidxflow.models.depth import Backprop, Schedule
from tidxflow.models.exits import decode_until_settled

TOKENS = np.random.default_rng(0).integers(50, size=(2, 12))
settle = jax.jit(decode_until_settled)


@pytest.mark.parametrize(
    "spec", quick_sample(["tis:elastic", "huginn"], lambda spec: spec == "tis:elastic")
)
def test_one_program_gives_each_drawn_count_the_gradient_of_that_model(spec):
    def loss(model, params, schedule=None):
        output = with_parameters(model, params).forward(TOKENS, schedule=schedule)
        return jnp.sin(output.features).mean()

    model = build(spec, {"model.loops": 4})
    gradient = jax.jit(jax.grad(lambda params, n: loss(model, params, Schedule(n, 5))))
    for count in (1, 3):
        fixed = build(spec, {"model.loops": count, "train.min_loops": 1})
        expected = jax.jit(jax.grad(lambda params, m=fixed: loss(m, params)))(parameters(model))
        for name, found in gradient(parameters(model), count).items():
            np.testing.assert_allclose(found, expected[name], atol=1e-5, rtol=1e-3)
    assert gradient._cache_size() == 1


def test_truncation_stops_the_gradient_at_the_state_before_the_last_loops():
    model = build("looped", {"model.loops": 4})

    def by_hand(params):
        loaded = with_parameters(model, params)
        e, h = loaded.embed(TOKENS), jnp.zeros((*TOKENS.shape, 32))
        for i in range(4):
            h = jax.lax.stop_gradient(h) if i == 2 else h
            h = loaded.core.one_loop(h, i, Schedule.fixed(4), e, None, Context())[0]
        return jnp.sin(h).mean()

    def truncated(params):
        output = with_parameters(model, params).forward(TOKENS, gradient=Backprop(last=2))
        return jnp.sin(output.features).mean()

    expected, found = (jax.jit(jax.grad(f))(parameters(model)) for f in (by_hand, truncated))
    assert np.abs(found["embedding"]).max() > 1e-4
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6, rtol=1e-3)


def test_each_row_takes_its_own_loops():
    model = build("parcae", {"model.loops": 3})
    schedule = Schedule(jnp.int32(3), 5, row_loops=jnp.array([[1], [3]]))

    @jax.jit
    def logits(model):
        return model.logits(model.forward(TOKENS, schedule=schedule, gradient=Backprop(2)).features)

    found = logits(model)
    for row, count in enumerate((1, 3)):
        fixed = with_parameters(build("parcae", {"model.loops": count}), parameters(model))
        np.testing.assert_allclose(found[row], forward(fixed)(TOKENS)[row], atol=1e-4)


def test_a_token_exits_at_the_first_loop_whose_prediction_has_settled():
    model, token = build("huginn:relu2", {"model.loops": 6}), TOKENS[:1, 1:2]
    by_loop = jax.jit(lambda model: model.logits(model.by_loop(token)[1]))(model)
    chances = softmax(np.float64(by_loop)[:, 0, 0], -1)
    moves = rel_entr(np.vstack([np.full(50, 1 / 50), chances[:-1]]), chances).sum(-1)
    threshold = 1.01 * moves[3]
    log_probs, cache, (loops,) = settle(model, token, model.init_cache(1, 4), 0, threshold)
    assert 1 < loops == np.argmax(moves < threshold) + 1 <= 4
    np.testing.assert_allclose(np.exp(log_probs[0, 0]), chances[loops - 1], atol=1e-5)
    for slots in jax.tree.leaves(cache["core"]):  # Skipped loops hold the deepest entry.
        assert np.abs(slots[-1]).max() > 0 and np.array_equal(slots[-1], slots[loops - 1])


def test_an_early_exit_keeps_what_deeper_loops_stored_for_earlier_tokens():
    model = build("huginn", {"model.loops": 3})
    _, deep, _ = settle(model, TOKENS[:1, :1], model.init_cache(1, 4), 0, -1.0)
    _, cache, loops = settle(model, TOKENS[:1, 1:2], deep, 1, 1e9)
    assert loops == 1
    for old, new in zip(*(c["core"][0]["first"].mixer for c in (deep, cache)), strict=True):
        assert np.array_equal(new[..., 0, :], old[..., 0, :]) and not np.allclose(old[0], old[2])
        assert new[0, ..., 1, :].all() and (new[..., 1, :] == new[0, ..., 1, :]).all()
