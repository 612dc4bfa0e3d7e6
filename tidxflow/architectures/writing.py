"""Writes one of our models, unrolled, as the files of an architecture."""

import json
from collections.abc import Iterator

import numpy as np
import safetensors.numpy

from ..config import Config, ModelConfig, build_model
from ..data import Tokenizer
from ..models import LanguageModel, Layer, unroll
from . import ARCHITECTURES
from .base import Architecture
from .reading import WEIGHTS_FILE

Arrays = dict[str, np.ndarray]


def nearest_architecture(m: ModelConfig) -> Architecture:
    if m.activation == "swiglu":
        return ARCHITECTURES["llama"]
    return ARCHITECTURES["gpt2" if m.positions == "learned" else "gpt_neox"]


def obstacles(m: ModelConfig) -> Iterator[str]:
    if m.mixers != ("attention", "mlp"):
        yield f"its mixers are {' and '.join(m.mixers)}, not attention and an MLP"
    core = build_model(m, 1).segments["core"]
    if core.rule.step_size is None:
        yield f"model.step={m.step} is not one block per layer"
    elif core.rule.step_size != 1 and (m.block == "sequential" or m.core_blocks > 1):
        yield "a later mixer sees an earlier one's output before the step size scales it"
    if not core.spec.is_plain:
        yield "its loops have an injection, a norm or a conditioning of their own"
    yield from nearest_architecture(m).obstacles(m)


def _plain(layer: Layer, a: Architecture, has_shift: bool) -> dict[str, Arrays]:
    """With every bias present; the step size, and a shift that has no place, are folded in."""
    found = {
        slot: {name: np.asarray(x) for name, x in (own.norm | own.mixer).items()}
        for slot, own in layer.weights.items()
    }
    for module in (module for module in a.modules.values() if module.group != "norm"):
        own = found[module.slot]
        for name, bias in zip(module.names, module.biases, strict=True):
            own.setdefault(bias, np.zeros_like(own[name][0]))
            if module.group == "output":
                own |= {key: own[key] * (layer.step_size or 1) for key in (name, bias)}
            elif "shift" in own and not has_shift:
                own[bias] = own[bias] + own["shift"] @ own[name]
    return found


def _tensors(model: LanguageModel, a: Architecture, heads: int) -> tuple[Arrays, bool]:
    """Also whether the layers have biases."""
    assert model.final_norm
    spec, final = model.spec, model.final_norm.at(1.0)
    embedding, head = model.embedding[...], model.output_table
    embedding = embedding * spec.width**0.5 if spec.scaled_embedding else embedding
    if spec.factorised_width:
        embedding, head = embedding @ model.widen[...], head @ model.narrow[...].T
    body = {f"{a.embedding}.weight": embedding, f"{a.final_norm}.weight": final["scale"]}
    body |= {f"{a.final_norm}.bias": final["shift"]} if spec.norm.centred else {}
    body |= {f"{a.positions}.weight": model.positions[...]} if a.positions else {}
    biases = {}
    for i, layer in enumerate(unroll(model)):
        own = _plain(layer, a, spec.norm.centred)
        for theirs, module in a.modules.items():
            name, found = f"{a.layers}.{i}.{theirs}", own[module.slot]
            body[f"{name}.weight"] = a.join([found[key] for key in module.names], heads)
            if spec.norm.centred or module.group != "norm":
                biases[f"{name}.bias"] = a.join([found[key] for key in module.biases], heads)
    has_biases = spec.norm.centred or any(bias.any() for bias in biases.values())
    named = {f"{a.body}.{name}": x for name, x in (body | biases if has_biases else body).items()}
    named |= {} if np.array_equal(head, embedding) else {f"{a.head}.weight": head}
    return {name: np.ascontiguousarray(x, np.float32) for name, x in named.items()}, has_biases


def stock_files(
    model: LanguageModel, config: Config, tokenizer: Tokenizer
) -> dict[str, bytes | str]:
    """The files of a folder that `transformers` loads with no custom code."""
    m, a = config.model, nearest_architecture(config.model)
    tensors, has_biases = _tensors(model, a, m.heads)
    converted, end = tokenizer.to_huggingface(), tokenizer.end_id
    theirs = {
        "architectures": [a.class_name],
        "model_type": a.model_type,
        **a.their_config(m, config.data.seq_len, has_biases),
        "vocab_size": tokenizer.vocab_size,
        "tie_word_embeddings": f"{a.head}.weight" not in tensors,
        "bos_token_id": next(iter(tokenizer.start_ids), end),
        "eos_token_id": list(tokenizer.end_ids) if tokenizer.end_ids[1:] else end,
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": config.data.seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "eos_token": None if end is None else converted.id_to_token(end),
    }
    return {
        WEIGHTS_FILE: safetensors.numpy.save(tensors, {"format": "pt"}),
        "tokenizer.json": converted.to_str(),
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "config.json": json.dumps(theirs, indent=2),
    }
