"""Does what sharing gains or loses change with size?"""

from typing import Any

MODELS = ("tis", "tim", "transformer")


def get_config() -> dict[str, Any]:
    sizes = ("small", "medium", "large", "xl")
    budget = {"data.seq_len": 512, "train.batch_size": 32, "train.steps": 20_000}
    return {
        "settings": {"data.name": "wikitext103", "train.eval_every": 1000, "checkpoint.every": 1000}
        | budget,
        "search": (0.5, 1, 2),
        "variants": {f"{m} {s}": {"config": f"{m}:{s}", "group": s} for m in MODELS for s in sizes},
        "cpu": {
            "settings": {"data.name": "wikitext2", "data.seq_len": 128, "train.batch_size": 8}
            | {"train.steps": 200, "train.eval_every": 50},
            "seeds": (42, 123, 456),
            "search": (),
            "variants": {
                f"{m} {w}x{d}": {
                    "config": m,
                    "group": f"{w}x{d}",
                    "model.width": w,
                    "model.depth": d,
                }
                for m in MODELS
                for w, d in ((32, 2), (64, 3), (128, 4))
            },
        },
    }
