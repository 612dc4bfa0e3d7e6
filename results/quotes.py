"""The figures that the README's and the paper's prose quote, from the studies' rows."""

from results import stored_size
from results.reading import (
    TRAINED_LENGTH,
    by_length,
    by_loops,
    by_name,
    by_pair,
    corpora,
    scores_of,
    study,
    trial_scores,
)
from results.tables import PUBLISHED, WEIGHT_DECAY, puzzle_leads
from tidxflow.aliases import JsonObject
from tidxflow.studies.search import LEARNING_RATE
from tidxflow.studies.tables import estimates, interval

Quotes = dict[str, str]
_DEFAULT_DECAY = 0.1


def _gain(loss: JsonObject, other: JsonObject) -> float:
    """The fraction by which the mean loss of `other` is lower."""
    return 1 - other["mean"] / loss["mean"]


def _with_interval(value: float, bounds: list[float]) -> str:
    return f"{value:.3f} ({interval(bounds)})"


def _puzzles() -> Quotes:
    corpus = study("puzzles")
    variants = by_name(corpus)

    def solved(name: str, difficulty: str, loops: int) -> str:
        return f"{scores_of(name, by_loops(corpus, kind=difficulty))[loops]['mean']:.0%}"

    index = puzzle_leads(corpus, "hard", 128)["looped, time index"]
    return {
        "sudoku_parameters": f"{variants['looped']['parameters']:,.0f}",
        "sudoku_easy": solved("looped", "easy", 128),
        "sudoku_hard": solved("looped", "hard", 128),
        "sudoku_easy_at_4": solved("looped", "easy", 4),
        "sudoku_unshared_easy": solved("unshared, equal compute", "easy", 4),
        "sudoku_unshared_hard": solved("unshared, equal compute", "hard", 4),
        "sudoku_no_carry_hard": solved("looped, no carry", "hard", 128),
        "sudoku_index_lead": _with_interval(index["difference"], index["ci95"]),
    }


def _headline() -> Quotes:
    variants = by_name(study("headline"))
    tis = variants["tis"]
    looped = variants["looped"]
    narrow = variants["transformer, equal parameters"]
    both_equal = variants["transformer, both equal"]
    return {
        "headline_millions": f"{looped['parameters'] / 1e6:.2f}",
        "looped_over_narrow_compute": f"{looped['flops'] / narrow['flops']:.1f}",
        "untying_gain": f"{_gain(variants['tim'], variants['tim, unshared, equal compute']):.0%}",
        "both_equal_gain": f"{_gain(looped, both_equal):.0%}",
        "both_equal_text": f"{both_equal['steps'] / tis['steps']:.1f}",
        "looped_extra_flops": f"{looped['flops'] / tis['flops'] - 1:.0%}",
    }


def _size_cap() -> Quotes:
    gaps = stored_size.gaps("float32")
    plain = stored_size.scores("float32")
    rounded = stored_size.scores("int4")
    int8_costs = [
        run["mean"] - plain[name]["mean"] for name, run in stored_size.scores("int8").items()
    ]
    tis_gaps = [gaps[f"tis, {ratio}"]["difference"] for ratio in stored_size.RATIOS]
    lead = gaps["looped, 160"]
    low, high = lead["ci95"]

    def extra_flops(model: str) -> str:
        return f"{plain[f'{model}, 160']['flops'] / plain['transformer, 160']['flops'] - 1:.0%}"

    def int4_cost(model: str) -> str:
        return f"{rounded[f'{model}, 160']['mean'] - plain[f'{model}, 160']['mean']:.2f}"

    return {
        "cap_kilobytes": f"{stored_size.file_bytes('transformer, 160', 'float32') / 1000:.0f}",
        "cap_looped_lead": _with_interval(-lead["difference"], [-high, -low]),
        "cap_looped_lead_short": f"{-lead['difference']:.3f}",
        "cap_looped_p": f"{lead['p_holm']:.2f}",
        "cap_looped_flops": extra_flops("looped"),
        "cap_late_flops": extra_flops("looped late"),
        "cap_tis_gaps": f"{min(tis_gaps):.2f} to {max(tis_gaps):.2f}",
        "cap_int8_cost": f"{max(int8_costs):.4f}",
        "cap_int4_transformer": int4_cost("transformer"),
        "cap_int4_looped": int4_cost("looped"),
        "cap_int4_tis": int4_cost("tis"),
    }


def _compact() -> Quotes:
    variants = by_name(study("compact"))
    return {
        "compact_tis": f"{variants['tis']['mean']:.3f}",
        "compact_unshared": f"{variants['tis, unshared']['mean']:.3f}",
        "compact_transformer": f"{variants['transformer']['mean']:.3f}",
    }


