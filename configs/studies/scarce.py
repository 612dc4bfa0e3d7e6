"""With little text and many epochs, does sharing regularise?"""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "presets": "small,relu2",
        # 1,000 steps are 16 epochs of this.
        "settings": {"data.name": "wikitext2", "data.max_tokens": 64_000, "train.sample_tokens": 0},
        "variants": {
            "tim": "tim",
            "tis": "tis",
            "tim, unshared": {"config": "tim", "model.sharing": "none"},
            "tim, unshared, equal parameters": {
                "config": "tim",
                "model.sharing": "none",
                "match": {"to": "tim", "on": "parameters"},
            },
            # Nearly all of its parameters are generators, which decay does not otherwise reach.
            "node": {"config": "node", "optimizer.decay_generators": True},
        },
        "search": {"optimizer.weight_decay": (0.1, 0.5, 1.5, 2.6, 4.5, 13.5)},
        "seeds": (42, 123, 456),
        "cpu": {"settings": {"model.width": 64, "train.steps": 250, "data.max_tokens": 16_000}},
    }
