"""Which shape suits each model of the study `size_cap`? Each gets four, of one file size."""

from typing import Any

_CAP = "transformer 3"
_UNTIED = {"model.head": "plain"}


def _loop(config: str, prelude: int, blocks: int, loops: int, coda: int) -> dict[str, Any]:
    return {
        "config": config,
        "model.prelude": prelude,
        "model.core_blocks": blocks,
        "model.loops": loops,
        "model.coda": coda,
        "model.inject": "add",
        "model.loop_norm": True,
    }


def get_config() -> dict[str, Any]:
    others = {
        "transformer 2": {"config": "transformer", "model.depth": 2},
        "transformer 5": {"config": "transformer", "model.depth": 5},
        "transformer 3, untied": {"config": "transformer", "model.depth": 3} | _UNTIED,
        "looped 1+1×2+1": _loop("looped", 1, 1, 2, 1),
        "looped 1+1×3+1": _loop("looped", 1, 1, 3, 1),
        "looped 1+2×2+1": _loop("looped", 1, 2, 2, 1),
        "looped 1+1×2+1, untied": _loop("looped", 1, 1, 2, 1) | _UNTIED,
        "tis 1×4": _loop("tis", 0, 1, 4, 0),
        "tis 1+1×2+1": _loop("tis", 1, 1, 2, 1),
        "tis 1+1×3+1": _loop("tis", 1, 1, 3, 1),
        "tis 1+1×2+1, untied": _loop("tis", 1, 1, 2, 1) | _UNTIED,
    }
    same_size = {"match": {"to": _CAP, "on": "bytes"}}
    return {
        "settings": {
            "data.name": "wikitext2",
            "data.validation_tokens": 262_144,
            "model.heads": 2,
            "model.head": "tied",
            "optimizer.learning_rate": 0.014,
            "train.steps": 1800,
            "train.log_every": 100,
            "train.eval_every": 1800,
            "train.sample_tokens": 0,
            "checkpoint.every": 1800,
        },
        "seeds": (0,),
        "variants": {
            _CAP: {"config": "transformer", "model.width": 32, "model.depth": 3},
            **{name: variant | same_size for name, variant in others.items()},
        },
    }
