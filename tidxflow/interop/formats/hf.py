"""To and from stock Hugging Face architectures: GPT-NeoX and GPT-2."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from ...aliases import JsonObject
from ...config import Config, ModelConfig, build_model
from ...data import Tokenizer
from ...data.hub import hub_file
from ...data.vocabulary import fixed_tokenizer
from ...errors import UserError
from ...inference.trained import WEIGHTS_FILE, TrainedModel
from ...models import LanguageModel, Params, unroll
from ...models.mixers.attention import QKV, ROTARY_BASE
from ...models.norms import EPSILON
from ...models.spec import ModelSpec
from ...workdir import Record
from .base import FORMATS, Compression, Files, Format, Written

Arrays = dict[str, np.ndarray]
_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu2": "relu2"}
# Each module of a GPT-2 layer: our slot, our group, and the tensors that it holds side by side.
_GPT2_LAYER = {
    "ln_1": ("first", "norm", ("scale",)),
    "ln_2": ("second", "norm", ("scale",)),
    "attn.c_attn": ("first", "input", QKV),
    "attn.c_proj": ("first", "output", ("out",)),
    "mlp.c_fc": ("second", "input", ("up",)),
    "mlp.c_proj": ("second", "output", ("down",)),
}


def _gpt2_names() -> Iterator[tuple[str, str, str, Sequence[str]]]:
    """Their name in a layer, then our slot, group and names."""
    for theirs, (slot, group, names) in _GPT2_LAYER.items():
        biases = ["shift" if group == "norm" else f"{name}_bias" for name in names]
        yield f"{theirs}.weight", slot, group, names
        yield f"{theirs}.bias", slot, group, biases


def _obstacles(m: ModelConfig) -> Iterator[str]:
    if m.mixers != ("attention", "mlp"):
        yield f"its mixers are {' and '.join(m.mixers)}, not attention and an MLP"
    step_size = build_model(m, 1).segments["core"].rule.step_size
    if step_size is None:
        yield f"model.step={m.step} is not one block per layer"
    elif m.block == "sequential" and step_size != 1:
        yield "its MLP sees the attention's output before the step size scales it"
    for key, stock in (("norm", "layer"), ("conv", 0), ("qk_norm", False)):
        if getattr(m, key) != stock:
            yield f"model.{key} is {getattr(m, key)} (the `stock` preset avoids this)"
    if m.positions == "learned" and m.block == "parallel":
        yield "neither architecture has both learned positions and a parallel block"


def _layers(model: LanguageModel) -> Iterator[dict[str, Arrays]]:
    """Each layer's plain weights, with every bias present and the step size folded in."""
    for layer in unroll(model):
        found = {slot: own.norm | own.mixer for slot, own in layer.weights.items()}
        for weights in found.values():
            for name in {*QKV, "out", "up", "down"} & weights.keys():
                size = (layer.step_size or 1) if name in ("out", "down") else 1
                bias = weights.get(f"{name}_bias", np.zeros_like(weights[name][0]))
                weights[name], weights[f"{name}_bias"] = weights[name] * size, bias * size
        yield found  # type: ignore[misc]


def _pair(name: str, weight: Any, bias: Any) -> Arrays:
    return {f"{name}.weight": weight, f"{name}.bias": bias}


def _neox_layer(attention: Arrays, mlp: Arrays, heads: int) -> Arrays:
    def fused(suffix: str) -> np.ndarray:  # Rows go by head, then by query, key and value.
        parts = [attention[name + suffix].T for name in QKV]
        rest = parts[0].shape[1:]
        return np.stack([part.reshape(heads, -1, *rest) for part in parts], 1).reshape(-1, *rest)

    return (
        _pair("input_layernorm", attention["scale"], attention["shift"])
        | _pair("post_attention_layernorm", mlp["scale"], mlp["shift"])
        | _pair("attention.query_key_value", fused(""), fused("_bias"))
        | _pair("attention.dense", attention["out"].T, attention["out_bias"])
        | _pair("mlp.dense_h_to_4h", mlp["up"].T, mlp["up_bias"])
        | _pair("mlp.dense_4h_to_h", mlp["down"].T, mlp["down_bias"])
    )


def _gpt2_layer(attention: Arrays, mlp: Arrays, heads: int) -> Arrays:
    layer = {"first": attention, "second": mlp}
    return {
        theirs: np.concatenate([layer[slot][name] for name in ours], -1)
        for theirs, slot, _, ours in _gpt2_names()
    }


def _architecture(config: Config) -> JsonObject:
    m, hidden = config.model, round(config.model.width * config.model.mlp_ratio)
    if m.positions == "learned":
        return {
            "architectures": ["GPT2LMHeadModel"],
            "model_type": "gpt2",
            "n_embd": m.width,
            "n_layer": m.depth,
            "n_head": m.heads,
            "n_inner": hidden,
            "n_positions": m.max_positions,
            "activation_function": _ACTIVATIONS[m.activation],
            "layer_norm_epsilon": EPSILON,
        }
    return {
        "architectures": ["GPTNeoXForCausalLM"],
        "model_type": "gpt_neox",
        "hidden_size": m.width,
        "num_hidden_layers": m.depth,
        "num_attention_heads": m.heads,
        "intermediate_size": hidden,
        "max_position_embeddings": config.data.seq_len,
        "hidden_act": _ACTIVATIONS[m.activation],
        "layer_norm_eps": EPSILON,
        "rotary_pct": float(m.positions == "rotary"),
        "rotary_emb_base": ROTARY_BASE,
        "use_parallel_residual": m.block == "parallel",
    }


