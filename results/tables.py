"""The tables that the README, the docs and the paper quote, from the studies' rows."""

from functools import cache
from pathlib import Path
from typing import Any

from tidxflow.studies.rows import RUNS_FILE, SEARCH_FILE, read_runs
from tidxflow.studies.statistics import analyse
from tidxflow.studies.tables import Table, estimates, interval, number, seeds

# Each question of a study, and the pairs A - B that answer it.
Questions = dict[str, list[tuple[str, str]]]
QUESTIONS = {
    "Time index": [("tim", "tim, time constant")],
    "SSM": [("tis", "tim")],
    "Gates or a plain loop": [("tim", "looped")],
    "Equal parameters": [
        ("tis", "tis, unshared, equal parameters"),
        ("looped", "transformer, equal parameters"),
    ],
    "Equal compute": [("tim", "tim, unshared, equal compute")],
    "Both equal": [("tis", "transformer, both equal"), ("looped", "transformer, both equal")],
}
SCARCE_QUESTIONS = {
    "Equal shape": [("tim", "tim, unshared")],
    "Equal parameters": [("tim", "tim, unshared, equal parameters")],
    "Generated weights": [("tim", "node"), ("tis", "node")],
}
TRAINED_LENGTH = 8  # In the reasoning study.
# The validation losses that zaphrode/qkvflow reports.
PUBLISHED = {"tis": 2.058, "tim": 2.217, "node": 2.315, "hyper_stack": 2.365}


@cache
def corpora(name: str) -> list[dict[str, Any]]:
    return analyse(read_runs(Path(__file__).parent / name / RUNS_FILE))


def study(name: str) -> dict[str, Any]:
    (table,) = corpora(name)
    return table


def losses(table: dict[str, Any]) -> Table:
    tested = any(v["test_loss"]["n"] for v in table["variants"])
    rows = [["Model", "Parameters", "TFLOP", "Seeds", "Validation", "95% t-interval"]]
    rows[0] += ["Test"] * tested
    for v in table["variants"]:
        if v["test_loss"]["n"] != v["n"] * tested:
            raise SystemExit(f"Only some seeds of {v['variant']} have a test loss.")
        costs = [number(v["parameters"], ",.0f"), number(v["flops"] and v["flops"] / 1e12, ".1f")]
        row = [v["variant"], *costs, seeds(v), number(v["mean"]), interval(v["ci95"])]
        rows.append(row + [number(v["test_loss"]["mean"])] * tested)
    floors = table["variants"][0]["floors"]
    for order in ("2", min(floors, key=floors.get)):
        rows.append([f"{order}-gram counts", "", "", "", number(floors[order]), "", *[""] * tested])
    return rows


def _difference(pair: dict[str, Any]) -> list[str]:
    difference = [number(pair["difference"], "+.3f"), interval(pair.get("ci95"))]
    return [*difference, number(pair.get("p_holm"), ".2g")]


def _verdict(pair: dict[str, Any]) -> str:
    undecided = "not separated" if pair["test"] else pair["note"]
    return {pair["a"]: "A", pair["b"]: "B", None: undecided}[pair["lower"]]


def _pairs(table: dict[str, Any]) -> dict[tuple[str, str], dict[str, Any]]:
    return {(pair["a"], pair["b"]): pair for pair in table["comparisons"]}


def questions(table: dict[str, Any], all_asked: Questions) -> Table:
    """The report's own tests, so Holm's correction is over all pairs and not only these."""
    pairs = _pairs(table)
    rows = [["Question", "A", "B", "A - B", "95% t-interval", "Holm p", "Lower"]]
    for question, asked in all_asked.items():
        for a, b in asked:
            rows.append([question, a, b, *_difference(pairs[a, b]), _verdict(pairs[a, b])])
    return rows


def reference(table: dict[str, Any]) -> Table:
    rows = [
        [v["variant"], number(PUBLISHED[v["variant"]]), number(v["mean"])]
        for v in table["variants"]
    ]
    floors = [[f"{n}-gram counts", "", number(table["variants"][0]["floors"][n])] for n in "23"]
    return [["Model", "Published, with the future visible", "Causal"], *rows, *floors]


