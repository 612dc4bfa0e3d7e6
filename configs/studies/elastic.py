"""Is one model that serves many loop counts as good as a model trained for each?"""

from typing import Any

TRAINED = (2, 4, 8)


def _at(*counts: int) -> dict[str, Any]:
    return {"evaluations": {f"{loops} loops": {"loops": loops} for loops in counts}}


def get_config() -> dict[str, Any]:
    fixed = {"config": "tim", "model.inject": "add", "model.loop_norm": True}
    return {
        "presets": "relu2",
        "settings": {"data.name": "wikitext2", "model.width": 128, "train.sample_tokens": 0},
        "variants": {
            "elastic": {"config": "tim:elastic"} | _at(*TRAINED, 12),
            "elastic, time constant": {"config": "tim:elastic", "model.time_features": "constant"}
            | _at(*TRAINED, 12),
            "trained at 2": fixed | {"model.loops": 2} | _at(2),
            "trained at 4": fixed | {"model.loops": 4} | _at(*TRAINED, 12),
            "trained at 8": fixed | {"model.loops": 8} | _at(8),
        },
        "search": (0.5, 1, 2),
        "seeds": (42, 123, 456),
        "cpu": {"settings": {"model.width": 64, "train.steps": 200}},
    }
