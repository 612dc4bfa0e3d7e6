"""Reads the studies' rows, and finds things in their statistics.

A `corpus` here is one entry of `tables` in a report's stats.json: the results on one corpus.
"""

from functools import cache
from pathlib import Path

from tidxflow.aliases import JsonObject
from tidxflow.studies.rows import RUNS_FILE, SEARCH_FILE, Row, read_runs
from tidxflow.studies.search import LEARNING_RATE
from tidxflow.studies.statistics import analyse

RESULTS = Path(__file__).parent
TRAINED_LENGTH = 8  # In the reasoning study.
DIFFICULTIES = ("easy", "hard")  # In the puzzle study.


@cache
def _runs(name: str) -> list[Row]:
    return read_runs(RESULTS / name / RUNS_FILE)


@cache
def corpora(name: str) -> list[JsonObject]:
    """Returns a study's results, with one entry for each corpus."""
    return analyse(_runs(name))


def study(name: str) -> JsonObject:
    """Returns the results of a study that has one corpus."""
    (corpus,) = corpora(name)
    return corpus


def by_name(corpus: JsonObject) -> dict[str, JsonObject]:
    """Returns the variants of a corpus or of an evaluation."""
    return {variant["variant"]: variant for variant in corpus["variants"]}


def by_pair(corpus: JsonObject) -> dict[tuple[str, str], JsonObject]:
    """Returns its comparisons A - B, by the names of A and B."""
    return {(pair["a"], pair["b"]): pair for pair in corpus["comparisons"]}


def by_length(task: JsonObject) -> dict[int, JsonObject]:
    """A task's evaluations on the test split. Its recipe was chosen on long validation examples."""
    evaluations = {}
    for evaluation in task["evaluations"]:
        if evaluation["split"] == "test":
            name = evaluation["name"]
            length = int(name.split()[1]) if name else TRAINED_LENGTH
            evaluations[length] = evaluation
    return evaluations


def task_and_model(variant: str) -> list[str]:
    """Splits the name of a variant of the reasoning study."""
    return variant.split(": ")


def scores_of(variant: str, evaluations: dict[int, JsonObject]) -> dict[int, JsonObject]:
    """Returns one variant's scores in those of the evaluations that it had."""
    return {
        key: by_name(evaluation)[variant]
        for key, evaluation in evaluations.items()
        if variant in by_name(evaluation)
    }


def by_loops(
    corpus: JsonObject, split: str = "validation", kind: str = ""
) -> dict[int, JsonObject]:
    """The evaluations on one split that are named "KIND… N loops", by ascending loop count."""
    evaluations = {}
    for evaluation in corpus["evaluations"]:
        name = evaluation["name"]
        if evaluation["split"] == split and name and name.startswith(kind):
            evaluations[int(name.split()[-2])] = evaluation
    return dict(sorted(evaluations.items()))


def trial_scores(name: str, key: str, metric: str) -> dict[str, dict[float, float]]:
    """A study's trials: each variant's score, by the value of the config key that was searched."""
    scores: dict[str, dict[float, float]] = {}
    for row in read_runs(RESULTS / name / SEARCH_FILE):
        values = {LEARNING_RATE: row["learning_rate"]} | row.get("search_values", {})
        scores.setdefault(row["variant"], {})[values[key]] = row[metric]
    return scores


def first_run(name: str, variant: str) -> Row:
    """Returns one of a variant's rows, for what is the same with every seed."""
    return next(row for row in _runs(name) if row["variant"] == variant)