def _spread(v: dict[str, Any]) -> str:
    failed = f", {len(v['failed'])} failed" * bool(v["failed"])
    return f"{number(v['mean'])} ({number(v['sd'])}){failed}"


def settings() -> Table:
    """A row for each size, length and corpus. The last column has only separated pairs."""
    rows = [["Setting", "tis", "tim", "transformer", "Best counts", "Lower < higher"]]
    for table in (*corpora("shapes"), *corpora("lengths"), *corpora("datasets")):
        for group in dict.fromkeys(v["group"] for v in table["variants"]):
            own = {v["variant"]: v for v in table["variants"] if v["group"] == group}
            order: dict[str, list[str]] = {}
            for pair in table["comparisons"]:
                if pair["lower"] in own:
                    (higher,) = {pair["a"], pair["b"]} - {pair["lower"]}
                    order.setdefault(own[pair["lower"]]["model"], []).append(own[higher]["model"])
            by_model = {v["model"]: v for v in own.values()}
            row = [group or f"{table['corpus']}, {table['tokenizer']}"]
            row += [_spread(by_model[model]) for model in rows[0][1:4]]
            verdict = "; ".join(f"{low} < {', '.join(high)}" for low, high in order.items())
            floor = number(min(by_model["tis"]["floors"].values()))
            rows.append([*row, floor, verdict or "not separated"])
    return rows


def transfer() -> Table:
    (table,) = (table for table in corpora("transfer") if table["corpus"] == "ptb")
    found = {v["variant"]: v for v in table["variants"]}
    ways = ("afresh", "fine-tuned", "LoRA")
    rows = [[m, *(_spread(found[f"{m} {way}"]) for way in ways)] for m in ("tis", "transformer")]
    return [["Model", *ways], *rows]


def ablations(table: dict[str, Any]) -> Table:
    """Each change less `tis`, with a star if the two are separated."""
    variants = {v["variant"]: v for v in table["variants"]}
    pairs = {pair["b"]: pair for pair in table["comparisons"] if pair["a"] == "tis"}
    changes: dict[str, list[str]] = {}
    for name, v in variants.items():
        if v["group"]:
            pair = pairs.get(name)
            figure = f"{-pair['difference']:+.3f}{'*' * bool(pair['lower'])}" if pair else "n/a"
            failed = f" ({len(v['failed'])} failed)" * bool(v["failed"])
            changes.setdefault(v["group"], []).append(f"{name.partition('=')[2]}: {figure}{failed}")
    header = ["Key", f"Change in loss from tis, whose loss is {_spread(variants['tis'])}"]
    return [header, *([key, "; ".join(values)] for key, values in changes.items())]


