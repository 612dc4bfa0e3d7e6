"""A workdir: everything that is stored for one run."""

import dataclasses
import json
import logging
from numbers import Real

from ..aliases import JsonObject, Location, Settings
from ..config import Config
from ..config.rules import check_limit
from ..config.schema import FIELDS
from ..data import TOKENIZER_FILE, AnySplit, Dataset, Split, Tokenizer, prepare, read_tokenizer
from ..data.dataset import choose_split
from ..errors import UserError
from ..options import about
from ..plugins import refuse_untrusted
from .checkpoints import Checkpoints
from .record import RECORD_FILE, Record
from .storage import as_path, misfit, read_rows, to_json, write_whole

log = logging.getLogger(__name__)
_SUMMARY: JsonObject = dict.fromkeys(("step", "parameters", "flops_per_step", "memory_bytes"), int)
_SUMMARY |= {"loss": Real, "step_ms": Real, "comparable": bool, "device": str}
MOST_STORED_BYTES = 64 << 20  # Of one split. A larger one is read from its corpus again.


class Workdir:
    def __init__(self, path: Location) -> None:
        self.path = as_path(path)
        self.metrics_file = self.path / "metrics.jsonl"
        self.summary_file = self.path / "summary.json"
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def has_record(self) -> bool:
        return (self.path / RECORD_FILE).exists()

    def record(self) -> Record:
        if not self.has_record():
            raise UserError(f"{self.path} holds no run: it has no {RECORD_FILE}. Check --workdir.")
        return Record.read(self.path / RECORD_FILE)

    def trusted_record(self, trust_code: bool, section: str | tuple[str, ...] = "") -> Record:
        """For a caller that will import the code that the config names, in one section or all."""
        record = self.record()
        if not trust_code:
            refuse_untrusted(record.config.plugins(section), self.path)
        return record

    def stored_config(self, overrides: Settings, trust_code: bool) -> Config | None:
        """The settings to resume with. None if there is no run, or a failed start is replaced."""
        if not self.has_record():
            return None
        replaces = not all(about(FIELDS[key]).may_change for key in overrides)
        if replaces and not self.checkpoints.steps():
            return None
        for key, value in overrides.items():
            check_limit(key, value)
        config = self.trusted_record(trust_code).config
        # What was stored gives way to a key that takes its place.
        if -1 in (overrides.get("mesh.fsdp"), overrides.get("mesh.tensor")):
            overrides = {"mesh.data": 1} | overrides
        if "data.name" in overrides:
            overrides = {"data.path": "", "data.mix": ""} | overrides
        return dataclasses.replace(config, given=frozenset(FIELDS)).updated(overrides)

    def tokenizer(self) -> Tokenizer:
        tokenizer = read_tokenizer(self.path / TOKENIZER_FILE)
        corpus = self.record().corpus
        described = corpus["tokenizer_fingerprint"], corpus["vocabulary"]
        if (tokenizer.fingerprint, tokenizer.vocab_size) != described:
            raise UserError(
                f"{self.path / TOKENIZER_FILE} is not the tokenizer that config.json describes. "
                "Restore the run's own."
            )
        return tokenizer

    def summary(self) -> JsonObject | None:
        """None until the run has finished."""
        try:
            found = json.loads(self.summary_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            found = None
        if problem := misfit(found, _SUMMARY):
            log.warning("Ignoring %s: %s. `train` writes it again.", self.summary_file, problem)
            return None
        return found

    def metrics(self) -> list[JsonObject]:
        return list(read_rows(self.metrics_file))

    def split(self, name: str) -> AnySplit:
        record = self.record()
        if record.config.data.is_task:
            return prepare(record.config.data).split(name)
        return choose_split(name, record.corpus, lambda stored: self._tokens(record, stored))

    def _tokens(self, record: Record, name: str) -> Split:
        stats, folder = record.corpus["splits"][name], self.path / "tokens"
        if (folder / f"{name}.tokens").exists():
            try:
                return Split.open(folder, name, stats)
            except UserError as error:
                raise UserError(f"{error} Delete {folder}, to read the corpus again.") from None
        split = prepare(record.config.data, self.tokenizer()).splits.get(name)
        if split is None or not stats.items() <= split.stats.items():
            raise UserError(
                f"The {name} split of {record.corpus['name']} has changed since the run, or "
                "config.json was edited."
            )
        return split

    def choose_step(self, wanted: str | int) -> int:
        """Resolves "latest", "best" or a number to a sound checkpoint."""
        steps = self.checkpoints.steps()
        if not steps:
            raise UserError(f"{self.path} has no checkpoint yet.")
        step = self.checkpoints.best() if wanted == "best" else steps[-1]
        if wanted not in ("best", "latest"):
            step = int(wanted) if str(wanted).isdecimal() else None
        if step is None or step not in steps:
            kept = ", ".join(map(str, steps))
            raise UserError(
                f"There is no checkpoint {wanted!r}. Use latest, best or one of {kept}."
            )
        if problem := self.checkpoints.damage(step):
            raise UserError(f"Checkpoint {step} is damaged: {problem}. Choose another --step.")
        return step

    def _refuse_foreign_files(self) -> None:
        for name in (TOKENIZER_FILE, "metrics.jsonl", "summary.json", "checkpoints", "tokens"):
            if (self.path / name).exists():
                raise UserError(
                    f"{self.path} holds no run, but has a {name} that training would overwrite. "
                    "Use another --workdir."
                )

    def _check_resumable(self, record: Record) -> None:
        stored = self.record()
        if stored.export:
            raise UserError(f"{self.path} is an export. Start from it with train.init_from.")
        if not self.checkpoints.steps():
            if self.summary_file.exists():
                raise UserError(
                    f"The run in {self.path} has lost its checkpoints. Use another --workdir."
                )
        elif differences := stored.differences(record):
            raise UserError(
                f"{self.path} holds a run with other settings:\n  " + "\n  ".join(differences)
                + "\nUse the run's settings, or another --workdir."
            )  # fmt: skip

    def begin(self, record: Record, dataset: Dataset) -> int:
        """Makes the folder ready for training, and returns the step that it continues from."""
        self._check_resumable(record) if self.has_record() else self._refuse_foreign_files()
        step, steps = self.checkpoints.recover(), record.config.train.steps
        if step > steps:
            raise UserError(
                f"The run is already at step {step}; train.steps={steps} cannot be lower."
            )
        if step == steps == (self.summary() or {}).get("step"):
            return step
        self.summary_file.unlink(missing_ok=True)
        write_whole(self.path / RECORD_FILE, record.to_json())
        write_whole(self.path / TOKENIZER_FILE, dataset.tokenizer.to_json())
        if not step:  # An attempt that saved nothing may have had other data.
            (self.path / "tokens").rmtree(missing_ok=True)
        for name, split in dataset.splits.items():
            if not name.startswith("train") and split.tokens.nbytes <= MOST_STORED_BYTES:
                for file, array in reversed(split.files(name).items()):
                    write_whole(self.path / "tokens" / file, array.tobytes())
        kept = [to_json(row) + "\n" for row in self.metrics() if row["step"] <= step]
        write_whole(self.metrics_file, "".join(kept))
        return step
