"""Formats the cells that several tables have."""

from tidxflow.aliases import JsonObject
from tidxflow.studies.tables import interval, number


def teraflops(variant: JsonObject, digits: int = 1) -> str:
    """A run's training compute."""
    return number(variant["flops"] / 1e12 if variant["flops"] else None, f".{digits}f")


def mean_and_sd(variant: JsonObject) -> str:
    """A score over seeds, with the number of runs that have none."""
    text = f"{number(variant['mean'])} ({number(variant['sd'])})"
    return f"{text}, {len(variant['failed'])} failed" if variant["failed"] else text


def difference(pair: JsonObject) -> str:
    """A difference with its interval."""
    return f"{pair['difference']:+.3f} ({interval(pair.get('ci95'))})"


def starred_difference(pair: JsonObject) -> str:
    """A difference with its interval, and a star if it is statistically significant."""
    return difference(pair) + ("*" if pair["lower"] else "")
