"""`config.json`: the settings of a workdir or an export, and where they came from."""

import contextlib
import importlib.metadata
import json
import platform
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from etils import epath

from .. import __version__
from ..aliases import JsonObject, Location, Settings
from ..config import Config
from ..config.schema import FIELDS, flatten
from ..errors import UserError
from ..options import about
from .storage import misfit, to_json

FORMAT_VERSION = 1
RECORD_FILE = "config.json"
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "tokenizers")
_SPLIT: dict[str, type] = dict.fromkeys(
    ("tokens", "examples", "scored_tokens", "bytes", "words"), int
)
_SPLIT |= {"fingerprint": str, "lossless": bool, "dtype": str}
_CORPUS = dict.fromkeys(("name", "fingerprint", "tokenizer_fingerprint"), str)
# What every release has written. See `misfit`.
_RECORD: JsonObject = dict.fromkeys(("model", "data", "train", "optimizer"), dict)
_RECORD |= {"seed": int, "inherited": dict, "checksums": dict}
_RECORD["corpus"] = _CORPUS | {"vocabulary": int, "splits": {"*": _SPLIT}}
_EXPORT = _RECORD | {"export": {"step": int, "sha256": str}}


def _git_commit() -> str | None:
    root = Path(__file__).resolve().parents[2]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if (root / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.check_output(
                command, cwd=root, text=True, stderr=subprocess.PIPE
            ).strip()
    return None


def check_version(stored: JsonObject, path: Location) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {stored['format_version']}, from a newer tidxflow; this "
            f"one reads up to {FORMAT_VERSION}. Upgrade tidxflow."
        )


@dataclass(frozen=True)
class Record:
    """
    Attributes:
        corpus: See `Dataset.describe`.
        inherited: The settings that came from `train.init_from`, which may be gone by a resume.
        export: None for a workdir; for an export, its step and compression.
        checksums: Of the source of each of the user's parts.
    """

    config: Config
    corpus: JsonObject
    inherited: Settings = field(default_factory=dict)
    export: JsonObject | None = None
    checksums: dict[str, str | None] = field(default_factory=dict)

    def to_json(self) -> str:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        versions |= {"python": platform.python_version(), "tidxflow": __version__}
        rest = {"corpus": self.corpus, "inherited": self.inherited, "export": self.export}
        origin = {"versions": versions, "git_commit": _git_commit(), "checksums": self.checksums}
        return to_json(
            {"format_version": FORMAT_VERSION} | self.config.to_dict() | rest | origin, 2
        )

    @classmethod
    def read(cls, path: epath.Path) -> "Record":
        def damaged(problem: str) -> UserError:
            return UserError(
                f"{path} is damaged, or is not tidxflow's ({problem}). Restore it, or use another "
                "folder."
            )

        try:
            stored = {"checksums": {}} | json.loads(path.read_bytes())
            version = {"format_version": stored["format_version"] + 0}
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(f"{type(error).__name__}: {error}") from None
        check_version(version, path)
        if problem := misfit(stored, _EXPORT if stored.get("export") is not None else _RECORD):
            raise damaged(problem)
        corpus = stored["corpus"]
        types = {split["dtype"] for split in corpus["splits"].values()}
        if corpus["vocabulary"] < 1 or not types <= {"|u1", "<u2", "<u4"}:
            raise damaged("the corpus has no such vocabulary or dtype")
        try:  # A key or a section that came after the run keeps its default.
            sections = flatten({key: stored[key] for key in Config().to_dict() if key in stored})
            config = Config().updated(sections)
            Config().updated(stored["inherited"])
        except UserError as error:
            raise damaged(str(error).splitlines()[0].rstrip(".")) from None
        return cls(
            config, *(stored.get(key) for key in ("corpus", "inherited", "export", "checksums"))
        )

    def differences(self, other: "Record") -> list[str]:
        """What keeps `other` from resuming this run."""
        old, new = self.config.flat(), other.config.flat()
        changed = [k for k in old if old[k] != new[k] and not about(FIELDS[k]).may_change]
        found = [f"{key}: {old[key]} in the run, {new[key]} now" for key in changed]
        if self.corpus["fingerprint"] != other.corpus["fingerprint"]:
            found.append(f"data: the text of {other.corpus['name']} is not the run's")
        if self.corpus["tokenizer_fingerprint"] != other.corpus["tokenizer_fingerprint"]:
            found.append(
                f"data.tokenizer: {new['data.tokenizer']} is not the run's {old['data.tokenizer']}"
            )
        return found
