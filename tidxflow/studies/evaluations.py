"""Further scores of a finished run: the study's named evaluations, and the test split."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..aliases import JsonObject, Settings
from ..config import at_loops
from ..config.other_data import with_other_data
from ..config.rules import check_limit
from ..config.schema import checked
from ..errors import RunError, UserError, unknown
from ..inference.compression import LEVELS
from .confine import confined
from .rows import METRICS, Row
from .variant import Variant

COMMAND = [sys.executable, "-m", "tidxflow"]
AS_TRAINED = ""  # The name of the evaluation in the run's own setting.
_FLAGS = ("loops", "quantize")  # The keys of an evaluation that are flags of `eval`.
_KEPT = (*METRICS, "flops_per_token", "bytes")  # Of what `eval` prints.


def _checked(key: str, value: Any) -> Any:
    if key != "quantize":
        return checked("model.loops" if key == "loops" else key, value)
    if value not in list(LEVELS):
        raise unknown("value of quantize", str(value), LEVELS)
    return value


def read_evaluations(entries: Mapping[str, Any]) -> dict[str, Settings]:
    """Checks the types in a study file's `evaluations`."""
    evaluations = {}
    for name, settings in entries.items():
        if not (name and settings and isinstance(settings, Mapping)):
            raise UserError(f'Evaluation {name!r} needs a name and keys, such as {{"loops": 8}}.')
        evaluations[name] = {key: _checked(str(key), value) for key, value in settings.items()}
    return evaluations


def data_keys(settings: Settings) -> Settings:
    """Returns an evaluation's config keys, which leaves out its flags."""
    return {key: value for key, value in settings.items() if key not in _FLAGS}


def check_evaluations(variant: Variant) -> None:
    """Raises an error if the variant's model could not be scored in one of its evaluations."""
    for name, settings in variant.evaluations.items():
        try:
            config = with_other_data(variant.config({}), data_keys(settings), "it")
            if "loops" in settings:
                check_limit("model.loops", settings["loops"], "loops")
                at_loops(config.model, settings["loops"])
        except UserError as error:
            raise UserError(
                f"Variant {variant.name!r}, evaluation {name!r}: {error} A variant can have its "
                'own "evaluations".'
            ) from None


def missing(variant: Variant, row: Row, test: bool) -> Iterator[tuple[str, str]]:
    """Yields (evaluation, split) for each score that the row lacks."""
    if test and "test_loss" not in row:
        yield AS_TRAINED, "test"
    splits = ("validation", "test") if test else ("validation",)
    for name, settings in variant.evaluations.items():
        stored = row.get("evaluations", {}).get(name, {})
        for split in splits:
            if split not in stored or stored["settings"] != settings:
                yield name, split


def evaluate(workdir: Path, settings: Settings, split: str, slot: int, jobs: int) -> JsonObject:
    """Runs `eval` in a process of its own, and returns the scores."""
    command = [*COMMAND, "eval", f"--workdir={workdir}", f"--split={split}"]
    command += [f"--config.{key}={value}" for key, value in data_keys(settings).items()]
    command += [f"--{key}={value}" for key, value in settings.items() if key in _FLAGS]
    command.append("--trust_code")  # The user's own study file names its parts.
    process = subprocess.run(**confined(command, slot, jobs), capture_output=True, text=True)
    if process.returncode:
        raise RunError(process.stderr.strip()[-500:].removeprefix("Error: "))
    return {key: value for key, value in json.loads(process.stdout).items() if key in _KEPT}


def with_scores(row: Row, name: str, settings: Settings, split: str, scores: JsonObject) -> Row:
    """Returns the row with one more evaluation's scores."""
    if name == AS_TRAINED:
        return row | {f"test_{key}": value for key, value in scores.items()}
    evaluations = row.get("evaluations", {})
    entry = evaluations.get(name, {})
    if entry.get("settings") != settings:  # The study file has changed, so its scores are stale.
        entry = {"settings": settings}
    return row | {"evaluations": evaluations | {name: entry | {split: scores}}}
