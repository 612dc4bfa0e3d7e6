"""`runs.jsonl`: one row per run, which is all that a report needs."""

import json
import logging
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..aliases import JsonObject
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
_FROM_SUMMARY = (
    "loss",
    "perplexity",
    "bits_per_byte",
    "comparable",
    "parameters",
    "step_ms",
    "memory_bytes",
    "device",
)


def describe_run(folder: Workdir, variant: str, seed: int, status: str) -> Row:
    row: Row = {
        "format_version": FORMAT_VERSION,
        "variant": variant,
        "seed": seed,
        "status": status,
        "loss": None,
    }
    if not folder.has_record():
        return row
    record, summary = folder.record(), folder.summary()
    config, corpus = record.config, record.corpus
    row |= {
        "model": config.model.name,
        "steps": config.train.steps,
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


def read_runs(path: Any) -> list[Row]:
    rows, seen = [], set()
    text = path.read_bytes().decode("utf-8-sig", errors="replace") if path.exists() else ""
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            key = (row["variant"], row["seed"], row.get("search_factor"))
            if key in seen:
                raise ValueError(f"seed {row['seed']} of {row['variant']!r} appears twice")
            if not isinstance(row["variant"], str) or isinstance(
                row.get("loss"), str | list | dict
            ):
                raise ValueError("variant must be text, and loss a number or null")
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{path}, line {number}: bad row ({type(error).__name__}: {error})."
            ) from None
        check_version({"format_version": FORMAT_VERSION} | row, path)
        seen.add(key)
        rows.append(row)
    return rows


def store(path: Path, row: Row) -> None:
    """Adds a row, or replaces that of the same run. Tasks of a job array share the file."""
    with FileLock(path.with_name(f".{path.name}.lock")):
        rows = {
            (r["variant"], r["seed"], r.get("search_factor")): r for r in [*read_runs(path), row]
        }
        write_whole(as_path(path), "".join(to_json(r) + "\n" for r in rows.values()))


def gather_runs(root: Any) -> list[Row]:
    """Rows for a folder of hand-started runs. Runs that differ only in seed are one variant."""
    folders = [
        Workdir(p.parent)
        for depth in (1, 2, 3)
        for p in sorted(root.glob("*/" * depth + "config.json"))
    ]
    runs = [(f, f.record()) for f in folders if f.metrics_file.exists()]
    settings = [record.config.flat() | {"data": record.corpus["fingerprint"]} for _, record in runs]
    rows: dict[tuple[str, int], Row] = {}
    for (folder, record), own in zip(runs, settings, strict=True):
        same_model = [other for other in settings if other["model.name"] == own["model.name"]]
        distinguishing = [
            key for key in own if _tells_apart(key) and any(o[key] != own[key] for o in same_model)
        ]
        name = " ".join(
            [own["model.name"], *(f"{key.split('.')[-1]}={own[key]}" for key in distinguishing)]
        )
        if (name, record.config.seed) in rows:
            raise UserError(
                f"{folder.path} repeats seed {record.config.seed} of {name}. Move one of them away."
            )
        status = "ok" if folder.summary() else "unfinished"
        rows[name, record.config.seed] = describe_run(folder, name, record.config.seed, status)
    return list(rows.values())


def _tells_apart(key: str) -> bool:
    may_change = key in FIELDS and about(FIELDS[key]).may_change
    return key in ("train.steps", "data.tokenizer", "model.dtype") or not (
        may_change or key in ("seed", "model.loops")
    )
