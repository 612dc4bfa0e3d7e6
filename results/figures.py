"""The figures of the README, the docs and the paper, from the studies' rows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from results.tables import (
    TRAINED_LENGTH,
    by_length,
    by_loops,
    corpora,
    scores_of,
    study,
    task_and_model,
)
from tidxflow.pages import label_lines, line_style, panels
from tidxflow.studies.figures import draw_all, error_bar

WIDTH = 7  # The paper's, in inches, so that letters keep their size.
COLUMN = (WIDTH / 2 - 0.125, 2.6)
_LOSS = "validation loss (nats per byte)"
_MARKERS = {"o": "●", "s": "■", "D": "◆", "^": "▲", "v": "▼"}


def headline() -> Figure:
    drawn = draw_all(study("headline")["variants"])
    figure = next(figure for name, _, figure in drawn if name == "losses")
    figure.set_size_inches(WIDTH, 2.4)
    figure.axes[0].set_xlabel(_LOSS)
    return figure


def _bars(panel: Axes, xs: Any, points: list[dict[str, Any]], **style: Any) -> Line2D:
    means, errors = [p["mean"] for p in points], list(map(error_bar, points))
    return panel.errorbar(xs, means, errors, elinewidth=0.6, **style).lines[0]


def _line(panel: Axes, index: int, xs: Any, points: list[dict[str, Any]]) -> Line2D:
    """A little to one side, so that no bar hides another."""
    beside = np.array(xs) * 1.025 ** (index - 1.5)
    return _bars(panel, beside, points, **line_style(index), markersize=4, linewidth=1.2)


def _label(panel: Axes, lines: list[Line2D], names: list[str]) -> None:
    """With each line's marker, for lines that end at one point."""
    marked = [
        f"{_MARKERS[str(line.get_marker())]} {name}"
        for line, name in zip(lines, names, strict=True)
    ]
    label_lines(panel, lines, marked)


def _log_ticks(panel: Axes, ticks: list[Any]) -> None:
    panel.set_xscale("log")
    panel.set_xticks(ticks, map(str, ticks))
    panel.set_xticks([], minor=True)


def reasoning() -> Figure:
    tasks = corpora("reasoning")
    figure, axes = panels(len(tasks), size=(WIDTH / len(tasks), 2.4))
    for panel, table in zip(axes, tasks, strict=True):
        scores = by_length(table)
        lines = [
            _line(panel, i, list(scores), [e["variants"][i] for e in scores.values()])
            for i in range(len(table["variants"]))
        ]
        _log_ticks(panel, list(scores))
        panel.set_ylim(-0.04, 1.04)
        panel.set_title(table["corpus"], fontsize=10)
        panel.tick_params(labelleft=panel is axes[0])
    axes[0].set_ylabel("exact match, test split")
    axes[1].set_xlabel(f"length (trained on up to {TRAINED_LENGTH})")
    _label(panel, lines, [task_and_model(v["variant"])[1] for v in table["variants"]])
    return figure


def elastic() -> Figure:
    """The models that were scored at many loops, and a line through those trained for each."""
    found = by_loops(study("elastic"))
    shown = {
        name: scores_of(name, found)
        for name in ("elastic", "elastic, time constant", "trained at 4")
    }
    shown["trained at each"] = {
        n: own[n] for n in found if (own := scores_of(f"trained at {n}", found))
    }
    figure, (panel,) = panels(1, size=COLUMN)
    lines = [_line(panel, i, list(own), list(own.values())) for i, own in enumerate(shown.values())]
    _log_ticks(panel, list(found))
    panel.set(xlabel="loops at test time", ylabel=_LOSS)
    _label(panel, lines, [name.removeprefix("elastic, ") for name in shown])
    return figure


def scaling() -> Figure:
    """Each layout's losses by width, over the law's prediction intervals."""
    table = study("scaling")
    predicted = {point["variant"]: point for point in table["fit"]["points"]}
    layouts: dict[str, dict[int, dict[str, Any]]] = {}
    for v in table["variants"]:
        layout, width = v["variant"].split(", width ")
        layouts.setdefault(layout, {})[int(width)] = v
    figure, (panel,) = panels(1, size=COLUMN)
    lines = []
    for i, by_width in enumerate(layouts.values()):
        widths, own = list(by_width), list(by_width.values())
        bounds = np.array([predicted[v["variant"]]["predicted"]["ci95"] for v in own])
        panel.fill_between(widths, *bounds.T, color="0.82", linewidth=0)
        lines.append(_bars(panel, widths, own, **line_style(i), markersize=3, linestyle="none"))
    _log_ticks(panel, widths)
    panel.set(xlabel=f"width ({widths[-1]} is held out)", ylabel=_LOSS)
    _label(panel, lines, list(layouts))
    return figure


def figures() -> dict[str, Figure]:
    return {draw.__name__: draw() for draw in (headline, reasoning, elastic, scaling)}
