"""Loops that share the first one's keys and values, against a loop that is written out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import build, forward
from scipy.special import expit, softmax
from sweeps import quick_sample

from tidxflow import Context, UserError
from tidxflow.architectures.writing import choose_architecture
from tidxflow.config import build_model, get_config, resolve
from tidxflow.inference.prefill import PrefillShape, prefill
from tidxflow.inference.reasoning import reason
from tidxflow.interop.shared_config import shared_config
from tidxflow.interop.tying import tie
from tidxflow.models import parameters, with_parameters
from tidxflow.models.decoding import cache_size
from tidxflow.models.depth import Backprop, Schedule
from tidxflow.models.exits import decode_until_settled

TOKENS = np.random.default_rng(0).integers(50, size=(2, 11))
SHARED = {"model.kv_sharing": "first_loop", "model.loops": 3}
WINDOW = SHARED | {"model.kv_window": 4}
BY_HAND = {"model.conv": 0, "model.heads": 4, "model.kv_heads": 2, "model.positions": "none"}
slow = pytest.mark.slow


def by_hand(model, tokens, loops, window):
    """The logits of `looped` in float64, one query at a time."""
    p = {name: np.float64(x) for name, x in parameters(model).items()}
    blocks = [jax.tree.map(np.float64, block.at(1.0)) for block in model.core.blocks]

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * scale

    def attend(query, keys, values):
        return softmax(keys @ query / np.sqrt(8)) @ values

    h = 0
    first = {}
    for loop in range(loops):
        h = h + p["embedding"][tokens]
        for number, block in enumerate(blocks):
            w = block["first"].mixer
            u = norm(h, block["first"].norm["scale"])
            q, k, v = ((u @ w[name]).reshape(len(u), -1, 8) for name in ("query", "key", "value"))
            first_k, first_v = first.setdefault(number, (k, v))
            y = np.zeros_like(q)
            for t, head in np.ndindex(q.shape[:2]):
                seen = (slice(t + 1), head // 2)
                y[t, head] = attend(q[t, head], first_k[seen], first_v[seen])
                if loop and window:
                    near = (slice(max(t + 1 - window, 0), t + 1), head // 2)
                    gate = expit(q[t, head] @ w["window_gate"][head] + w["window_gate_bias"][head])
                    y[t, head] += gate * (attend(q[t, head], k[near], v[near]) - y[t, head])
            h = h + y.reshape(len(u), -1) @ w["out"]
            w = block["second"].mixer
            u = norm(h, block["second"].norm["scale"])
            h = h + (u @ w["up"]) * (u @ w["gate"]) * expit(u @ w["gate"]) @ w["down"]
        h = norm(h, p["core.loop_norm.base.scale"])
    return h @ p["head"].T


@pytest.mark.parametrize(
    ("window", "extra"),
    [
        (0, {"model.core_blocks": 2}),
        (4, {}),
        pytest.param(20, {"model.loop": "scan", "model.remat": True}, marks=slow),
        pytest.param(1, {"model.loops": 1}, marks=slow),
    ],
    ids=str,
)
def test_the_full_pass_is_the_formula(window, extra):
    model = build("looped", SHARED | BY_HAND | {"model.kv_window": window} | extra)
    expected = [by_hand(model, row, model.spec.core.loops, window) for row in TOKENS]
    np.testing.assert_allclose(forward(model)(TOKENS), expected, atol=2e-4)


@slow
def test_each_row_may_have_its_own_sampled_count():
    model = build("looped", WINDOW | BY_HAND)

    @jax.jit
    def logits_by_loop(model, counts):
        schedule = Schedule(counts.max(), 5, counts[:, None])
        output = model.forward(TOKENS, schedule=schedule, gradient=Backprop(2), save_states=True)
        return model.logits(output.states)

    for counts in ([4, 2], [1, 1], [1, 5]):
        logits = logits_by_loop(model, np.array(counts))
        for row, count in enumerate(counts):
            for loop in range(count):  # A row takes part in the last loops.
                expected = by_hand(model, TOKENS[row], loop + 1, 4)
                actual = logits[max(counts) - count + loop, row]
                np.testing.assert_allclose(actual, expected, atol=2e-4)


@slow
def test_packed_examples_are_kept_apart():
    model = build("looped", WINDOW | BY_HAND)
    context = Context(positions=np.array([[*range(5), *range(6)]]))
    actual = jax.jit(lambda model: model.logits(model.features(TOKENS[:1], context)))(model)
    expected = [by_hand(model, example, 3, 4) for example in np.split(TOKENS[0], [5])]
    np.testing.assert_allclose(actual[0], np.concatenate(expected), atol=2e-4)


@slow
@pytest.mark.parametrize("last", [1, 2])
def test_truncation_stops_the_states_gradient_and_not_that_of_the_keys(last):
    settings = SHARED | BY_HAND | {"model.second_mixer": "none", "model.heads": 1}
    model = build("looped", settings | {"model.kv_heads": 1})
    hidden = np.triu(np.full((11, 11), -np.inf), 1)

    def norm(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale

    def written_out(params):
        weights = with_parameters(model, params).core.block.at(1.0)["first"]
        w = weights.mixer
        h = 0.0
        for loop in range(3):
            if loop == 3 - last:
                h = jax.lax.stop_gradient(h)
            h = h + params["embedding"][TOKENS]
            u = norm(h, weights.norm["scale"])
            if loop == 0:
                k, v = u @ w["key"], u @ w["value"]
            h = h + jax.nn.softmax(u @ w["query"] @ k.mT / 32**0.5 + hidden) @ v @ w["out"]
            h = norm(h, params["core.loop_norm.base.scale"])
        return jnp.sin(h).mean()

    def ours(params):
        output = with_parameters(model, params).forward(TOKENS, gradient=Backprop(last))
        return jnp.sin(output.features).mean()

    actual, expected = (jax.jit(jax.grad(f))(parameters(model)) for f in (ours, written_out))
    for name, gradient in expected.items():
        np.testing.assert_allclose(actual[name], gradient, atol=1e-5, err_msg=name)
    (of_keys,) = (x for name, x in actual.items() if name.endswith(".key"))
    assert np.abs(of_keys).max() > 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    quick_sample(
        [
            ("tis", WINDOW),
            ("huginn", SHARED | {"model.core_blocks": 2}),
            ("node", WINDOW | {"model.step": "heun"}),
            ("universal", SHARED),
            ("transformer", SHARED),
        ],
        lambda name, _: name == "tis",
    ),
    ids=str,
)
def test_uneven_prefill_early_exit_and_decoding_equal_the_full_pass(name, settings):
    model = build(name, settings)
    lengths = np.array([7, 2])
    places = (np.arange(2)[:, None], lengths[:, None] + np.arange(3))

    @jax.jit
    def decode(model):
        cache = prefill(model, np.pad(TOKENS, ((0, 0), (0, 1))), lengths, PrefillShape(2, 4, False))
        tokens = TOKENS[places]
        first, cache, _ = decode_until_settled(model, tokens[:, :1], cache, lengths, -1.0)
        rest, _ = model.decode(tokens[:, 1:], cache, lengths + 1)
        return jnp.concatenate([first, jax.nn.log_softmax(rest)], 1)

    expected = jax.nn.log_softmax(forward(model)(TOKENS))[places]
    np.testing.assert_allclose(decode(model), expected, atol=2e-4)


@slow
def test_a_skipped_loops_window_gets_the_deepest_entry_after_its_own():
    model = build("looped", WINDOW | BY_HAND)

    @jax.jit
    def exit_at_once(model):
        _, before = model.decode(TOKENS[:, :5], model.init_cache(2, 8), 0)
        return before, *decode_until_settled(model, TOKENS[:, 5:6], before, 5, np.inf)

    before, log_probs, after, loops = exit_at_once(model)
    assert loops.tolist() == [1, 1]
    expected = jax.nn.log_softmax(by_hand(model, TOKENS[0], 1, 4)[5])
    np.testing.assert_allclose(log_probs[0, 0], expected, atol=2e-4)
    old, new = (cache["core"].states[0]["first"].mixer.keys for cache in (before, after))
    np.testing.assert_array_equal(new[..., :-1, :], old[..., 1:, :])
    for window in new:
        shared = after["core"].keys[0]["first"].keys[0]
        np.testing.assert_array_equal(window[..., -1, :], shared[..., 5, :])


@slow
def test_convert_can_add_shared_keys_and_a_window():
    source = build("looped", BY_HAND | {"model.loops": 3})
    config = resolve(get_config("looped:tiny"), BY_HAND | {"model.loops": 3})
    model = build_model(shared_config(config, WINDOW).model, 50)
    model = with_parameters(model, tie(source, model, None, 0))
    for name, value in parameters(source).items():
        np.testing.assert_allclose(parameters(model)[name], value, atol=1e-6)
    np.testing.assert_allclose(
        forward(model)(TOKENS)[0], by_hand(model, TOKENS[0], 3, 4), atol=2e-4
    )


def test_four_loops_keep_at_most_a_third_of_the_cache():
    def size(settings):
        config = resolve(get_config("looped"), {"model.loops": 4} | settings)
        return cache_size(build_model(config.model, 256))

    entry = 2 * 256 * 4  # A key and a value, in float32.
    convolutions = 4 * 2 * 2 * 256 * 4  # Two inputs of two sublayers, in each loop.
    own = size({})
    assert own == (4 * entry, convolutions)
    assert size({"model.kv_sharing": "first_loop"}) == (entry, convolutions)
    windowed = size({"model.kv_sharing": "first_loop", "model.kv_window": 16})
    assert windowed == (entry, convolutions + 4 * 16 * entry)
    assert np.dot(windowed, (256, 1)) <= np.dot(own, (256, 1)) / 3
    assert cache_size(build_model(resolve(get_config("deq")).model, 256)) is None


@slow
@pytest.mark.parametrize("window", [0, 8])
def test_the_flops_are_those_that_xla_counts(window):
    settings = SHARED | {"model.loops": 4, "model.kv_window": window, "model.second_mixer": "none"}
    model = build_model(resolve(get_config("looped"), settings).model, 50)
    tokens = np.zeros((4, 64), np.int32)
    gradient = jax.grad(lambda params: jnp.square(with_parameters(model, params)(tokens)).sum())
    counted = jax.jit(gradient).lower(parameters(model)).compile().cost_analysis()["flops"]
    assert model.training_flops(4, 64) == pytest.approx(counted, rel=0.05)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("mamba", "the mixer attention"), ("deq", "needs loops"), ("looped:sudoku", "has none")],
)
def test_a_model_with_no_kv_cache_is_refused(name, reason):
    with pytest.raises(UserError, match=f"kv_sharing.*{reason}"):
        resolve(get_config(name), {"model.kv_sharing": "first_loop"})


def test_a_window_needs_shared_keys():
    with pytest.raises(UserError, match="model.kv_sharing=first_loop"):
        resolve(get_config("looped"), {"model.kv_window": 4})


def test_what_would_run_each_loop_on_its_own_keys_is_refused():
    config = resolve(get_config("transformer:tiny,llama"), SHARED | {"model.sharing": "shared"})
    model = build_model(config.model, 50)
    with pytest.raises(UserError, match="kv_sharing"):
        choose_architecture(config.model)
    with pytest.raises(UserError, match="kv_sharing"):
        reason(model, TOKENS)


@slow
def test_onnx_has_no_form_for_shared_keys():
    pytest.importorskip("onnx")
    from tidxflow.interop.onnx_graph.model import obstacles

    config = resolve(get_config("transformer:tiny,llama"), SHARED | {"model.sharing": "shared"})
    assert list(obstacles(build_model(config.model, 50))) == ["model.kv_sharing"]
