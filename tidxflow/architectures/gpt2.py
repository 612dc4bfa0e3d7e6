"""GPT-2: learned positions, and matrices that are stored as ours are."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ..aliases import JsonObject, Settings
from ..config import ModelConfig
from ..models.mixers.attention import QKV
from .base import Architecture, Module, TheirConfig, their_activation


class GPT2(Architecture):
    title, model_type, class_name = "GPT-2", "gpt2", "GPT2LMHeadModel"
    body, layers, embedding, positions, final_norm = "transformer", "h", "wte", "wpe", "ln_f"
    modules: ClassVar[dict[str, Module]] = {
        "ln_1": Module("first", "norm", ("scale",)),
        "ln_2": Module("second", "norm", ("scale",)),
        "attn.c_attn": Module("first", "input", QKV),
        "attn.c_proj": Module("first", "output", ("out",)),
        "mlp.c_fc": Module("second", "input", ("up",)),
        "mlp.c_proj": Module("second", "output", ("down",)),
    }

    def settings(self, theirs: TheirConfig) -> Settings:
        theirs.among("scale_attn_weights", True)
        theirs.among("scale_attn_by_inverse_layer_idx", False)
        theirs.among("add_cross_attention", False)
        width, context = theirs.size("n_embd"), theirs.size("n_positions", 1024)
        return {
            "width": width,
            "depth": theirs.size("n_layer"),
            "heads": theirs.size("n_head"),
            "mlp_ratio": theirs.size("n_inner", 4 * width) / width,
            "positions": "learned",
            "max_positions": context,
            "context": context,
            "activation": theirs.activation("activation_function", "gelu_new"),
            "norm_epsilon": theirs.get("layer_norm_epsilon", 1e-5),
            "attention_bias": True,
            "mlp_bias": True,
            "head": "tied" if theirs.get("tie_word_embeddings", True) else "plain",
        }

    def their_config(self, m: ModelConfig, context: int, has_biases: bool) -> JsonObject:
        return {
            "n_embd": m.width,
            "n_layer": m.depth,
            "n_head": m.heads,
            "n_inner": round(m.width * m.mlp_ratio),
            "n_positions": m.max_positions,
            "activation_function": their_activation(m),
            "layer_norm_epsilon": m.norm_epsilon,
            "embd_pdrop": m.dropout,
            "resid_pdrop": m.dropout,
            "attn_pdrop": 0.0,
        }

    def required(self, m: ModelConfig) -> Settings:
        return super().required(m) | {"block": "sequential"}

    def join(self, parts: Sequence[np.ndarray], heads: int) -> np.ndarray:
        return np.concatenate(parts, -1)

    def split(self, whole: np.ndarray, count: int, heads: int) -> list[np.ndarray]:
        return np.split(whole, count, -1)
