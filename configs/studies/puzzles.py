"""On Sudoku, does a loop beat unshared layers? Do the carried state and the time index help?"""

from typing import Any

BLANKS = {"easy": (39, 50), "hard": (53, 57)}
TRAINED_LOOPS = 4  # In one step. The unshared controls have as many layers.
TEST_LOOPS = (TRAINED_LOOPS, 16, 64, 128)


def _on(difficulty: str) -> dict[str, int]:
    fewest, most = BLANKS[difficulty]
    return {"data.task_min_length": fewest, "data.task_length": most}


def get_config() -> dict[str, Any]:
    at_each_budget = {
        f"{difficulty}, {loops} loops": _on(difficulty) | {"loops": loops}
        for difficulty in BLANKS
        for loops in TEST_LOOPS
    }
    at_own_depth = {f"{name}, {TRAINED_LOOPS} loops": _on(name) for name in BLANKS}
    looped = {"config": "looped:sudoku", "evaluations": at_each_budget}
    unshared = {"config": "transformer:sudoku", "evaluations": at_own_depth}
    return {
        "variants": {
            "looped": looped,
            # The same budget in validation, so that the search asks the same of both.
            "looped, no carry": looped | {"train.carry_steps": 1, "model.loop_budget": 24},
            "looped, time index": looped | {"config": "tim:sudoku"},
            "unshared, equal compute": unshared | {"match": {"to": "looped", "on": "flops"}},
            "unshared, equal parameters": unshared
            | {"match": {"to": "looped", "on": "parameters"}},
        },
        "metric": "exact_match",
        "search": (0.5, 1, 2),
        "seeds": (42, 123, 456),
        "cpu": {"settings": {"train.steps": 500}},
    }
