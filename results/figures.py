"""The figures of the README, the docs and the paper, from the studies' rows."""

from matplotlib.figure import Figure

from results.tables import study
from tidxflow.studies.figures import draw_all

WIDTH = 7  # The paper's, in inches, so that letters keep their size.


def headline() -> Figure:
    drawn = draw_all(study("headline")["variants"])
    figure = next(figure for name, _, figure in drawn if name == "losses")
    figure.set_size_inches(WIDTH, 2.4)
    return figure


def figures() -> dict[str, Figure]:
    return {"headline": headline()}
