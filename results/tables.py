"""The tables that the docs and the paper quote, from the studies' rows."""

from results import stored_size
from results.cells import mean_and_sd, starred_difference, teraflops
from results.reading import (
    DIFFICULTIES,
    TRAINED_LENGTH,
    by_length,
    by_loops,
    by_name,
    by_pair,
    corpora,
    scores_of,
    study,
    task_and_model,
    trial_scores,
)
from tidxflow.aliases import JsonObject
from tidxflow.studies.markup import Table
from tidxflow.studies.search import LEARNING_RATE
from tidxflow.studies.statistics import compare_all
from tidxflow.studies.tables import NOT_SIGNIFICANT, estimates, interval, number, seeds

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
COMPACT_QUESTIONS = {
    "Against attention": [("tis", "transformer")],
    "Sharing": [("tis", "tis, unshared")],
}
WEIGHT_DECAY = "optimizer.weight_decay"
# The validation losses that zaphrode/qkvflow reports.
PUBLISHED = {"tis": 2.058, "tim": 2.217, "node": 2.315, "hyper_stack": 2.365}


def _best_ngrams(corpus: JsonObject) -> dict[str, float]:
    """The strongest n-gram baseline for each training budget, by its name in a table."""
    budgets = {variant["steps"]: variant for variant in corpus["variants"] if variant["n"]}
    baselines = {}
    for steps, variant in budgets.items():
        name = f"best n-gram ({variant['best_ngram']})"
        if len(budgets) > 1:
            name += f", {steps:,.0f} steps"
        baselines[name] = variant["best_ngram_loss"]
    return baselines


def losses(corpus: JsonObject) -> Table:
    """Each variant's costs and losses, above the n-gram baselines."""
    has_test_loss = any(variant["test_loss"]["n"] for variant in corpus["variants"])
    header = ["Model", "Parameters", "TFLOP", "Seeds", "Validation", "95% t-interval"]
    if has_test_loss:
        header.append("Test")
    rows = [header]
    for name, variant in by_name(corpus).items():
        row = [name, number(variant["parameters"], ",.0f"), teraflops(variant), seeds(variant)]
        row += [number(variant["mean"]), interval(variant["ci95"])]
        if has_test_loss:
            if variant["test_loss"]["n"] != variant["n"]:
                raise SystemExit(f"Only some seeds of {name} have a test loss.")
            row.append(number(variant["test_loss"]["mean"]))
        rows.append(row)
    for name, loss in _best_ngrams(corpus).items():
        cells = {"Model": name, "Validation": number(loss)}
        rows.append([cells.get(column, "") for column in header])
    return rows


def single_runs(corpus: JsonObject) -> Table:
    """The variants of a study that is itself a search, and so has one seed."""
    rows = [["Trial", "Parameters", "TFLOP", "Validation"]]
    for name, variant in sorted(by_name(corpus).items()):
        costs = [number(variant["parameters"], ",.0f"), teraflops(variant)]
        rows.append([name, *costs, number(variant["mean"])])
    return rows


def _verdict(pair: JsonObject) -> str:
    if pair["lower"]:
        return "A" if pair["lower"] == pair["a"] else "B"
    return NOT_SIGNIFICANT if pair["test"] else pair["note"]


def questions(corpus: JsonObject, asked: Questions) -> Table:
    """The report's own tests, so Holm's correction is over all pairs and not only these."""
    pairs = by_pair(corpus)
    rows = [["Question", "A", "B", "A - B", "95% t-interval", "Holm p", "Lower"]]
    for question, names in asked.items():
        for a, b in names:
            pair = pairs[a, b]
            row = [question, a, b, number(pair["difference"], "+.3f"), interval(pair.get("ci95"))]
            rows.append([*row, number(pair.get("p_holm"), ".2g"), _verdict(pair)])
    return rows


def reference(corpus: JsonObject) -> Table:
    """The published losses beside those of causal versions."""
    rows = [["Model", "Published, with the future visible", "Causal"]]
    for name, variant in by_name(corpus).items():
        rows.append([name, number(PUBLISHED[name]), number(variant["mean"])])
    rows.append(["3-gram", "", number(corpus["variants"][0]["floors"]["3"])])
    for name, loss in _best_ngrams(corpus).items():
        rows.append([name, "", number(loss)])
    return rows