def by_length(table: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """A task's scores on the test split. Its recipe was chosen on long validation examples."""
    tested = (e for e in table["evaluations"] if e["split"] == "test")
    return {int(e["name"].split()[1]) if e["name"] else TRAINED_LENGTH: e for e in tested}


def task_and_model(variant: str) -> list[str]:
    return variant.split(": ")


def reasoning(tasks: list[dict[str, Any]]) -> Table:
    rows = [["Task", "Model", "Parameters", *(f"Length {n}" for n in by_length(tasks[0]))]]
    for table in tasks:
        for i, v in enumerate(table["variants"]):
            scores = [e["variants"][i] for e in by_length(table).values()]
            if any((own["variant"], own["n"]) != (v["variant"], v["n"]) for own in scores):
                raise SystemExit(f"Only some seeds of {v['variant']} have every test score.")
            cells = [_spread(own | {"failed": v["failed"]}) for own in scores]
            rows.append([*task_and_model(v["variant"]), number(v["parameters"], ",.0f"), *cells])
    return rows


def _starred(pair: dict[str, Any]) -> str:
    """A - B and its interval, with a star if the two are separated."""
    difference, bounds, _ = _difference(pair)
    return f"{difference} ({bounds}){'*' * bool(pair['lower'])}"


def reasoning_questions(tasks: list[dict[str, Any]]) -> Table:
    """`looped` less each other model, at each length beyond those of training."""
    lengths = [n for n in by_length(tasks[0]) if n > TRAINED_LENGTH]
    rows = [["Task", "Lead of looped over", *(f"Length {n}" for n in lengths)]]
    for table in tasks:
        looped, *others = (v["variant"] for v in table["variants"])
        found = [_pairs(by_length(table)[n]) for n in lengths]
        rows += [[*task_and_model(b), *(_starred(at[looped, b]) for at in found)] for b in others]
    return rows


def by_loops(table: dict[str, Any], split: str = "validation") -> dict[int, dict[str, Any]]:
    own = (e for e in table["evaluations"] if e["split"] == split)
    return dict(sorted((int(e["name"].split()[0]), e) for e in own))


def scores_of(variant: str, found: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    return {n: v for n, e in found.items() for v in e["variants"] if v["variant"] == variant}


def elastic(table: dict[str, Any]) -> Table:
    """Each model's validation and test loss, at each number of loops that it was scored at."""
    counts = by_loops(table)
    rows = [["Model", "TFLOP", *(f"{n} loops" for n in counts)]]
    for v in table["variants"]:
        splits = [scores_of(v["variant"], by_loops(table, s)) for s in ("validation", "test")]
        cells = {n: [split[n] for split in splits] for n in splits[0]}
        if v["failed"] or any(own["n"] != v["n"] for cell in cells.values() for own in cell):
            raise SystemExit(f"Only some seeds of {v['variant']} have every score.")
        means = [" / ".join(number(own["mean"]) for own in cells.get(n, ())) for n in counts]
        rows.append([v["variant"], number(v["flops"] / 1e12, ".1f"), *means])
    return rows


def elastic_questions(table: dict[str, Any]) -> Table:
    """`elastic` less each other model, at each number of loops."""
    found = by_loops(table)
    rows = [["Loss of elastic less that of", *(f"{n} loops" for n in found)]]
    for other in ("trained at each", "trained at 4", "elastic, time constant"):
        pairs = (
            _pairs(e).get(("elastic", other.replace("each", str(n)))) for n, e in found.items()
        )
        rows.append([other, *(_starred(pair) if pair else "" for pair in pairs)])
    return rows


def decays(table: dict[str, Any]) -> Table:
    """The validation loss of each trial of the scarce study."""
    found = {
        (row["variant"], row["search_values"]["optimizer.weight_decay"]): row["loss"]
        for row in read_runs(Path(__file__).parent / "scarce" / SEARCH_FILE)
    }
    grid, names = sorted({decay for _, decay in found}), [v["variant"] for v in table["variants"]]
    rows = [[name, *(number(found[name, decay]) for decay in grid)] for name in names]
    return [["Weight decay", *map(str, grid)], *rows]


def _estimate(found: dict[str, Any]) -> list[str]:
    return [number(found["value"]), interval(found["ci95"])]


def law(fit: dict[str, Any]) -> Table:
    rows = [[name, *_estimate(own)] for name, own in estimates(fit).items()]
    return [["Quantity", "Estimate", "95% bootstrap interval"], *rows]


def held_out(table: dict[str, Any]) -> Table:
    variants = {v["variant"]: v for v in table["variants"]}
    rows = [
        ["Held out", "Predicted", "95% prediction interval", "Validation", "95% t-interval", "Test"]
    ]
    for point in table["fit"]["points"]:
        if point["held_out"]:
            v = variants[point["variant"]]
            measured = [number(v["mean"]), interval(v["ci95"]), number(v["test_loss"]["mean"])]
            rows.append([v["variant"], *_estimate(point["predicted"]), *measured])
    return rows


def tables() -> dict[str, Table]:
    headline, scarce, scaling = map(study, ("headline", "scarce", "scaling"))
    tasks = corpora("reasoning")
    return {
        "headline": losses(headline),
        "questions": questions(headline, QUESTIONS),
        "reasoning": reasoning(tasks),
        "reasoning_questions": reasoning_questions(tasks),
        "elastic": elastic(study("elastic")),
        "elastic_questions": elastic_questions(study("elastic")),
        "decays": decays(scarce),
        "scarce": losses(scarce),
        "scarce_questions": questions(scarce, SCARCE_QUESTIONS),
        "law": law(scaling["fit"]),
        "held_out": held_out(scaling),
        "reference": reference(study("reference")),
        "one_recipe": losses(study("one_recipe")),
        "baselines": losses(study("baselines")),
        "ablations": ablations(study("ablations")),
        "settings": settings(),
        "transfer": transfer(),
    }
