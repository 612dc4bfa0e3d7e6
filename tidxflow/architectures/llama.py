"""The Llama family, with unscaled rotary positions."""

from typing import ClassVar

from ..aliases import JsonObject, Settings
from ..config import ModelConfig
from ..models.mixers.attention import ROTARY_BASE
from .base import Architecture, Module, TheirConfig, our_sizes, their_sizes


class Llama(Architecture):
    title, model_type, class_name, recipe = "Llama", "llama", "LlamaForCausalLM", "llama"
    body, embedding, final_norm = "model", "embed_tokens", "norm"
    modules: ClassVar[dict[str, Module]] = {
        "input_layernorm": Module("first", "norm", ("scale",)),
        "post_attention_layernorm": Module("second", "norm", ("scale",)),
        "self_attn.q_proj": Module("first", "input", ("query",)),
        "self_attn.k_proj": Module("first", "input", ("key",)),
        "self_attn.v_proj": Module("first", "input", ("value",)),
        "self_attn.o_proj": Module("first", "output", ("out",)),
        "mlp.gate_proj": Module("second", "input", ("gate",)),
        "mlp.up_proj": Module("second", "input", ("up",)),
        "mlp.down_proj": Module("second", "output", ("down",)),
    }

    def settings(self, theirs: TheirConfig) -> Settings:
        sizes = our_sizes(theirs)
        theirs.among("hidden_act", "silu", "swish")
        theirs.among("head_dim", sizes["width"] // sizes["heads"])
        theirs.among("partial_rotary_factor", 1)
        return sizes | {
            "kv_heads": theirs.size("num_key_value_heads", sizes["heads"]),
            "rotary_base": theirs.get("rope_theta", ROTARY_BASE),
            "norm_epsilon": theirs.get("rms_norm_eps", 1e-6),
            "attention_bias": theirs.get("attention_bias", False),
            "mlp_bias": theirs.get("mlp_bias", False),
        }

    def their_config(self, m: ModelConfig, context: int, has_biases: bool) -> JsonObject:
        return their_sizes(m, context) | {
            "hidden_act": "silu",
            "num_key_value_heads": m.kv_heads or m.heads,
            "rope_theta": m.rotary_base,
            "rms_norm_eps": m.norm_epsilon,
            "attention_bias": has_biases,
            "mlp_bias": has_biases,
        }

    def required(self, m: ModelConfig) -> Settings:
        # A generated final norm has a shift, and the head has no bias to take it.
        return {
            "norm": "rms",
            "positions": "rotary",
            "block": "sequential",
            "generated_norms": False,
        }
