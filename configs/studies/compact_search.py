"""Which shape and recipe should `compact` have? `tis` and the transformer get as many trials.

Each has two small ones, and two of the full 15 TFLOP.
"""

from typing import Any

_TIS = {
    "config": "tis",
    "model.prelude": 1,
    "model.loops": 2,
    "model.coda": 1,
    "model.inject": "add",
    "model.loop_norm": True,
}
_NO_ATTENTION = {"model.first_mixer": "ssm", "model.second_mixer": "mlp"}
_MORE_STATES = {"model.heads": 2, "model.head_size": 16, "model.ssm_state": 96}

_TRANSFORMER = {"config": "transformer", "model.depth": 4, "model.heads": 2}
# What a higher learning rate needs: bounded attention scores, and a longer decay.
_QK_NORM = {"model.qk_norm": True, "optimizer.decay": 0.9}


def _at(width: int, learning_rate: float) -> dict[str, Any]:
    return {"model.width": width, "optimizer.learning_rate": learning_rate}


def _equal_compute(group: str, trials: dict[str, dict[str, Any]], steps: int) -> dict[str, Any]:
    """The first trial takes `steps`, and the others as many as have the same FLOPs."""
    first, *others = trials
    variants = {first: trials[first] | {"group": group, "train.steps": steps}}
    for name in others:
        variants[name] = trials[name] | {"group": group, "match": {"to": first, "on": "flops"}}
    return variants


def get_config() -> dict[str, Any]:
    small = {
        "transformer small 1": _TRANSFORMER | _at(64, 0.014),
        "transformer small 2": _TRANSFORMER | _at(64, 0.02) | _QK_NORM,
        "tis small 1": _TIS | _at(64, 0.014) | _NO_ATTENTION,
        "tis small 2": _TIS | _at(64, 0.014) | _MORE_STATES,
    }
    full = {
        "tis 1": _TIS | _at(96, 0.01) | {"model.heads": 3, "model.prelude": 2},
        "tis 2": _TIS | _at(96, 0.01) | _NO_ATTENTION,
        "transformer 1": _TRANSFORMER | _at(96, 0.01) | {"model.heads": 3},
        "transformer 2": _TRANSFORMER | _at(80, 0.014) | _QK_NORM,
    }
    return {
        "settings": {
            "data.name": "wikitext2",
            "train.eval_every": 1000,
            "train.sample_tokens": 0,
            "checkpoint.every": 1000,
        },
        "seeds": (0,),
        "variants": _equal_compute("small", small, 1500) | _equal_compute("full", full, 4670),
    }
