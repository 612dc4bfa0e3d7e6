"""Summaries and significance tests of per-seed results. `analyse` gives a report's stats.json."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import stats

from ..aliases import JsonObject
from .ngrams import strongest
from .rows import HIGHER_IS_BETTER, TOLERANCE, Row
from .scaling_law import fit

ALPHA = 0.05
COSTS = ("parameters", "flops", "tokens")
_SPLITS = ("validation", "test")
_FAILED_STATUSES = ("failed", "diverged", "unfinished")
# A variant reports the median of each over its seeds.
_MEASURES = ("parameters", "flops", "memory_bytes", "step_ms", "bits_per_byte", "tokens", "steps")

BySeed = dict[int, float]
RowsByVariant = dict[str, list[Row]]


def summarise(values: Sequence[float]) -> JsonObject:
    """Returns the mean, the sample standard deviation and the 95% t-interval of the mean."""
    n = len(values)
    mean = float(np.mean(values)) if n else None
    if mean is None or n < 2:
        return {"n": n, "mean": mean, "sd": None, "ci95": None}
    half_width = float(stats.t.ppf(1 - ALPHA / 2, n - 1) * stats.sem(values))
    return {
        "n": n,
        "mean": mean,
        "sd": float(np.std(values, ddof=1)),
        "ci95": [mean - half_width, mean + half_width],
    }


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns the p-values after Holm's step-down adjustment, which SciPy lacks."""
    order = np.argsort(p_values)
    remaining_tests = np.arange(len(order), 0, -1)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * remaining_tests)
    return np.minimum(adjusted, 1.0)[np.argsort(order)].tolist()


def _pooled_sd(x: np.ndarray, y: np.ndarray) -> float:
    squares = (len(x) - 1) * x.var(ddof=1) + (len(y) - 1) * y.var(ddof=1)
    return math.sqrt(squares / (len(x) + len(y) - 2))


