"""Does the time index help? Does sharing, at equal parameters and at equal compute? The SSM?"""

from typing import Any


def _variants(equal_parameters: dict[str, Any]) -> dict[str, Any]:
    return {
        "tis": "tis",
        "tim": "tim",
        "tim, time constant": {"config": "tim", "model.time_features": "constant"},
        "tim, sharing off": {"config": "tim", "model.sharing": "none"},
        "node": "node",
        "transformer, equal shape": "transformer",
        "transformer, equal parameters": {"config": "transformer"} | equal_parameters,
    }


def get_config() -> dict[str, Any]:
    return {
        "settings": {"data.name": "wikitext2"},
        "variants": _variants({"model.width": 96}),
        "cpu": {
            "presets": "small",
            "seeds": (42, 123, 456),
            "variants": _variants({"model.width": 64}),
        },
    }
