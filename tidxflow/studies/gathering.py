"""Rows for a folder of runs that were started by hand."""

import logging
import os
from dataclasses import dataclass

from etils import epath

from ..aliases import Settings
from ..config.schema import FIELDS
from ..errors import UserError
from ..options import about
from ..workdir import Record, Workdir
from .rows import Row, decisive_settings, describe_run, digest

log = logging.getLogger(__name__)
_LONGEST_NAME = 60
_SOURCES = ("train.init_from", "train.distill_from")
# These bring many other keys with them, so they name a variant best.
_FIRST = ("model.recipe", "corpus", "data.tokenizer", *_SOURCES, "model.sharing")


@dataclass(frozen=True)
class _Run:
    folder: Workdir
    record: Record

    @property
    def settings(self) -> Settings:
        """A corpus goes by its content, wherever it was read from."""
        own = decisive_settings(self.record.config)
        read = {k for k in own if k.startswith("data.") and about(FIELDS[k]).may_change}
        corpus = self.record.corpus
        own = {key: value for key, value in own.items() if key not in read - {"data.tokenizer"}}
        return own | {"corpus": corpus["fingerprint"], "tokens": corpus["tokenizer_fingerprint"]}


def _identity(run: _Run, by_path: dict[str, _Run]) -> Settings:
    """Runs that start from the seeds of one variant are one variant too."""
    own = run.settings
    for key in (key for key in _SOURCES if key in own):
        path, _, step = own[key].partition("@")
        if source := by_path.get(os.path.realpath(path)):
            own[key] = digest([source.settings, step])
    return own


def _label(run: _Run, key: str) -> str:
    if key == "corpus":
        return os.path.basename(run.record.corpus["name"])
    value = run.record.config.flat().get(key, "")
    if key in (*_SOURCES, "data.tokenizer"):
        value = os.path.basename(value.rstrip("/"))
    return f"{key.split('.')[-1]}={value}" if value != "" else ""


def _name(run: _Run, keys: list[str]) -> str:
    return " ".join(filter(None, [run.record.config.model.name, *(_label(run, k) for k in keys)]))


def _names(variants: dict[str, tuple[Settings, _Run]]) -> dict[str, str]:
    """Of one model's variants. A key is named only if it tells more of them apart."""
    keys: list[str] = []

    def kinds(chosen: list[str]) -> int:
        return len({digest([own.get(key) for key in chosen]) for own, _ in variants.values()})

    for key in dict.fromkeys((*_FIRST, *FIELDS)):
        keys += [key] * (kinds([*keys, key]) > kinds(keys))
    names = {mark: _name(run, keys) for mark, (_, run) in variants.items()}
    are_distinct = len(set(names.values())) == len(names)
    return {
        mark: name
        if are_distinct and len(name) <= _LONGEST_NAME
        else f"{name[: _LONGEST_NAME - 7].rstrip()} {mark[:6]}"
        for mark, name in names.items()
    }


def _damaged(root: epath.Path, folder: Workdir, error: UserError) -> Row:
    log.warning("%s", error)
    name = str(folder.path.relative_to(root))
    return {"variant": name, "seed": None, "status": "failed", "loss": None, "error": str(error)}


def gather_runs(root: epath.Path) -> list[Row]:
    """Runs that differ only in seed are one variant."""
    files = (p for depth in (1, 2, 3) for p in sorted(root.glob("*/" * depth + "config.json")))
    runs, damaged = [], []
    for folder in (Workdir(file.parent) for file in files):
        try:
            runs += [_Run(folder, folder.record())] if folder.metrics_file.exists() else []
        except UserError as error:
            damaged.append(_damaged(root, folder, error))
    by_path = {os.path.realpath(run.folder.path): run for run in runs}
    identities = [_identity(run, by_path) for run in runs]
    by_model: dict[str, dict[str, tuple[Settings, _Run]]] = {}
    for run, own in zip(runs, identities, strict=True):
        by_model.setdefault(run.record.config.model.name, {}).setdefault(digest(own), (own, run))
    names = {mark: name for own in by_model.values() for mark, name in _names(own).items()}

    rows: dict[tuple[str, int], Row] = {}
    for run, own in zip(runs, identities, strict=True):
        name, seed = names[digest(own)], run.record.config.seed
        if (name, seed) in rows:
            raise UserError(
                f"{run.folder.path} repeats seed {seed} of {name}. Move one of them away."
            )
        status = "ok" if run.folder.summary() else "unfinished"
        try:
            rows[name, seed] = describe_run(run.folder, name, seed, status)
        except UserError as error:
            damaged.append(_damaged(root, run.folder, error))
    return [*rows.values(), *damaged]
