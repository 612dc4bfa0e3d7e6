"""The CPU ratios of docs/performance.md. Run it while nothing else runs; it needs torch.

The figure is the median over rounds. Give functions' names as arguments to run only those.
"""

import json
import sys
import tempfile
import time
from typing import Any

from tidxflow.runtime import process

process.skip_absent_accelerators()
process.hide_unused_cuda_plugin()
process.keep_freed_memory()  # For PyTorch too.

import jax.numpy as jnp  # noqa: E402

import tidxflow  # noqa: E402
from tidxflow.config import Config, get_config, resolve  # noqa: E402
from tidxflow.devices.bench import BareStep  # noqa: E402
from tidxflow.kernels.bench import bench_scan, median_seconds  # noqa: E402
from tidxflow.models import count_parameters  # noqa: E402

from .timing import show, take_turns  # noqa: E402
from .torch_gpt import training_step  # noqa: E402

ADAMW = {"optimizer.name": "adamw"}


def config(spec: str, settings: dict[str, Any] | None = None) -> Config:
    """Resolves a named config."""
    return resolve(get_config(spec), settings)


def muon_against_adamw() -> None:
    """What Muon adds to a step, for a shared and an unshared model."""
    for spec in ("tis", "transformer:relu2"):
        times = take_turns(21, muon=BareStep(config(spec)), adamw=BareStep(config(spec, ADAMW)))
        show(f"{spec} with Muon over AdamW", times["muon"], times["adamw"])


def against_pytorch() -> None:
    """A plain transformer against the same model in PyTorch, at 1,024 tokens a step."""
    for length in (128, 1024):
        shape = {"data.seq_len": length, "train.batch_size": 1024 // length}
        stock = config("transformer:stock", ADAMW | shape)
        ours = BareStep(stock)
        size = count_parameters(ours.program.model)
        times = take_turns(
            ours=ours,
            eager=training_step(stock, size, False),
            compiled=training_step(stock, size, True),
        )
        for peer in ("eager", "compiled"):
            name = f"transformer:stock over {peer} PyTorch at length {length}"
            show(name, times["ours"], times[peer])


def against_the_matrix_rate() -> None:
    """The step's FLOP rate, as a fraction of a large matmul's."""
    step = BareStep(config("tis"))
    x = jnp.ones((2048, 2048))
    times = take_turns(15, matrix=lambda: x @ x, step=step)
    factor = step.flops / (2 * 2048**3)
    show("tis FLOP rate over the matrix rate", times["matrix"], times["step"], factor)


def loop_overhead() -> None:
    """Short runs with one step a dispatch and with eight, between timings of the bare step."""
    bare = BareStep(config("tis"))
    seconds: dict[str, list[float]] = {"bare": [], "1": [], "8": []}
    process.cache_compiled_programs()
    with tempfile.TemporaryDirectory() as folder:
        text = f"{folder}/text.txt"
        with open(text, "w") as file:
            file.write("Any text takes the same time. " * 1000)
        settings = {"data.path": text, "train.steps": 30, "train.sample_tokens": 0}
        for turn in range(3):
            for count in ("1", "8"):
                run_config = config("tis", settings | {"train.steps_per_dispatch": count})
                summary = tidxflow.train(run_config, f"{folder}/{turn}-{count}")
                seconds[count].append(summary["step_ms"] / 1000)
            seconds["bare"].append(median_seconds(bare, 15))
    show("step_ms in train over the bare step", seconds["1"], seconds["bare"])
    show("step_ms with 8 steps a dispatch over 1", seconds["8"], seconds["1"])


def scan_scaling() -> None:
    """How the scan's time and memory grow when the length grows tenfold."""
    for lengths in ((128, 1280), (800, 8000), (8000, 80_000)):
        rounds = [bench_scan(lengths, 1.0, repeats=7, baselines=False) for _ in range(5)]
        for key in ("ms", "memory_bytes"):
            at_short = [short[key] for short, _ in rounds]
            at_long = [long[key] for _, long in rounds]
            show(f"scan {key} at {lengths}", at_long, at_short)


def compile_times() -> None:
    """How the compile time grows with depth."""
    for depth in (6, 12, 48):
        start = time.perf_counter()
        BareStep(config("tis", {"model.depth": depth}))
        seconds = round(time.perf_counter() - start, 1)
        print(json.dumps({f"compile seconds at depth {depth}": seconds}))


# The last turns on the cache of programs, so it must follow `compile_times`.
MEASURES = (
    muon_against_adamw,
    against_pytorch,
    against_the_matrix_rate,
    scan_scaling,
    compile_times,
    loop_overhead,
)

if __name__ == "__main__":
    for measure in MEASURES:
        if measure.__name__ in sys.argv or len(sys.argv) == 1:
            measure()