def reasoning(tasks: list[JsonObject]) -> Table:
    """Each model's exact match at each length."""
    lengths = list(by_length(tasks[0]))
    rows = [["Task", "Model", "Parameters", *(f"Length {length}" for length in lengths)]]
    for task in tasks:
        for name, variant in by_name(task).items():
            scores = scores_of(name, by_length(task)).values()
            if len(scores) < len(lengths) or any(score["n"] != variant["n"] for score in scores):
                raise SystemExit(f"Only some seeds of {name} have every test score.")
            cells = [mean_and_sd(score | {"failed": variant["failed"]}) for score in scores]
            rows.append([*task_and_model(name), number(variant["parameters"], ",.0f"), *cells])
    return rows


def reasoning_questions(tasks: list[JsonObject]) -> Table:
    """The score of `looped` minus each other model's, at each length beyond those of training."""
    lengths = [length for length in by_length(tasks[0]) if length > TRAINED_LENGTH]
    rows = [["Task", "Lead of looped over", *(f"Length {length}" for length in lengths)]]
    for task in tasks:
        looped, *others = by_name(task)
        for other in others:
            pairs = [by_pair(by_length(task)[length])[looped, other] for length in lengths]
            rows.append([*task_and_model(other), *map(starred_difference, pairs)])
    return rows


def elastic(corpus: JsonObject) -> Table:
    """Each model's validation and test loss, at each loop count that it was scored at."""
    loop_counts = list(by_loops(corpus))
    rows = [["Model", "TFLOP", *(f"{loops} loops" for loops in loop_counts)]]
    for name, variant in by_name(corpus).items():
        validation = scores_of(name, by_loops(corpus, "validation"))
        test = scores_of(name, by_loops(corpus, "test"))
        scores = [*validation.values(), *test.values()]
        if variant["failed"] or any(score["n"] != variant["n"] for score in scores):
            raise SystemExit(f"Only some seeds of {name} have every score.")
        cells = {
            loops: f"{number(score['mean'])} / {number(test[loops]['mean'])}"
            for loops, score in validation.items()
        }
        rows.append([name, teraflops(variant), *(cells.get(loops, "") for loops in loop_counts)])
    return rows


def elastic_questions(corpus: JsonObject) -> Table:
    """The loss of `elastic` minus each other model's, at each loop count."""
    evaluations = by_loops(corpus)
    rows = [["Loss of elastic minus", *(f"{loops} loops" for loops in evaluations)]]
    for other in ("trained at each", "trained at 4", "elastic, time constant"):
        row = [other]
        for loops, evaluation in evaluations.items():
            pair = by_pair(evaluation).get(("elastic", other.replace("each", str(loops))))
            row.append(starred_difference(pair) if pair else "")
        rows.append(row)
    return rows


def puzzles(corpus: JsonObject) -> Table:
    """The share of puzzles that each model gets entirely right, at each loop count."""
    budgets = list(by_loops(corpus, kind=DIFFICULTIES[0]))
    rows = [["Puzzles", "Model", "Parameters", *(f"{loops} loops" for loops in budgets)]]
    for difficulty in DIFFICULTIES:
        for name, variant in by_name(corpus).items():
            scores = scores_of(name, by_loops(corpus, kind=difficulty))
            if variant["failed"] or any(score["n"] != variant["n"] for score in scores.values()):
                raise SystemExit(f"Only some seeds of {name} have every score.")
            cells = {loops: mean_and_sd(score | {"failed": []}) for loops, score in scores.items()}
            row = [difficulty, name, number(variant["parameters"], ",.0f")]
            rows.append([*row, *(cells.get(loops, "") for loops in budgets)])
    return rows


def puzzle_leads(corpus: JsonObject, difficulty: str, budget: int) -> dict[str, JsonObject]:
    """Tests `looped` against each other model, all at the most loops that they have in `budget`."""
    entries = []
    for name in by_name(corpus):
        scores = scores_of(name, by_loops(corpus, kind=difficulty))
        entries.append(scores[max(loops for loops in scores if loops <= budget)])
    return {pair["b"]: pair for pair in compare_all(entries, "values") if pair["a"] == "looped"}


