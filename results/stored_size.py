"""The tables of the study `size_cap`, whose variants are named "MODEL, TOKENS_PER_PARAMETER"."""

from results.cells import difference, mean_and_sd, starred_difference, teraflops
from results.reading import by_name, first_run, study
from tidxflow.aliases import JsonObject
from tidxflow.config import build_model, resolve
from tidxflow.inference.compression import stored_bytes
from tidxflow.models import declared
from tidxflow.studies.markup import Table
from tidxflow.studies.statistics import compare, rank_significant
from tidxflow.studies.tables import number

STUDY = "size_cap"
MODELS = ("transformer", "looped", "looped late", "tis")
RATIOS = (10, 40, 160)
NOISE_RATIO = 40
FORMATS = ("float32", "int8", "int4")
_BYTE_VOCABULARY = 256


def _model_and_ratio(variant: str) -> list[str]:
    return variant.split(", ")


def _in_order() -> list[str]:
    """The variants' names, by budget."""
    return sorted(by_name(study(STUDY)), key=lambda name: int(_model_and_ratio(name)[1]))


def scores(stored_as: str) -> dict[str, JsonObject]:
    """Each variant's loss after an export in one of `FORMATS`, with `values` by seed."""
    variants = by_name(study(STUDY))
    if stored_as == "float32":
        return {name: run | {"values": run["losses"]} for name, run in variants.items()}
    (evaluation,) = (entry for entry in study(STUDY)["evaluations"] if entry["name"] == stored_as)
    rounded = by_name(evaluation)
    if any(rounded[name]["n"] != run["n"] for name, run in variants.items()):
        raise SystemExit(f"Only some runs have a loss in {stored_as}.")
    return {name: run | rounded[name] for name, run in variants.items()}


def _control_of(variant: str) -> str:
    """The transformer that trained in the same way."""
    model, ratio = _model_and_ratio(variant)
    return f"transformer with noise, {ratio}" if "noise" in model else f"transformer, {ratio}"


def gaps(stored_as: str) -> dict[str, JsonObject]:
    """Each shared model's loss minus its control's. Holm's correction covers all of these."""
    by_variant = scores(stored_as)
    pairs = {}
    for name in _in_order():
        control = _control_of(name)
        if name != control:
            test = compare(by_variant[name]["values"], by_variant[control]["values"])
            pairs[name] = {"a": name, "b": control} | test
    rank_significant(list(pairs.values()))
    return pairs


def file_bytes(variant: str, stored_as: str) -> int:
    """The size of an export's `model.safetensors`."""
    row = first_run(STUDY, variant)
    if stored_as != "float32":
        return row["evaluations"][stored_as]["validation"]["bytes"]
    model = build_model(resolve({}, row["settings"]).model, _BYTE_VOCABULARY)
    return stored_bytes(declared(model), None)


def decoding_flops(variant: str) -> int:
    """The forward pass's FLOPs for a token in a full window."""
    return first_run(STUDY, variant)["evaluations"]["int8"]["validation"]["flops_per_token"]


def costs() -> Table:
    """What each model stores and computes, which no budget changes."""
    header = [f"Bytes, {stored_as}" for stored_as in FORMATS]
    rows = [["Model", "Parameters", *header, "FLOPs to decode a token"]]
    for model in MODELS:
        variant = f"{model}, {RATIOS[0]}"
        sizes = [file_bytes(variant, stored_as) for stored_as in FORMATS]
        values = [first_run(STUDY, variant)["parameters"], *sizes, decoding_flops(variant)]
        rows.append([model, *(number(value, ",.0f") for value in values)])
    return rows


def losses() -> Table:
    """Each variant's training compute, and its loss in each format."""
    columns = [scores(stored_as) for stored_as in FORMATS]
    rows = [["Tokens per parameter", "Model", "Learning rate", "TFLOP", *FORMATS]]
    for name in _in_order():
        model, ratio = _model_and_ratio(name)
        rate = number(first_run(STUDY, name)["learning_rate"], "g")
        cells = [mean_and_sd(column[name]) for column in columns]
        rows.append([ratio, model, rate, teraflops(columns[0][name], digits=2), *cells])
    return rows


def questions() -> Table:
    """The loss of each shared model minus the transformer's, in each format."""
    columns = [gaps(stored_as) for stored_as in FORMATS]
    rows = [["Tokens per parameter", "Model", *FORMATS]]
    for name in columns[0]:
        model, ratio = _model_and_ratio(name)
        rows.append([ratio, model, *(starred_difference(column[name]) for column in columns)])
    return rows


def noise_effect(model: str, stored_as: str) -> JsonObject:
    """A model's loss when it trains with int4 noise, minus that without."""
    by_variant = scores(stored_as)
    noisy = by_variant[f"{model} with noise, {NOISE_RATIO}"]
    return compare(noisy["values"], by_variant[f"{model}, {NOISE_RATIO}"]["values"])


def noise() -> Table:
    """What quantisation noise changes, before and after rounding."""
    formats = ("float32", "int4")
    rows = [["Change by noise", *formats]]
    for model in ("transformer", "looped", "tis"):
        effects = [noise_effect(model, stored_as) for stored_as in formats]
        rows.append([model, *map(difference, effects)])
    return rows
