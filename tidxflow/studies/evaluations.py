"""The scores of a finished run beyond its own: further evaluations, and the test split."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..aliases import JsonObject, Settings
from ..config import at_loops
from ..config.resolve import with_other_data
from ..config.rules import check_limit
from ..config.schema import checked
from ..errors import RunError, UserError
from .confine import confined
from .rows import METRICS, Row
from .variant import Variant

COMMAND = [sys.executable, "-m", "tidxflow"]
OWN = ""  # The name of a run's own evaluation.


def read_evaluations(given: Mapping[str, Any]) -> dict[str, Settings]:
    found = {}
    for name, keys in given.items():
        if not (name and keys and isinstance(keys, Mapping)):
            raise UserError(f'Evaluation {name!r} needs a name and keys, such as {{"loops": 8}}.')
        found[name] = {
            key: checked("model.loops" if key == "loops" else str(key), value)
            for key, value in keys.items()
        }
    return found


def data_keys(keys: Settings) -> Settings:
    return {key: value for key, value in keys.items() if key != "loops"}


def check_evaluations(variant: Variant) -> None:
    for name, keys in variant.evaluations.items():
        try:
            config = with_other_data(variant.config({}), data_keys(keys), "it")
            if "loops" in keys:
                check_limit("model.loops", keys["loops"], "loops")
                at_loops(config.model, keys["loops"])
        except UserError as error:
            raise UserError(
                f"Variant {variant.name!r}, evaluation {name!r}: {error} A variant can have its "
                'own "evaluations".'
            ) from None


def missing(variant: Variant, row: Row, test: bool) -> Iterator[tuple[str, str]]:
    """The names and splits that the row lacks."""
    if test and "test_loss" not in row:
        yield OWN, "test"
    for name, keys in variant.evaluations.items():
        stored = row.get("evaluations", {}).get(name, {})
        for split in ("validation", "test")[: 1 + test]:
            if split not in stored or stored["settings"] != keys:
                yield name, split


def evaluate(workdir: Path, keys: Settings, split: str, slot: int, jobs: int) -> JsonObject:
    flags = [f"--{'config.' * (key != 'loops')}{key}={value}" for key, value in keys.items()]
    command = [*COMMAND, "eval", f"--workdir={workdir}", f"--split={split}", *flags]
    command.append("--trust_code")  # The study's file names its parts.
    done = subprocess.run(**confined(command, slot, jobs), capture_output=True, text=True)
    if done.returncode:
        raise RunError(done.stderr.strip()[-500:].removeprefix("Error: "))
    return {key: value for key, value in json.loads(done.stdout).items() if key in METRICS}


def with_scores(row: Row, name: str, keys: Settings, split: str, scores: JsonObject) -> Row:
    if name == OWN:
        return row | {f"test_{key}": value for key, value in scores.items()}
    others = row.get("evaluations", {})
    kept = others[name] if others.get(name, {}).get("settings") == keys else {"settings": keys}
    return row | {"evaluations": others | {name: kept | {split: scores}}}
