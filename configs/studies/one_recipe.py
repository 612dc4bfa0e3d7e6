"""How do the published models and plain ones compare, if all have the same untuned recipe?"""

from typing import Any


def _variants(transformer_width: int, tis_width: int, tis_states: int) -> dict[str, Any]:
    """The arguments size the unshared models that have as many parameters as `tis`."""
    return {
        "tis": "tis",
        "tim": "tim",
        "tim, time constant": {"config": "tim", "model.time_features": "constant"},
        "tim, sharing off": {"config": "tim", "model.sharing": "none"},
        "node": "node",
        "transformer, equal shape": "transformer",
        "transformer, equal parameters": {
            "config": "transformer",
            "model.width": transformer_width,
        },
        "tis, sharing off, narrow": {
            "config": "tis",
            "model.sharing": "none",
            "model.width": tis_width,
            "model.ssm_state": tis_states,
        },
    }


def get_config() -> dict[str, Any]:
    return {
        "presets": "relu2",
        "settings": {"data.name": "wikitext2"},
        "variants": _variants(transformer_width=96, tis_width=112, tis_states=96),
        "cpu": {
            "presets": "small,relu2",
            "seeds": (42, 123, 456),
            "variants": _variants(transformer_width=64, tis_width=72, tis_states=68),
        },
    }
