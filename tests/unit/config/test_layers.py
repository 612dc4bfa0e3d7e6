"""A config is merged from layers, and each value knows the one that set it."""

import pytest

import tidxflow
from tidxflow import UserError
from tidxflow.config import Config, resolve
from tidxflow.config.layers import Layer


def test_each_value_knows_its_layer():
    editable = tidxflow.get_config("linformer:small,stock")
    editable.train.steps = 5
    config = resolve(editable, {"seed": 42})
    assert {
        "train.batch_size": Layer.DEFAULT,
        "model.first_mixer": Layer.MODEL,
        "model.norm": Layer.RECIPE,
        "optimizer.learning_rate": Layer.DERIVED,
        "model.width": Layer.PRESET,
        "train.steps": Layer.FILE,
        "seed": Layer.FLAG,
    }.items() <= {key: config.layer(key) for key in config.flat()}.items()


def test_a_declared_default_is_what_a_new_run_gets():
    config = resolve(tidxflow.get_config("transformer"))
    declared = Config().flat()
    differing = {key for key, value in config.flat().items() if value != declared[key]}
    of_the_optimizer = {"optimizer.learning_rate", "optimizer.weight_decay", "optimizer.beta1"}
    assert differing == {"model.name", "model.mlp_ratio"} | of_the_optimizer


@pytest.mark.parametrize(
    ("spec", "settings", "loops"),
    [
        ("tis:tiny,elastic", {"train.min_loops": 6}, 6),
        ("tis:elastic", {"train.max_loops": 4}, 4),
        ("tis:elastic", {}, 6),
        ("parcae:tiny", {"train.min_loops": 6}, 6),
        ("looped:copy", {"train.min_loops": 20}, 20),
    ],
)
def test_the_default_loop_count_is_one_that_training_samples(spec, settings, loops):
    model = resolve(tidxflow.get_config(spec), settings).model
    assert (model.loops, model.depth) == (loops, model.prelude + loops + model.coda)


def test_a_chosen_loop_count_that_is_never_trained_is_refused():
    with pytest.raises(UserError, match="only with 6 to 8 loops"):
        resolve(tidxflow.get_config("tis:elastic"), {"train.min_loops": 6, "model.loops": 2})


@pytest.mark.parametrize("weights", ["ptb=1e308,lm1b=1e308", "ptb=1e-320,lm1b=1", "ptb=nan"])
def test_an_extreme_mixture_weight_is_refused(weights):
    with pytest.raises(UserError, match="NAME=WEIGHT"):
        resolve({}, {"data.mix": weights})
