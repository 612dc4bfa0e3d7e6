"""GPT-NeoX, with all of a head rotated or none of it."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ..aliases import JsonObject, Settings
from ..config import ModelConfig
from ..models.mixers.attention import QKV, ROTARY_BASE
from .base import Architecture, Module, TheirConfig, our_sizes, their_activation, their_sizes


class GPTNeoX(Architecture):
    title, model_type, class_name = "GPT-NeoX", "gpt_neox", "GPTNeoXForCausalLM"
    body, embedding, final_norm, head = "gpt_neox", "embed_in", "final_layer_norm", "embed_out"
    modules: ClassVar[dict[str, Module]] = {
        "input_layernorm": Module("first", "norm", ("scale",)),
        "post_attention_layernorm": Module("second", "norm", ("scale",)),
        "attention.query_key_value": Module("first", "input", QKV),
        "attention.dense": Module("first", "output", ("out",)),
        "mlp.dense_h_to_4h": Module("second", "input", ("up",)),
        "mlp.dense_4h_to_h": Module("second", "output", ("down",)),
    }

    def settings(self, theirs: TheirConfig) -> Settings:
        share = (
            "rotary_pct" if theirs.get("partial_rotary_factor") is None else "partial_rotary_factor"
        )
        base = theirs.get("rope_theta", theirs.get("rotary_emb_base", ROTARY_BASE))
        rotates = theirs.among(share, 1, 0, default=0.25)
        return our_sizes(theirs) | {
            **({"rotary_base": base} if rotates else {"positions": "none"}),
            "activation": theirs.activation("hidden_act", "gelu"),
            "norm_epsilon": theirs.get("layer_norm_eps", 1e-5),
            "attention_bias": theirs.get("attention_bias", True),
            "mlp_bias": True,
            "block": "parallel" if theirs.get("use_parallel_residual", True) else "sequential",
        }

    def their_config(self, m: ModelConfig, context: int, has_biases: bool) -> JsonObject:
        return their_sizes(m, context) | {
            "hidden_act": their_activation(m),
            "layer_norm_eps": m.norm_epsilon,
            "rotary_pct": float(m.positions == "rotary"),
            "rotary_emb_base": m.rotary_base,
            "use_parallel_residual": m.block == "parallel",
            "hidden_dropout": m.dropout,
            "attention_dropout": 0.0,
        }

    # Rows go by head, then by query, key and value.
    def join(self, parts: Sequence[np.ndarray], heads: int) -> np.ndarray:
        rest, groups = parts[0].shape[:-1], heads if parts[1:] else 1
        return np.stack([x.T.reshape(groups, -1, *rest) for x in parts], 1).reshape(-1, *rest)

    def split(self, whole: np.ndarray, count: int, heads: int) -> list[np.ndarray]:
        rest = whole.shape[1:]
        by_part = whole.reshape(heads if count > 1 else 1, count, -1, *rest).swapaxes(0, 1)
        return [part.reshape(-1, *rest).T for part in by_part]
