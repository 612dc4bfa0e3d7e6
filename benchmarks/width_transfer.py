"""Does the best learning rate stay put as a model widens? With and without `optimizer.base_width`.

It appends a row for each run to results/width_transfer.jsonl, skips the runs that are there, and
draws docs/width_transfer.png.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

from tidxflow.runtime import process

process.skip_absent_accelerators()
process.hide_unused_cuda_plugin()
process.keep_freed_memory()

from tidxflow.aliases import JsonObject  # noqa: E402
from tidxflow.config import Config, get_config, resolve  # noqa: E402
from tidxflow.data import prepare  # noqa: E402
from tidxflow.data.batching.batches import TrainingBatches  # noqa: E402
from tidxflow.inference.scoring import Scorer  # noqa: E402
from tidxflow.models import initial_values  # noqa: E402
from tidxflow.reporting.plots import line_style, panels, render_figure  # noqa: E402
from tidxflow.training.mesh import make_mesh  # noqa: E402
from tidxflow.training.program import Program  # noqa: E402

ROOT = Path(__file__).parent.parent
ROWS = ROOT / "results" / "width_transfer.jsonl"
FIGURE = ROOT / "docs" / "width_transfer.png"

MODELS = ("transformer", "tis")
WIDTHS = (64, 128, 256, 512)
BASE_WIDTH = 256  # As in the presets from `large` up.
RATES = (0.01, 0.02, 0.04, 0.08, 0.16)
HEAD_SIZE = 32
VALIDATION_WINDOWS = 256
SETTINGS = {"model.depth": 2, "data.seq_len": 64, "train.batch_size": 16, "train.steps": 100}


def validation_loss(config: Config) -> float:
    """Trains a model, with no checkpoints or logs, and scores it on validation windows."""
    dataset = prepare(config.data)
    program = Program(config, dataset.tokenizer.vocab_size, make_mesh(config))
    state = program.initial_state(initial_values(program.model, config.seed))
    batches = TrainingBatches(dataset.split("train"), config)
    for step in range(1, config.train.steps + 1):
        state, _ = program(state, [batches.read(step)], step)
    scorer = Scorer(program.model, config, program.mesh)
    validation = dataset.split("validation")
    return scorer.evaluate(state.params, validation, limit=VALIDATION_WINDOWS)["loss"]


def runs() -> Iterator[JsonObject]:
    """Every run. At the base width, scaling changes nothing, so one run serves both curves."""
    for width, model, scaled, rate in itertools.product(WIDTHS, MODELS, (True, False), RATES):
        if scaled or width != BASE_WIDTH:
            yield {"model": model, "width": width, "scaled": scaled, "rate": rate}


def is_needed(run: JsonObject, rows: list[JsonObject]) -> bool:
    """The widest runs are slow, so they try only the best rate so far and its neighbours."""
    if any(run.items() <= row.items() for row in rows):
        return False
    if run["width"] != WIDTHS[-1]:
        return True
    losses = curve(rows, run["model"], run["width"], run["scaled"])
    if not losses:
        return run["rate"] == best_rate(curve(rows, run["model"], BASE_WIDTH, run["scaled"]))
    return abs(RATES.index(run["rate"]) - RATES.index(best_rate(losses))) == 1


def best_rate(losses: dict[float, float]) -> float:
    """The learning rate with the lowest loss."""
    return min(losses, key=losses.__getitem__)


def config_of(run: JsonObject) -> Config:
    """The settings of one run."""
    settings = SETTINGS | {
        "model.width": run["width"],
        "model.heads": run["width"] // HEAD_SIZE,
        "optimizer.base_width": BASE_WIDTH if run["scaled"] else 0,
        "optimizer.learning_rate": run["rate"],
    }
    return resolve(get_config(f"{run['model']}:wikitext2,relu2"), settings)


def read_rows() -> list[JsonObject]:
    """The runs that have finished."""
    return [json.loads(line) for line in ROWS.read_text().splitlines()]


def curve(rows: list[JsonObject], model: str, width: int, scaled: bool) -> dict[float, float]:
    """The loss at each learning rate."""
    return {
        row["rate"]: row["loss"]
        for row in sorted(rows, key=lambda row: row["rate"])
        if (row["model"], row["width"]) == (model, width)
        and (row["scaled"] == scaled or width == BASE_WIDTH)
    }


def draw(rows: list[JsonObject]) -> None:
    """Draws the curves, and prints the best rate of each."""
    figure, axes = panels(4, columns=2)
    lowest = min(row["loss"] for row in rows)
    shown_losses = (lowest - 0.03, lowest + 0.45)  # A run that diverged would flatten the others.
    for panel, (model, scaled) in zip(axes, itertools.product(MODELS, (False, True)), strict=True):
        best_rates = {}
        for index, width in enumerate(WIDTHS):
            losses = curve(rows, model, width, scaled)
            best = best_rate(losses)
            best_rates[width] = best
            panel.plot(losses.keys(), losses.values(), label=f"width {width}", **line_style(index))
            panel.plot(best, losses[best], "o", markersize=12, color="black", fillstyle="none")
        panel.set_xscale("log")
        panel.set_xticks(RATES, [f"{rate:g}" for rate in RATES])
        panel.minorticks_off()
        panel.set_title(f"{model}, {f'base_width={BASE_WIDTH}' if scaled else 'no scaling'}")
        panel.set(xlabel="learning rate", ylabel="validation loss", ylim=shown_losses)
        print(json.dumps({"model": model, "scaled": scaled, "best_rate": best_rates}))
    axes[1].legend(frameon=False, fontsize=8)
    FIGURE.write_bytes(render_figure(figure)["png"])


def main() -> None:
    """Trains what is missing, and draws the figure."""
    ROWS.touch()
    while run := next((run for run in runs() if is_needed(run, read_rows())), None):
        row = run | {"loss": round(validation_loss(config_of(run)), 4)}
        with ROWS.open("a") as file:
            print(json.dumps(row), file=file)
    draw(read_rows())


if __name__ == "__main__":
    main()
