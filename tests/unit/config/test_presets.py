"""Model presets, and the values that are derived from other keys."""

import pytest
from helpers import ROOT

import tidxflow
from tidxflow.config import build_model, resolve
from tidxflow.config.catalog import MODELS
from tidxflow.models import count_parameters


def test_every_model_has_a_config_file():
    assert {path.stem for path in (ROOT / "configs").glob("*.py")} == set(MODELS)


def test_derived_values_follow_an_override():
    config = tidxflow.get_config("tis")
    config.optimizer.name, config.model.name = "adam", "mamba"
    result = resolve(config)
    assert (result.optimizer.learning_rate, result.optimizer.weight_decay) == (2e-3, 0)
    assert result.model.mixers == ("mamba",)


@pytest.mark.parametrize(
    ("spec", "settings", "activation", "hidden"),
    [
        ("transformer", {"model.width": 96}, "swiglu", 256),
        ("transformer", {}, "swiglu", 688),
        ("transformer:1b", {}, "swiglu", 5504),
        ("tim", {}, "swiglu", 336),
        ("transformer", {"model.mlp_ratio": 4}, "swiglu", 1024),
        ("transformer", {"model.activation": "gelu"}, "gelu", 1024),
        ("tim:relu2", {}, "relu2", 512),
        ("tim:stock", {}, "gelu", 512),
        ("tim:reference", {}, "gelu_tanh", 256),
        ("transformer:llama", {}, "swiglu", 683),
        ("trm", {}, "swiglu", 768),
        ("looped:sudoku", {}, "relu2", 256),
        ("looped:parity,stock", {}, "gelu", 256),
        ("looped:parity", {"model.recipe": "stock"}, "gelu", 256),
    ],
)
def test_the_mlp_keeps_its_size_whatever_the_activation(spec, settings, activation, hidden):
    model = resolve(tidxflow.get_config(spec), settings).model
    assert (model.activation, round(model.width * model.mlp_ratio)) == (activation, hidden)


def test_only_muon_has_the_shorter_momentum_and_a_file_can_undo_it():
    config = tidxflow.get_config("tis")
    assert resolve(config).optimizer.beta1 == 0.8
    assert resolve(config, {"optimizer.name": "adamw"}).optimizer.beta1 == 0.9
    config.optimizer.beta1 = 0.9
    assert resolve(config).optimizer.beta1 == 0.9


def test_an_ignored_key_may_have_the_value_of_either_recipe():
    plain = {"optimizer.name": "adamw"}
    spelt_out = plain | {"model.activation": "relu2", "optimizer.adam_ratio": 0.3}
    config = tidxflow.get_config("tis")
    assert resolve(config, spelt_out) == resolve(config, plain)


def test_124m_has_the_size_of_gpt2():
    config = resolve(tidxflow.get_config("transformer:124m"))
    assert round(count_parameters(build_model(config.model, 50_257)) / 1e6) == 124


@pytest.mark.parametrize("model", ["transformer", "looped", "tis"])
def test_124m_scores_whole_windows_of_the_tokens_that_modded_nanogpt_does(model):
    config = resolve(tidxflow.get_config(f"{model}:124m"))
    assert divmod(config.data.validation_tokens, config.data.seq_len) == (10_240, 0)
    assert (config.model.width, config.model.depth, config.model.heads) == (768, 12, 12)
