"""Learning rate schedules and optimizers."""

import jax
import numpy as np
import optax
import pytest
from helpers import tiny

from tidxflow.config import build_model, build_optimizer
from tidxflow.kernels.execution import Preferences, plan_for_platform
from tidxflow.models import Tensor, declared
from tidxflow.optimizers import Optimizer
from tidxflow.optimizers.muon import scale_by_muon


def first_update(optimizer, params, grads):
    """The parameters after step 1, at a peak learning rate of 0.5."""

    @jax.jit
    def update(params, grads):
        return optimizer.update(params, optimizer.init(params), grads, 1, 0.5)[0]

    return jax.device_get(update(params, grads))


def test_the_schedule(corpus):
    config = tiny("tis", corpus, {"train.steps": 1000, "optimizer.learning_rate": 1})
    found = [build_optimizer(config).schedule(step) for step in (1, 15, 30, 401, 701, 1000)]
    np.testing.assert_allclose(found, [1 / 30, 0.5, 1, 1, 0.5, 1 / 600], rtol=1e-6)


def test_the_cosine_schedule(corpus):
    config = tiny("tis", corpus, {"train.steps": 1000, "optimizer.schedule": "cosine"})
    steps = np.array([1, 30, 200, 515, 900, 1000])
    expected = np.where(steps < 30, steps / 30, (1 + np.cos(np.pi * (steps - 30) / 971)) / 2)
    found = build_optimizer(config).schedule(steps)
    np.testing.assert_allclose(found, expected, atol=2e-4)
    assert found[-1] > 0


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_muon_equals_that_of_optax(target):
    shapes = [(16, 16), (3, 16, 64), (64, 16), (11, 16), (16, 11), (2, 16, 2), (1, 5)]
    rng, last_two = np.random.default_rng(0), optax.contrib.MuonDimensionNumbers(-2, -1)
    theirs = optax.chain(
        optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=[last_two] * len(shapes)),
        optax.stateless(lambda u, _: [x * max(1, x.shape[-1] / x.shape[-2]) ** 0.5 for x in u]),
    )
    # Singular values from 1 down to 1e-4, as real gradients have.
    steps = [
        [np.float32(rng.normal(size=s) * np.geomspace(1, 1e-4, s[-2])[:, None]) for s in shapes]
        for _ in range(3)
    ]
    found = []
    for rule in scale_by_muon(0.9, plan_for_platform(Preferences(), target)), theirs:
        state, update = rule.init(steps[0]), jax.jit(rule.update)
        for grads in steps:
            updates, state = update(grads, state)
        found.append(jax.device_get(updates))
    for x, y in zip(*found, strict=True):
        assert np.linalg.norm(x - y) < 2e-3 * np.linalg.norm(y)


@pytest.mark.parametrize("name", ["adam", "adamw", "lion", "muon"])
def test_the_first_update_of_each_optimizer(name, corpus):
    settings = {"optimizer.name": name, "optimizer.learning_rate": 0.5, "optimizer.adam_ratio": 0.3}
    config = tiny("tis", corpus, settings)
    tensors = {"w": Tensor((2, 8, 32), role="matrix"), "b": Tensor((8,))}
    optimizer = Optimizer(build_optimizer(config), tensors)
    rng = np.random.default_rng(0)
    params, grads = ({"w": rng.normal(size=(2, 8, 32)), "b": rng.normal(size=8)} for _ in range(2))
    new = first_update(optimizer, params, grads)
    moved = {key: (params[key] - new[key]) / 0.5 for key in params}
    direction = moved["w"] - 0.1 * (name != "adam") * params["w"]
    np.testing.assert_allclose(
        moved["b"], np.sign(grads["b"]) * (0.3 if name == "muon" else 1), atol=1e-3
    )
    if name == "muon":  # Each layer's gradient, with its singular values near sqrt(32 / 8).
        u, _, vt = np.linalg.svd(grads["w"], full_matrices=False)
        np.testing.assert_allclose(u.mT @ direction @ vt.mT / 2, [np.eye(8)] * 2, atol=0.35)
    else:
        np.testing.assert_allclose(direction, np.sign(grads["w"]), atol=1e-2)


@pytest.mark.parametrize("asked", [False, True])
def test_decay_reaches_the_generators_of_matrices_only_if_asked(asked, corpus):
    config = tiny("node", corpus, {"optimizer.decay_generators": True} if asked else {})
    tensors = declared(build_model(config.model, 256))
    optimizer = Optimizer(build_optimizer(config), tensors)
    params = {name: np.ones(tensor.shape, np.float32) for name, tensor in tensors.items()}
    no_grads = jax.tree.map(np.zeros_like, params)
    new = first_update(optimizer, params, no_grads)
    generators = {name for name, x in params.items() if ".generator." in name and x.ndim == 3}
    assert len(generators) >= 4
    for name, tensor in tensors.items():
        decays = tensor.role == "matrix" or (asked and name in generators)
        np.testing.assert_allclose(new[name], 1 - 0.5 * 0.1 * decays, rtol=1e-6, err_msg=name)