def compare(a: BySeed, b: BySeed) -> JsonObject:
    """Tests a - b: with a paired t-test if the seeds are the same, and with Welch's if not."""
    x = np.array([a[seed] for seed in sorted(a)])
    y = np.array([b[seed] for seed in sorted(b)])
    result: JsonObject = {"difference": float(x.mean() - y.mean()), "test": None, "p": None}
    if min(len(x), len(y)) < 2:
        return result | {"note": "needs two seeds of each"}
    is_paired = a.keys() == b.keys()
    spread = np.std(x - y, ddof=1) if is_paired else _pooled_sd(x, y)
    if spread < 1e-12:
        return result | {"note": "no variation between seeds"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SciPy warns of ties and of small samples.
        if is_paired:
            test = stats.ttest_rel(x, y)
            result["wilcoxon_p"] = float(stats.wilcoxon(x, y).pvalue)
            result["wilcoxon_least_p"] = 2.0 ** (1 - len(x))
        else:
            test = stats.ttest_ind(x, y, equal_var=False)
    return result | {
        "test": "paired t" if is_paired else "Welch t",
        "t": float(test.statistic),
        "p": float(test.pvalue),
        "ci95": [float(bound) for bound in test.confidence_interval(1 - ALPHA)],
        "cohens_d": float(result["difference"] / spread),
    }


def _succeeded(row: Row) -> bool:
    if row.get("status") in _FAILED_STATUSES or row.get("loss") is None:
        return False
    return math.isfinite(row["loss"])


def _machine(row: Row) -> str:
    return row.get("machine") or row.get("device") or "unknown"


def _values(rows: list[Row], key: str) -> list[Any]:
    return [row[key] for row in rows if row.get(key) is not None]


def _mean_curve(rows: list[Row]) -> list[JsonObject]:
    """Summarises the validation loss at each step that every run was evaluated at."""
    curves = [dict(map(tuple, row["curve"])) for row in rows if row.get("curve")]
    if not curves:
        return []
    steps = sorted(set.intersection(*map(set, curves)))
    return [{"step": step} | summarise([curve[step] for curve in curves]) for step in steps]


def _against_ngrams(mean: float | None, baselines: dict[str, float]) -> JsonObject:
    if mean is None or not baselines:
        return {"best_ngram": None, "best_ngram_loss": None, "beats_best_ngram": None}
    name, loss = strongest(baselines)
    return {"best_ngram": name, "best_ngram_loss": loss, "beats_best_ngram": mean < loss}


def _summarise_variant(name: str, rows: list[Row]) -> JsonObject:
    succeeded = [row for row in rows if _succeeded(row)]
    result: JsonObject = {"variant": name}
    result |= {key: rows[0].get(key) for key in ("group", "model")}
    result |= summarise(_values(succeeded, "loss"))
    result["losses"] = {row["seed"]: row["loss"] for row in succeeded}
    result["failed"] = [
        {key: row.get(key) for key in ("seed", "status", "error")}
        for row in rows
        if not _succeeded(row)
    ]
    for key in ("family", "fit"):
        result[key] = next(iter(_values(succeeded, key)), None)
    result["machines"] = sorted({_machine(row) for row in succeeded})
    result["test_loss"] = summarise(_values(succeeded, "test_loss"))
    for key in _MEASURES:
        values = _values(succeeded, key)
        result[key] = float(np.median(values)) if values else None
    result["floors"] = next((row["floors"] for row in succeeded if row.get("floors")), {})
    result |= _against_ngrams(result["mean"], result["floors"])
    result["curve"] = _mean_curve(succeeded)
    return result


def _compare_costs(a: JsonObject, b: JsonObject) -> JsonObject:
    """Which costs a pair has equal, and by what fraction a exceeds b in each."""
    mismatch = {key: a[key] / b[key] - 1 for key in COSTS if a.get(key) and b.get(key)}
    if not mismatch:
        return {}
    equal = [key for key, fraction in mismatch.items() if abs(fraction) <= TOLERANCE]
    return {"equal": equal, "mismatch": mismatch}


def rank_significant(pairs: list[JsonObject]) -> None:
    """Holm-corrects the pairs as one family, and names the `lower` of each significant one."""
    if tested := [pair for pair in pairs if pair["p"] is not None]:
        for pair, adjusted in zip(tested, holm([pair["p"] for pair in tested]), strict=True):
            pair["p_holm"] = adjusted
    for pair in pairs:
        is_significant = pair.get("p_holm", 1) < ALPHA
        lower = pair["a"] if pair["difference"] < 0 else pair["b"]
        pair["lower"] = lower if is_significant else None


def compare_all(variants: list[JsonObject], values_key: str) -> list[JsonObject]:
    """Tests each pair within a group. A variant with no group is compared with every other."""
    pairs = []
    with_results = [variant for variant in variants if variant["n"]]
    for a, b in itertools.combinations(with_results, 2):
        if a["group"] == b["group"] or None in (a["group"], b["group"]):
            names = {"a": a["variant"], "b": b["variant"]}
            pairs.append(names | compare(a[values_key], b[values_key]) | _compare_costs(a, b))
    rank_significant(pairs)
    return pairs


def _score(row: Row, evaluation: str | None, split: str, metric: str) -> float | None:
    """A run's score in a named evaluation, or with None in the setting that it trained in."""
    if evaluation is None:
        return row.get(f"test_{metric}" if split == "test" else metric)
    return row.get("evaluations", {}).get(evaluation, {}).get(split, {}).get(metric)


def _better(pair: JsonObject, metric: str) -> str | None:
    if pair["lower"] is None or metric not in HIGHER_IS_BETTER:
        return pair["lower"]
    return pair["a"] if pair["lower"] == pair["b"] else pair["b"]


def _evaluation(by_variant: RowsByVariant, name: str | None, split: str, metric: str) -> JsonObject:
    variants = []
    for variant, rows in by_variant.items():
        scores = {row["seed"]: _score(row, name, split, metric) for row in rows if _succeeded(row)}
        values = {seed: score for seed, score in scores.items() if score is not None}
        if values:
            entry = {"variant": variant, "group": rows[0].get("group"), "values": values}
            variants.append(entry | summarise(list(values.values())))
    pairs = compare_all(variants, "values")
    for pair in pairs:
        pair["better"] = _better(pair, metric)
    result: JsonObject = {"name": name, "split": split, "metric": metric}
    return result | {"variants": variants, "comparisons": pairs}


def _evaluations(by_variant: RowsByVariant) -> Iterator[JsonObject]:
    """Yields the study's metric on each split, as trained and in each named evaluation."""
    rows = list(itertools.chain.from_iterable(by_variant.values()))
    metric = next(iter(_values(rows, "metric")), "loss")
    names = list(dict.fromkeys(name for row in rows for name in row.get("evaluations", ())))
    if metric != "loss":  # The main table has the loss as trained.
        names.insert(0, None)
    for name, split in itertools.product(names, _SPLITS):
        evaluation = _evaluation(by_variant, name, split, metric)
        if evaluation["variants"]:
            yield evaluation


def _data_of(row: Row) -> tuple[Any, ...]:
    """Identifies the corpus and the tokenizer that a row's loss is measured on."""
    return tuple(row.get(f"{key}_fingerprint") or row.get(key) for key in ("corpus", "tokenizer"))


def _group_by_data(rows: list[Row]) -> dict[Any, RowsByVariant]:
    with_data = [row for row in rows if any(_data_of(row))] or rows
    first_of_variant = {row["variant"]: row for row in reversed(with_data)}
    groups: dict[Any, RowsByVariant] = {}
    for row in sorted(rows, key=lambda row: row.get("order", 0)):
        data = _data_of(row)
        if not any(data) and not _succeeded(row):
            # It failed before it had data, so it goes with the other runs of its variant.
            data = _data_of(first_of_variant.get(row["variant"], with_data[0]))
        groups.setdefault(data, {}).setdefault(row["variant"], []).append(row)
    return groups


def analyse(rows: list[Row]) -> list[JsonObject]:
    """Returns one table for each corpus and tokenizer: per-token losses compare only within one."""
    tables = []
    for data, by_variant in _group_by_data(rows).items():
        example = next(row for row in rows if _data_of(row) == data)
        variants = [_summarise_variant(name, runs) for name, runs in by_variant.items()]
        table = {key: example.get(key) for key in ("corpus", "corpus_fingerprint", "tokenizer")}
        table["variants"] = variants
        table["comparisons"] = compare_all(variants, "losses")
        table["evaluations"] = list(_evaluations(by_variant))
        table["fit"] = fit(variants)
        tables.append(table)
    return tables


def on_one_machine(variants: list[JsonObject]) -> bool:
    """Whether the variants' step times can be compared."""
    return len({machine for variant in variants for machine in variant["machines"]}) < 2