def puzzle_questions(corpus: JsonObject) -> Table:
    """The lead of `looped`, at equal test-time compute and with the largest budget."""
    fewest, *_, most = by_loops(corpus, kind=DIFFICULTIES[0])
    columns = {
        f"Easy, {fewest} loops": puzzle_leads(corpus, "easy", fewest),
        f"Easy, up to {most}": puzzle_leads(corpus, "easy", most),
        f"Hard, up to {most}": puzzle_leads(corpus, "hard", most),
    }
    rows = [["Lead of looped over", *columns]]
    for other in list(by_name(corpus))[1:]:
        rows.append([other, *(starred_difference(leads[other]) for leads in columns.values())])
    return rows


def kv_sharing(corpus: JsonObject) -> Table:
    """Each kind of cache, and its loss minus that of the first."""
    variants = by_name(corpus)
    baseline = next(iter(variants))
    rows = [["Keys and values", "TFLOP", "Validation", "Change"]]
    for name, variant in variants.items():
        change = ""
        if pair := by_pair(corpus).get((baseline, name)):
            low, high = pair["ci95"]
            reversed_pair = pair | {"difference": -pair["difference"], "ci95": [-high, -low]}
            change = starred_difference(reversed_pair)
        rows.append([name, teraflops(variant), mean_and_sd(variant), change])
    return rows


def trials(name: str, title: str, key: str, metric: str) -> Table:
    """The validation score of each of a study's trials."""
    scores = trial_scores(name, key, metric)
    grid = sorted({value for by_value in scores.values() for value in by_value})
    rows = [[title, *map(str, grid)]]
    for variant in by_name(study(name)):
        rows.append([variant, *(number(scores[variant][value]) for value in grid)])
    return rows


def _estimate(estimate: JsonObject) -> list[str]:
    return [number(estimate["value"]), interval(estimate["ci95"])]


def law(fit: JsonObject) -> Table:
    """The scaling law's constants."""
    rows = [[name, *_estimate(estimate)] for name, estimate in estimates(fit).items()]
    return [["Quantity", "Estimate", "95% bootstrap interval"], *rows]


def held_out(corpus: JsonObject) -> Table:
    """The scaling law's predictions for the variants that it was not fitted to."""
    variants = by_name(corpus)
    rows = [
        ["Held out", "Predicted", "95% prediction interval", "Validation", "95% t-interval", "Test"]
    ]
    for point in corpus["fit"]["points"]:
        if point["held_out"]:
            variant = variants[point["variant"]]
            row = [point["variant"], *_estimate(point["predicted"])]
            row += [number(variant["mean"]), interval(variant["ci95"])]
            rows.append([*row, number(variant["test_loss"]["mean"])])
    return rows


def tables() -> dict[str, Table]:
    """Returns every table, by the name that a page or the paper includes it under."""
    return {
        "headline": losses(study("headline")),
        "questions": questions(study("headline"), QUESTIONS),
        "reasoning": reasoning(corpora("reasoning")),
        "reasoning_questions": reasoning_questions(corpora("reasoning")),
        "puzzles": puzzles(study("puzzles")),
        "puzzle_questions": puzzle_questions(study("puzzles")),
        "puzzle_trials": trials("puzzles", "Learning rate", LEARNING_RATE, "exact_match"),
        "size_cap": stored_size.losses(),
        "size_cap_costs": stored_size.costs(),
        "size_cap_questions": stored_size.questions(),
        "size_cap_noise": stored_size.noise(),
        "size_cap_shapes": single_runs(study("size_cap_shapes")),
        "compact": losses(study("compact")),
        "compact_questions": questions(study("compact"), COMPACT_QUESTIONS),
        "compact_search": single_runs(study("compact_search")),
        "kv_sharing": kv_sharing(study("kv_sharing")),
        "elastic": elastic(study("elastic")),
        "elastic_questions": elastic_questions(study("elastic")),
        "decays": trials("scarce", "Weight decay", WEIGHT_DECAY, "loss"),
        "scarce": losses(study("scarce")),
        "scarce_questions": questions(study("scarce"), SCARCE_QUESTIONS),
        "law": law(study("scaling")["fit"]),
        "held_out": held_out(study("scaling")),
        "reference": reference(study("reference")),
        "one_recipe": losses(study("one_recipe")),
    }
