"""The time-indexed models against other sharing schemes, attentions and state-space models."""

from typing import Any

GROUPS = {
    None: ("tis", "tim", "transformer"),
    "sharing": ("albert", "universal", "deq", "recursive"),
    "efficient attention": ("linformer", "performer", "fnet"),
    "state space": ("s4", "s5", "mamba"),
}


def get_config() -> dict[str, Any]:
    return {
        "settings": {"data.name": "wikitext2"},
        "search": (0.5, 1, 2),
        "variants": {
            name: {"config": name, "group": group}
            for group, names in GROUPS.items()
            for name in names
        }
        # The control for the baselines that replace attention, which have no convolution.
        | {"transformer, no convolution": {"config": "transformer", "model.conv": 0}},
        "cpu": {
            "presets": "small",
            "settings": {"train.steps": 200},
            "seeds": (42, 123, 456),
            "search": (),
        },
    }
