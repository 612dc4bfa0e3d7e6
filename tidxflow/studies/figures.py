"""The report's figures. Error bars and bands are 95% t-intervals of the mean."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

from ..aliases import JsonObject
from ..pages import label_lines, line_style, literal, panels
from .statistics import on_one_machine

Variants = list[JsonObject]
_OVERVIEW = ["parameters", "flops"]
_LOSS = "validation loss (nats per token)"


def error_bar(v: JsonObject) -> float:
    """Half the width of a mean's interval."""
    return v["ci95"][1] - v["mean"] if v["ci95"] else 0.0


def _names(variants: Variants) -> list[str]:
    return [v["variant"] for v in variants]


def _height(rows: int) -> float:
    """In inches, with room for each row's name."""
    return max(3.4, 0.22 * rows)


def _name_rows(panel: Axes, names: list[str]) -> None:
    panel.set_yticks(range(len(names)), list(map(literal, names)), fontsize=8)
    panel.set_ylim(len(names) - 0.5, -0.9)


def _floors(panel: Axes, floors: dict[str, float]) -> None:
    """The best count model, and any other in view. One far away would flatten the differences."""
    low, high = panel.get_xlim()
    span, best = high - low, min(floors.values())
    for n, loss in floors.items():
        if loss == best and not low - span < loss < high + span:
            x, side = (0, "left") if loss < low else (1, "right")
            place: dict[str, Any] = {"ha": side, "transform": panel.get_yaxis_transform()}
            panel.text(x, -0.6, f" {n}-gram: {loss:.3f} ", fontsize=8, color="grey", **place)
        elif loss == best or (low < loss < high and loss - best > span / 8):
            panel.axvline(loss, color="grey", linestyle=":")
            panel.annotate(f" {n}-gram", (loss, -0.6), fontsize=8, color="grey")


def _losses(panel: Axes, variants: Variants) -> None:
    for i, v in enumerate(variants):
        panel.plot(list(v["losses"].values()), [i] * v["n"], "|", color="grey")
        panel.errorbar(v["mean"], i, xerr=error_bar(v), **line_style(i))
    if variants[0]["floors"] and all(v["floors"] == variants[0]["floors"] for v in variants):
        _floors(panel, variants[0]["floors"])
    _name_rows(panel, _names(variants))
    panel.set_xlabel(_LOSS)


def _curves(label: str, per_step: Callable[[JsonObject], float]) -> Callable[[Any, Variants], None]:
    def draw(panel: Axes, variants: Variants) -> None:
        for i, v in enumerate(variants):
            steps, means = (np.array([p[key] for p in v["curve"]]) for key in ("step", "mean"))
            x, errors = steps * per_step(v), np.array([error_bar(point) for point in v["curve"]])
            panel.plot(x, means, markersize=3, **line_style(i))
            panel.fill_between(
                x,
                means - errors,
                means + errors,
                color=line_style(i)["color"],
                alpha=0.15,
                linewidth=0,
            )
        panel.set(xlabel=label, ylabel="loss on a subset (nats per token)")
        label_lines(panel, panel.lines, _names(variants))

    return draw


def _steps_to_loss(panel: Axes, variants: Variants) -> None:
    target = max(min(point["mean"] for point in v["curve"]) for v in variants)
    for i, v in enumerate(variants):
        reached = next(point["step"] for point in v["curve"] if point["mean"] <= target)
        panel.barh(i, reached, color=line_style(i)["color"])
    _name_rows(panel, _names(variants))
    panel.set_xlabel(f"first evaluation step with mean loss ≤ {target:.3f}")


def _against(key: str, label: str) -> Callable[[Any, Variants], None]:
    def draw(panel: Axes, variants: Variants) -> None:
        bars = [
            panel.errorbar(v[key], v["mean"], error_bar(v), markersize=5, **line_style(i))
            for i, v in enumerate(variants)
        ]
        panel.set(xlabel=label, ylabel=_LOSS, xscale="log")
        _tidy_log_axis(panel.xaxis)
        label_lines(panel, [bar.lines[0] for bar in bars], _names(variants))

    return draw


def _tidy_log_axis(axis: Any) -> None:
    """Round ticks such as 500k, also where the axis spans less than a decade."""
    low, high = axis.get_view_interval()
    dense = LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,))
    axis.set_major_locator(MaxNLocator(5) if high < 8 * low else dense)
    axis.set_major_formatter(EngFormatter(sep=""))
    axis.set_ticks([], minor=True)


def _frontier(panel: Axes, variants: Variants) -> None:
    _against("step_ms", "step time (ms)")(panel, variants)
    times, losses = zip(*sorted((v["step_ms"], v["mean"]) for v in variants), strict=True)
    panel.step(
        times, np.minimum.accumulate(losses), where="post", color="grey", linestyle="--", zorder=0
    )


def _scaling(panel: Axes, variants: Variants) -> None:
    _against("parameters", "parameters")(panel, variants)
    for family in set(map(_family, variants)):
        points = sorted((v["parameters"], v["mean"]) for v in variants if _family(v) == family)
        panel.plot(*zip(*points, strict=True), color="grey", linewidth=0.8, zorder=0)