def _unrolled(model: LanguageModel, m: ModelConfig) -> Arrays:
    final = model.final_norm.at(1.0)
    embedding, head = model.embedding[...], model.output_table
    if m.head == "factorised":
        embedding, head = embedding @ model.widen[...], head @ model.narrow[...].T
    weights: JsonObject
    if m.positions == "learned":
        convert, layers, norm = _gpt2_layer, "transformer.h", "transformer.ln_f"
        weights = {"transformer.wte.weight": embedding, "lm_head.weight": head}
        weights["transformer.wpe.weight"] = model.positions[...]
    else:
        convert, layers, norm = _neox_layer, "gpt_neox.layers", "gpt_neox.final_layer_norm"
        weights = {"gpt_neox.embed_in.weight": embedding, "embed_out.weight": head}
    weights |= _pair(norm, final["scale"], final["shift"])
    for i, layer in enumerate(_layers(model)):
        converted = convert(layer["first"], layer["second"], m.heads)
        weights |= {f"{layers}.{i}.{name}": value for name, value in converted.items()}
    return {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}


def stock_files(model: LanguageModel, config: Config, tokenizer: Tokenizer) -> Files:
    """The files of a folder that `transformers` loads with no custom code."""
    converted, end = tokenizer.to_huggingface(), tokenizer.end_id
    common = {"vocab_size": tokenizer.vocab_size, "tie_word_embeddings": False}
    common |= {"bos_token_id": end, "eos_token_id": end}  # type: ignore[dict-item]
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.data.seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "eos_token": None if end is None else converted.id_to_token(end),
    }
    return {
        WEIGHTS_FILE: safetensors.numpy.save(_unrolled(model, config.model), {"format": "pt"}),
        "tokenizer.json": converted.to_str(),
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "config.json": json.dumps(_architecture(config) | common, indent=2),
    }


def _gpt2_settings(name: str) -> JsonObject:
    """The model keys of a GPT-2 checkpoint."""
    stored = json.loads(hub_file(name, "config.json").read_text())
    activation = {v: k for k, v in _ACTIVATIONS.items()}.get(stored.get("activation_function"))
    usual = {
        "layer_norm_epsilon": EPSILON,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
    }
    if (
        stored.get("model_type") != "gpt2"
        or not activation
        or any(stored.get(k, v) != v for k, v in usual.items())
    ):
        raise UserError(
            f"hf:{name} is not a plain GPT-2, the only architecture that can be imported."
        )
    return {
        "width": stored["n_embd"],
        "depth": stored["n_layer"],
        "heads": stored["n_head"],
        "mlp_ratio": (stored.get("n_inner") or 4 * stored["n_embd"]) / stored["n_embd"],
        "positions": "learned",
        "max_positions": stored["n_positions"],
        "activation": activation,
        "attention_bias": True,
        "mlp_bias": True,
        "head": "tied" if stored.get("tie_word_embeddings", True) else "plain",
    }


def _gpt2_params(name: str, spec: ModelSpec) -> Arrays:
    found = safetensors.numpy.load_file(hub_file(name, "model.safetensors"))
    stored = {key.removeprefix("transformer."): value for key, value in found.items()}
    params = {"embedding": stored["wte.weight"], "positions": stored["wpe.weight"]}
    params |= {
        "final_norm.base.scale": stored["ln_f.weight"],
        "final_norm.base.shift": stored["ln_f.bias"],
    }
    if not spec.tied_head:
        params["head"] = stored["lm_head.weight"]
    for theirs, slot, group, ours in _gpt2_names():
        stack = np.stack([stored[f"h.{i}.{theirs}"] for i in range(spec.core.loops)])
        for own, part in zip(ours, np.split(stack, len(ours), -1), strict=True):
            params[f"core.block.{slot}.sources.{group}.layers.{own}"] = part
    return {key: value.astype(np.float32) for key, value in params.items()}


@FORMATS.register
class HuggingFace(Format):
    """A stock architecture that `transformers` loads: GPT-NeoX, or GPT-2."""

    usage = 'from transformers import pipeline\n\nprint(pipeline("text-generation", FOLDER)("The"))'

    @classmethod
    def check(cls, config: ModelConfig, compression: Compression) -> None:
        if found := list(_obstacles(config)):
            raise UserError(
                f"This model has no GPT-NeoX or GPT-2 form: {'; '.join(found)}.\n"
                "Export it without --format=hf."
            )
        if any(compression):
            raise UserError(
                "A stock architecture holds plain float32; drop --quantize and --prune."
            )

    @classmethod
    def write(cls, trained: TrainedModel, record: Record, compression: Compression) -> Written:
        return Written(stock_files(trained.model, trained.config, trained.tokenizer), WEIGHTS_FILE)

    @classmethod
    def read_settings(cls, name: str) -> JsonObject:
        return _gpt2_settings(name)

    @classmethod
    def read(cls, name: str, spec: ModelSpec) -> tuple[Params, Tokenizer]:
        tokenizer = fixed_tokenizer(name)
        assert tokenizer is not None
        return _gpt2_params(name, spec), tokenizer
