"""`runs.jsonl`: one row per run, which is all that a report needs."""

import functools
import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..aliases import JsonObject, Settings
from ..config import Config
from ..config.schema import FIELDS
from ..errors import UserError
from ..options import about
from ..workdir import Workdir
from ..workdir.record import FORMAT_VERSION, check_version
from ..workdir.storage import as_path, to_json, write_whole
from .floors import floors

log = logging.getLogger(__name__)
RUNS_FILE, SEARCH_FILE = "runs.jsonl", "search.jsonl"
Row = JsonObject
Point = Settings  # Of a search: a value for each key, and under `RATE` a factor on the rate.
RATE = "rate"
TOLERANCE = 0.02  # Costs that are so near count as equal.
HIGHER_IS_BETTER = ("exact_match", "token_accuracy")
METRICS = ("loss", "bits_per_byte", *HIGHER_IS_BETTER)
# A model keeps its family when these change with its size.
_SIZE_KEYS = ("width", "depth", "heads", "kv_heads", "ssm_state", "mlp_ratio", "residual_scale")
_FROM_SUMMARY = (
    "loss",
    "perplexity",
    "bits_per_byte",
    "comparable",
    "parameters",
    "step_ms",
    "memory_bytes",
    "device",
    "machine",
)


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def decisive_settings(config: Config) -> Settings:
    """Those that a result depends on, apart from the seed. A key at its default is left out."""
    kept = ("data.", "train.steps", "train.init_from", "model.dtype")
    blank = Config().flat()
    return {
        key: value
        for key, value in config.flat().items()
        if (key.startswith(kept) or not about(FIELDS[key]).may_change)
        and key not in ("seed", "model.loops")  # The loops follow from the depth.
        and value != blank[key]
    }


def training_tokens(config: Config) -> int:
    return config.train.steps * config.train.batch_size * config.data.seq_len


def _family(config: Config) -> str:
    model = {
        key: value
        for key, value in decisive_settings(config).items()
        if key.startswith("model.") and key.removeprefix("model.") not in _SIZE_KEYS
    }
    return digest([model, config.optimizer.name, bool(config.train.init_from)])


def describe_run(folder: Workdir | None, variant: str, seed: int, status: str) -> Row:
    row: Row = {
        "format_version": FORMAT_VERSION,
        "variant": variant,
        "seed": seed,
        "status": status,
        "loss": None,
    }
    if folder is None or not folder.has_record():
        return row
    record, summary = folder.record(), folder.summary()
    config, corpus = record.config, record.corpus
    row |= {
        "model": config.model.name,
        "family": _family(config),
        "dtype": config.model.dtype,
        "steps": config.train.steps,
        "tokens": training_tokens(config),
        "learning_rate": config.optimizer.learning_rate,
        "corpus": ",".join(Path(name).name for name in corpus["name"].split(",")),
        "corpus_fingerprint": corpus["fingerprint"],
        "tokenizer": "symbols" if config.data.is_task else Path(config.data.tokenizer).name,
        "tokenizer_fingerprint": corpus["tokenizer_fingerprint"],
        "curve": [
            [m["step"], round(m["eval/loss"], 5)] for m in folder.metrics() if "eval/loss" in m
        ],
    }
    if summary and status == "ok":
        row |= {key: summary.get(key) for key in _FROM_SUMMARY}
        row |= {
            key: summary[key]
            for key in ("exact_match", "token_accuracy", "by_corpus")
            if key in summary
        }
        row["flops"] = summary["flops_per_step"] * summary["step"]
        try:
            row["floors"] = floors(config, corpus["fingerprint"])
        except UserError as error:
            log.warning("No count-model floors for %s: %s", variant, error)
    return row


def point_of(row: Row) -> Point:
    """Empty, unless the row is a trial's."""
    factor = row.get("search_factor")
    return ({RATE: factor} if factor else {}) | row.get("search_values", {})


def run_key(variant: str, seed: int, point: Point) -> tuple[str, int, str]:
    rate = {RATE: float(point[RATE])} if RATE in point else {}
    return variant, seed, json.dumps(point | rate, sort_keys=True)


def _key(row: Row) -> tuple[str, int, str]:
    return run_key(row["variant"], row["seed"], point_of(row))


def read_runs(path: Any) -> list[Row]:
    rows, seen = [], set()
    text = path.read_bytes().decode("utf-8-sig", errors="replace") if path.exists() else ""
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            key = _key(row)
            if key in seen:
                raise ValueError(f"seed {row['seed']} of {row['variant']!r} appears twice")
            if not isinstance(row["variant"], str) or isinstance(
                row.get("loss"), str | list | dict
            ):
                raise ValueError("variant must be text, and loss a number or null")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path}, line {number}: bad row ({type(error).__name__}: {error})."
            ) from None
        check_version({"format_version": FORMAT_VERSION} | row, path)
        seen.add(key)
        rows.append(row)
    return rows


@functools.lru_cache(maxsize=4)
def _indexed(path: Path, version: tuple[int, ...]) -> dict[tuple[str, int, str], Row]:
    return {_key(row): row for row in read_runs(path)}


def stored_rows(path: Path) -> Mapping[tuple[str, int, str], Row]:
    """By `run_key`. The file is read again only when it has changed."""
    if not path.exists():
        return {}
    state = path.stat()
    return _indexed(path, (state.st_ino, state.st_mtime_ns, state.st_size))


def store(path: Path, *rows: Row) -> None:
    """Adds rows, or replaces those of the same runs. Tasks of a job array share the file."""
    with FileLock(path.with_name(f".{path.name}.lock")):
        merged = {_key(row): row for row in [*read_runs(path), *rows]}
        write_whole(as_path(path), "".join(to_json(row) + "\n" for row in merged.values()))
    _indexed.cache_clear()
