"""Ratios of times. The two sides take turns, since a shared machine's speed drifts."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def take_turns(rounds: int = 41, **runs: Callable[[], Any]) -> dict[str, list[float]]:
    def timed(run: Callable[[], Any]) -> float:
        began = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - began

    seconds = [{name: timed(run) for name, run in runs.items()} for _ in range(rounds + 1)][1:]
    times = {name: [turn[name] for turn in seconds] for name in runs}
    print(
        json.dumps({f"{name}_ms": round(1000 * statistics.median(t)) for name, t in times.items()})
    )
    return times


def show(name: str, top: list[float], bottom: list[float], factor: float = 1.0) -> None:
    ratios = [round(factor * a / b, 2) for a, b in zip(top, bottom, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    print(json.dumps({name: median, "quartiles": [low, high]}), flush=True)
