"""The figures of the README, the docs and the paper, from the studies' rows."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from results import stored_size
from results.reading import (
    DIFFICULTIES,
    TRAINED_LENGTH,
    by_length,
    by_loops,
    by_name,
    corpora,
    first_run,
    scores_of,
    study,
    task_and_model,
)
from tidxflow.aliases import JsonObject
from tidxflow.reporting.plots import label_lines, line_style, panels
from tidxflow.studies.figures import draw_all, error_bar

WIDTH = 7  # The paper's, in inches, so that letters keep their size.
COLUMN = (WIDTH / 2 - 0.125, 2.6)
_LOSS = "validation loss (nats per byte)"
_MARKERS = {"o": "●", "s": "■", "D": "◆", "^": "▲", "v": "▼"}


def headline() -> Figure:
    """Each model's final loss, as the study's report draws it."""
    drawn = draw_all(study("headline")["variants"])
    figure = next(figure for name, _, figure in drawn if name == "losses")
    figure.set_size_inches(WIDTH, 2.4)
    figure.axes[0].set_xlabel(_LOSS)
    return figure


def _error_bars(panel: Axes, xs: Any, scores: Collection[JsonObject], **style: Any) -> Line2D:
    means = [score["mean"] for score in scores]
    errors = [error_bar(score) for score in scores]
    return panel.errorbar(xs, means, errors, elinewidth=0.6, **style).lines[0]


def _lines(panel: Axes, series: Iterable[Mapping[Any, JsonObject]]) -> list[Line2D]:
    """Draws each series a little to one side, so that no bar hides another."""
    lines = []
    for index, scores in enumerate(series):
        xs = np.array(list(scores)) * 1.025 ** (index - 1.5)
        style = line_style(index) | {"markersize": 4, "linewidth": 1.2}
        lines.append(_error_bars(panel, xs, scores.values(), **style))
    return lines


def _label(panel: Axes, lines: list[Line2D], names: list[str]) -> None:
    """Adds each line's marker to its name, for lines that end at one point."""
    marked = [
        f"{_MARKERS[str(line.get_marker())]} {name}"
        for line, name in zip(lines, names, strict=True)
    ]
    label_lines(panel, lines, marked)


def _log_ticks(panel: Axes, ticks: Sequence[float]) -> None:
    panel.set_xscale("log")
    panel.set_xticks(ticks, map(str, ticks))
    panel.set_xticks([], minor=True)


def reasoning() -> Figure:
    """Exact match against input length, with a panel for each task."""
    tasks = corpora("reasoning")
    figure, axes = panels(len(tasks), size=(WIDTH / len(tasks), 2.4))
    for panel, task in zip(axes, tasks, strict=True):
        evaluations = by_length(task)
        names = [variant["variant"] for variant in task["variants"]]
        lines = _lines(panel, [scores_of(name, evaluations) for name in names])
        _log_ticks(panel, list(evaluations))
        panel.set_ylim(-0.04, 1.04)
        panel.set_title(task["corpus"], fontsize=10)
        panel.tick_params(labelleft=panel is axes[0])
    axes[0].set_ylabel("exact match, test split")
    axes[1].set_xlabel(f"length (trained on up to {TRAINED_LENGTH})")
    _label(axes[-1], lines, [task_and_model(name)[1] for name in names])
    return figure


def _puzzle_flops(name: str, difficulty: str, loops: int) -> float:
    """A model's GFLOP for one puzzle."""
    row = first_run("puzzles", name)
    scores = row["evaluations"][f"{difficulty}, {loops} loops"]["validation"]
    return scores["flops_per_token"] * row["settings"]["data.seq_len"] / 1e9


