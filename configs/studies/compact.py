"""With 15 TFLOP and any shape, how does `tis:compact` do, and is it because of its sharing?"""

from typing import Any


def get_config() -> dict[str, Any]:
    same_compute = {"match": {"to": "tis", "on": "flops"}}
    return {
        "settings": {"data.name": "wikitext2", "train.sample_tokens": 0},
        "variants": {
            "tis": "tis:compact",
            "tis, unshared": {"config": "tis:compact", "model.sharing": "none"} | same_compute,
            "transformer": "transformer:compact",
        },
        "seeds": (42, 123, 456),
    }