def _family(v: JsonObject) -> tuple[str, str | None]:
    return v["model"], v["family"]


def _differ_in_size(variants: Variants) -> bool:
    """Whether some family has several variants, and no two of them have the same size."""
    sizes = {(_family(v), v["parameters"]) for v in variants if v["parameters"]}
    return len(set(map(_family, variants))) < len(sizes) == len(variants)


# Each with its title and the values that it needs of every variant.
_FIGURES: dict[str, tuple[Callable[[Any, Variants], None], str, str]] = {
    "losses": (_losses, "Final losses, with each seed in grey", "n"),
    "curves": (_curves("step", lambda v: 1), "Training curves", "curve"),
    "curves_tokens": (
        _curves("training tokens", lambda v: v["tokens"] / v["steps"]),
        "Training curves against tokens",
        "curve tokens steps",
    ),
    "curves_flops": (
        _curves("training FLOPs", lambda v: v["flops"] / v["steps"]),
        "Training curves against compute",
        "curve flops steps",
    ),
    "curves_time": (
        _curves("seconds in training steps", lambda v: v["step_ms"] / 1000),
        "Training curves against time",
        "curve step_ms",
    ),
    "steps_to_loss": (_steps_to_loss, "Steps to the loss that all reach", "curve"),
    "parameters": (_against("parameters", "parameters"), "Loss against parameters", "parameters"),
    "flops": (_against("flops", "training FLOPs"), "Loss against compute", "flops"),
    "memory": (_against("memory_bytes", "bytes per device"), "Loss against memory", "memory_bytes"),
    "frontier": (_frontier, "The speed-accuracy frontier", "step_ms"),
    "scaling": (_scaling, "Scaling, with a line through each model's sizes", "model"),
}


def _ablations(variants: Variants, groups: list[str]) -> Figure:
    figure, axes = panels(len(groups), 2, (5.4, 2.1))
    for panel, group in zip(axes, groups, strict=True):
        _losses(panel, [v for v in variants if v["group"] in (None, group)])
        panel.set_title(literal(group), fontsize=10)
    return figure


def draw_law(fit: JsonObject) -> Figure:
    """Each variant's loss beside the law's."""
    points = fit["points"]
    figure, (panel,) = panels(1, size=(7.5, _height(len(points))))
    for i, point in enumerate(points):
        panel.plot(point["predicted"]["ci95"], (i, i), color="0.75", linewidth=4)
        panel.plot(point["mean"], i, **line_style(point["held_out"]), markersize=5)
    _name_rows(panel, [p["variant"] + " (held out)" * p["held_out"] for p in points])
    panel.set_xlabel(_LOSS)
    return figure


def draw_evaluations(evaluations: list[JsonObject]) -> Figure:
    """A line for each variant, through its evaluations on one split."""
    own = [e for e in evaluations if e["split"] == evaluations[-1]["split"]]
    found: dict[str, list[tuple[int, float, float]]] = {}
    for x, v in ((x, v) for x, e in enumerate(own) for v in e["variants"]):
        found.setdefault(v["variant"], []).append((x, v["mean"], error_bar(v)))
    figure, (panel,) = panels(1, size=(7.5, _height(len(found))))
    lines = []
    for i, values in enumerate(found.values()):
        xs, means, errors = np.array(values).T
        beside = xs + 0.2 * (i / len(found) - 0.5)  # So that no bar hides another.
        lines.append(panel.errorbar(beside, means, errors, markersize=4, **line_style(i)).lines[0])
    panel.set_xticks(range(len(own)), [literal(e["name"] or "as trained") for e in own], fontsize=8)
    panel.set(ylabel=f"{own[0]['split']} {own[0]['metric']}", xlim=(-0.3, len(own) - 0.7))
    label_lines(panel, lines, list(found))
    return figure


def draw_all(variants: Variants) -> Iterator[tuple[str, str, Figure]]:
    """Yields (file name, title, figure) for each figure that the rows have the values for."""
    variants = [v for v in variants if v["n"]]
    possible = {
        name: rest
        for name, rest in _FIGURES.items()
        if variants
        and all(v[key] for v in variants for key in rest[2].split())
        and ("step_ms" not in rest[2] or on_one_machine(variants))
    }
    if not _differ_in_size(variants):
        possible.pop("scaling", None)
    height = _height(len(variants))
    if main := [name for name in _OVERVIEW if name in possible]:
        figure, axes = panels(len(main), 2, (5.4, height))
        for panel, name in zip(axes, main, strict=True):
            possible[name][0](panel, variants)
        yield "overview", "Overview", figure
    for name, (draw, title, _) in possible.items():
        figure, (panel,) = panels(1, size=(7.5, height))
        draw(panel, variants)
        yield name, title, figure
    if groups := list(dict.fromkeys(v["group"] for v in variants if v["group"])):
        yield "ablations", "Each group beside the ungrouped variants", _ablations(variants, groups)