def puzzles() -> Figure:
    """Accuracy against test-time loops and against test-time FLOPs, for each difficulty."""
    corpus = study("puzzles")
    names = list(by_name(corpus))
    figure, axes = panels(4, columns=4, size=(WIDTH / 4, 2.6))
    for difficulty, on_loops, on_flops in zip(DIFFICULTIES, axes[:2], axes[2:], strict=True):
        evaluations = by_loops(corpus, kind=difficulty)
        series = [scores_of(name, evaluations) for name in names]
        lines = _lines(on_loops, series)
        _log_ticks(on_loops, list(evaluations))
        on_loops.set_xlabel("loops, or layers")

        by_flops = [
            {_puzzle_flops(name, difficulty, loops): score for loops, score in scores.items()}
            for name, scores in zip(names, series, strict=True)
        ]
        _lines(on_flops, by_flops)
        _log_ticks(on_flops, [0.01, 0.1, 1])
        on_flops.set_xlabel("GFLOP a puzzle")
        for panel in (on_loops, on_flops):
            panel.set_ylim(-0.04, 1.04)
            panel.set_title(difficulty, fontsize=10)
            panel.tick_params(labelleft=panel is axes[0], labelsize=8)
    axes[0].set_ylabel("puzzles entirely right")
    figure.legend(lines, names, loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    return figure


def elastic() -> Figure:
    """The models that were scored at many loop counts, and a line through those trained at each."""
    evaluations = by_loops(study("elastic"))
    series = {
        name: scores_of(name, evaluations)
        for name in ("elastic", "elastic, time constant", "trained at 4")
    }
    series["trained at each"] = {}
    for loops in evaluations:
        if scores := scores_of(f"trained at {loops}", evaluations):
            series["trained at each"][loops] = scores[loops]
    figure, (panel,) = panels(1, size=COLUMN)
    lines = _lines(panel, series.values())
    _log_ticks(panel, list(evaluations))
    panel.set(xlabel="loops at test time", ylabel=_LOSS)
    _label(panel, lines, [name.removeprefix("elastic, ") for name in series])
    return figure


def scaling() -> Figure:
    """Each layout's losses by width, over the law's prediction intervals."""
    corpus = study("scaling")
    intervals = {point["variant"]: point["predicted"]["ci95"] for point in corpus["fit"]["points"]}
    layouts: dict[str, dict[int, JsonObject]] = {}
    for variant in corpus["variants"]:
        layout, width = variant["variant"].split(", width ")
        layouts.setdefault(layout, {})[int(width)] = variant
    figure, (panel,) = panels(1, size=COLUMN)
    lines = []
    for index, by_width in enumerate(layouts.values()):
        widths = list(by_width)
        bounds = np.array([intervals[variant["variant"]] for variant in by_width.values()])
        panel.fill_between(widths, *bounds.T, color="0.82", linewidth=0)
        style = line_style(index) | {"markersize": 3, "linestyle": "none"}
        lines.append(_error_bars(panel, widths, by_width.values(), **style))
    _log_ticks(panel, widths)
    panel.set(xlabel=f"width ({widths[-1]} is held out)", ylabel=_LOSS)
    _label(panel, lines, list(layouts))
    return figure


def size_cap() -> Figure:
    """Each shared model's loss minus the transformer's, before and after rounding."""
    formats = ("float32", "int4")
    models = list(stored_size.MODELS[1:])
    figure, axes = panels(len(formats), size=(WIDTH / len(formats), 2.5))
    for panel, stored_as in zip(axes, formats, strict=True):
        gaps = stored_size.gaps(stored_as)
        as_scores = {name: gap | {"mean": gap["difference"]} for name, gap in gaps.items()}
        series = [
            {ratio: as_scores[f"{model}, {ratio}"] for ratio in stored_size.RATIOS}
            for model in models
        ]
        panel.axhline(0, color="0.6", linewidth=0.8)
        lines = _lines(panel, series)
        _log_ticks(panel, stored_size.RATIOS)
        panel.set_title(stored_as, fontsize=10)
        panel.set_xlabel("training tokens per parameter")
    axes[1].sharey(axes[0])
    axes[0].autoscale(axis="y")
    axes[0].set_ylabel("loss minus the transformer's")
    _label(axes[-1], lines, models)
    return figure


def figures() -> dict[str, Figure]:
    """Returns every figure, by the name of its file."""
    drawings = (puzzles, headline, size_cap, reasoning, elastic, scaling)
    return {draw.__name__: draw() for draw in drawings}
