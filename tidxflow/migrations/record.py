"""Upgrades the `config.json` of a workdir or an export."""

from etils import epath

from ..aliases import JsonObject
from ..config.schema import flatten, nest
from ..data import TOKENIZER_FILE, Split, read_tokenizer
from ..data.splits import checksum
from . import FORMAT_VERSION
from .corpus import unrecorded_readings
from .defaults import FORMAT_1_DEFAULTS
from .recipe import changed_defaults

_SECTIONS = ("seed", "model", "data", "train", "optimizer", "checkpoint", "mesh")


def _layers(settings: JsonObject, inherited: JsonObject) -> dict[str, str]:
    """Format 1 did not say who set a key, so a resume must repeat each one that it can."""
    layers = dict.fromkeys(settings, "file")
    del layers["optimizer.factors_as_matrices"]  # Its default has changed since.
    for key, default in changed_defaults(settings["model.name"]).items():
        if settings[key] == default:
            del layers[key]
    # The large presets have set it since. The run's 0 must outrank them, as a source's value does.
    layers["optimizer.base_width"] = "source"
    return layers | dict.fromkeys(inherited, "source")


def _completions_are_lines(folder: epath.Path, splits: JsonObject) -> bool:
    """Whether a line break ends each completion of the stored validation split, and only that."""
    if not (folder / "tokens" / "validation.tokens").exists():
        return False
    tokenizer = read_tokenizer(folder / TOKENIZER_FILE)
    split = Split.open(folder / "tokens", "validation", splits["validation"])
    if tokenizer.end_ids or split.examples is None:
        return False
    completions = (split.tokens[first:end].tolist() for _, first, end in split.examples)
    return all(tokenizer.decode(ids).count("\n") == 1 for ids in completions)


def _upgraded_splits(folder: epath.Path, splits: JsonObject) -> JsonObject:
    """The earliest runs stored neither checksums of their tokens nor their prompt format."""
    if all("checksum" in stats for stats in splits.values()):
        return splits
    upgraded = {
        name: stats | {"checksum": checksum(folder / "tokens", name, stats)}
        for name, stats in splits.items()
    }
    if upgraded["train"]["examples"]:
        upgraded["train"]["one_line"] = _completions_are_lines(folder, upgraded)
    return upgraded


def upgrade_record(stored: JsonObject, folder: epath.Path) -> JsonObject:
    """Returns the content of `folder/config.json` in today's format.

    Raises:
        KeyError, TypeError, AttributeError: If it is not of the format that it claims.
    """
    if stored["format_version"] == FORMAT_VERSION:
        return stored

    settings = FORMAT_1_DEFAULTS | flatten({key: stored[key] for key in _SECTIONS if key in stored})
    rules = settings.pop("data.rules")
    settings["optimizer.base_width"] = 0
    corpus = stored["corpus"] | {
        "splits": _upgraded_splits(folder, stored["corpus"]["splits"]),
        "readings": unrecorded_readings(rules),
    }
    return nest(settings) | {
        "format_version": FORMAT_VERSION,
        "layers": _layers(settings, stored["inherited"]),
        "corpus": corpus,
        "export": stored.get("export"),
        "checksums": stored.get("checksums", {}),
        "earlier_stages": [],
        "finished_steps": [],
        "teacher": None,
    }