def _scaling() -> Quotes:
    corpus = study("scaling")
    constants = estimates(corpus["fit"])
    worth = constants["copies that 4 loops are worth"]
    misses = [
        abs(point["predicted"]["value"] - by_name(corpus)[point["variant"]]["mean"])
        for point in corpus["fit"]["points"]
        if point["held_out"]
    ]
    return {
        "law_miss": f"{max(misses):.3f}",
        "phi": _with_interval(constants["phi"]["value"], constants["phi"]["ci95"]),
        "four_loops": _with_interval(worth["value"], worth["ci95"]),
        "four_loops_short": f"{worth['value']:.1f}",
    }


def _reasoning() -> Quotes:
    (task,) = (task for task in corpora("reasoning") if task["corpus"] == "group_product")
    looped, indexed, deep, _ = by_name(task)
    scores = scores_of(looped, by_length(task))
    deep_scores = scores_of(deep, by_length(task))
    by_seed = deep_scores[TRAINED_LENGTH]["values"]
    best_seed = max(by_seed, key=by_seed.get)
    by_rate = trial_scores("reasoning", LEARNING_RATE, "exact_match")[deep]
    *_, quarter_rate, half_rate, _chosen = sorted(by_rate)
    sizes = {name: variant["parameters"] for name, variant in by_name(task).items()}
    return {
        "products_of_16": f"{scores[16]['mean']:.1%}",
        "products_of_32": f"{scores[32]['mean']:.0%}",
        "indexed_products_of_32": f"{scores_of(indexed, by_length(task))[32]['mean']:.0%}",
        "unshared_products_of_16": f"{deep_scores[16]['mean']:.0%}",
        "index_extra_parameters": f"{sizes[indexed] / sizes[looped] - 1:.0%}",
        "deep_over_looped": f"{sizes[deep] / sizes[looped]:.0f}",
        "deep_lower_trials": f"{min(by_rate[quarter_rate], by_rate[half_rate]):.2f}",
        "deep_best_seed_at_12": f"{deep_scores[12]['values'][best_seed]:.3f}",
    }


def _elastic() -> Quotes:
    corpus = study("elastic")
    evaluations = by_loops(corpus)

    def pair(loops: int, other: str) -> JsonObject:
        return by_pair(evaluations[loops])["elastic", other]

    gaps = [pair(loops, f"trained at {loops}")["difference"] for loops in (2, 4, 8)]
    at_4 = scores_of("trained at 4", evaluations)
    losses = [score["mean"] - at_4[4]["mean"] for loops, score in at_4.items() if loops != 4]
    return {
        "elastic_parameters": f"{by_name(corpus)['elastic']['parameters']:,.0f}",
        "elastic_gaps": f"{min(gaps):.3f} to {max(gaps):.3f}",
        "fixed_count_loss": f"{min(losses):.2f}",
        "elastic_index_gain": f"{-pair(2, 'elastic, time constant')['difference']:.3f}",
        "elastic_p_at_8": f"{pair(8, 'trained at 8')['p_holm']:.3f}",
    }


def _scarce() -> Quotes:
    by_decay = trial_scores("scarce", WEIGHT_DECAY, "loss")
    factors = [min(losses, key=losses.__getitem__) / _DEFAULT_DECAY for losses in by_decay.values()]
    gains = [losses[_DEFAULT_DECAY] - min(losses.values()) for losses in by_decay.values()]
    means = [variant["mean"] for variant in study("scarce")["variants"]]
    return {
        "best_decays": f"{min(factors):.0f} to {max(factors):.0f}",
        "decay_gain": f"{min(gains):.2f}",
        "tuned_spread": f"{max(means) - min(means):.3f}",
    }


def _published() -> Quotes:
    reference = by_name(study("reference"))
    ours = by_name(study("one_recipe"))
    plain_parameters = ours["transformer, equal shape"]["parameters"]
    gaps = [abs(reference[name]["mean"] - loss) for name, loss in PUBLISHED.items()]
    return {f"published_{name}": f"{loss:.3f}" for name, loss in PUBLISHED.items()} | {
        "published_mlp_parameters": f"{reference['tim']['parameters']:,.0f}",
        "standard_millions": f"{reference['hyper_stack']['parameters'] / 1e6:.0f}",
        "plain_millions": f"{plain_parameters / 1e6:.1f}",
        "mlp_compression": f"{plain_parameters / reference['tim']['parameters']:.0f}",
        "causal_gap": f"{max(gaps):.3f}",
        "published_ssm_lead": f"{1 - PUBLISHED['tis'] / PUBLISHED['tim']:.0%}",
        "ssm_lead": f"{_gain(ours['tim'], ours['tis']):.1%}",
        "index_gain": f"{_gain(ours['tim, time constant'], ours['tim']):.1%}",
    }


def quotes() -> Quotes:
    """Returns every figure as text, by the name under which a page or the paper quotes it."""
    on_tasks = _puzzles() | _reasoning()
    on_text = _headline() | _size_cap() | _compact() | _scaling() | _elastic() | _scarce()
    return on_tasks | on_text | _published()
