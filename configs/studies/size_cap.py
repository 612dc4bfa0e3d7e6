"""For a fixed number of stored bytes, which model is best? `size_cap_shapes` chose the shapes."""

from typing import Any

TOKENS_PER_PARAMETER = (10, 40, 160)
_PARAMETERS = 46_624  # Of the transformer, whose file sets the cap.
_TOKENS_PER_STEP = 8 * 128
# The middle of each search. Four times the steps want about half the rate.
_RATES = {10: 0.04, 40: 0.02, 160: 0.01}

_TRANSFORMER = {"config": "transformer", "model.width": 32, "model.depth": 3}
_MIDDLE_TWICE = {
    "model.prelude": 1,
    "model.loops": 2,
    "model.coda": 1,
    "model.inject": "add",
    "model.loop_norm": True,
}
_SHARED = {
    "looped": {"config": "looped"} | _MIDDLE_TWICE,
    "looped late": {"config": "looped", "train.loops_from": 0.6} | _MIDDLE_TWICE,
    "tis": {"config": "tis"} | _MIDDLE_TWICE,
}
_INT4_NOISE = {"train.quantization_noise": "int4"}


def _variants(ratio: int) -> dict[str, Any]:
    """The models that train on `ratio` tokens for each parameter."""
    budget = {
        "group": f"{ratio} tokens per parameter",
        "train.steps": round(ratio * _PARAMETERS / _TOKENS_PER_STEP),
        "optimizer.learning_rate": _RATES[ratio],
    }
    control = f"transformer, {ratio}"
    same_size = {"match": {"to": control, "on": "bytes"}}
    shared = {f"{name}, {ratio}": model | budget | same_size for name, model in _SHARED.items()}
    return {control: _TRANSFORMER | budget, **shared}


def get_config() -> dict[str, Any]:
    variants: dict[str, Any] = {}
    for ratio in TOKENS_PER_PARAMETER:
        variants |= _variants(ratio)
    for name in ("transformer", "looped", "tis"):
        variants[f"{name} with noise, 40"] = variants[f"{name}, 40"] | _INT4_NOISE
    return {
        "settings": {
            "data.name": "wikitext2",
            "data.validation_tokens": 262_144,
            "model.heads": 2,
            "model.head": "tied",
            "train.log_every": 100,
            "train.eval_every": 2000,
            "train.sample_tokens": 0,
            "checkpoint.every": 2000,
        },
        "variants": variants,
        "evaluations": {"int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}},
        "search": (0.5, 1, 2),
        "seeds": (42, 123, 456),
    }
