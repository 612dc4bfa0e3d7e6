"""The `eval` job: scores one checkpoint, or follows a live run."""

import contextlib
import dataclasses
import json
import logging
import time

from etils import epath

from ..aliases import JsonObject, Location, Settings
from ..config import Config, at_length, build_model, build_task, resolve
from ..config.rules import check_limit
from ..config.schema import checked
from ..data import AnySplit, Generated, prepare
from ..errors import UserError
from ..inference.scoring import Scorer
from ..inference.trained import checkpoint_params, load, local_config
from ..models import parameters
from ..workdir import Workdir
from ..workdir.lock import is_locked
from ..workdir.storage import misfit, to_json, write_whole
from .writers import TensorBoardWriter

log = logging.getLogger(__name__)
_PROGRESS_FILE = "progress.json"
_POLL_SECONDS = 0.5
_START_SECONDS = 60.0  # For a trainer that was launched at the same time to begin.
_RESTART_SECONDS = 15.0  # The same, for one that resumes.
_FROM_THE_RUN = ("data.tokenizer", "data.vocab_size", "data.pack")


def _choose_split(
    folder: Workdir, config: Config, name: str, data: Settings
) -> tuple[AnySplit, Config]:
    """The run's own split, or as `data.*` keys change it; and the config for scoring it."""
    data = {key: checked(key, value) for key, value in data.items()}
    for key, value in data.items():
        check_limit(key, value)
        if not key.startswith("data.") or key in _FROM_THE_RUN:
            raise UserError(
                f"eval takes {key} from the run. Only the corpus and lengths can change."
            )
    split: AnySplit
    if config.data.is_task:
        size = data.pop("data.task_length", config.data.task_length)
        if data:
            raise UserError("For a run on a generated task, eval takes only data.task_length.")
        split = Generated(build_task(config.data, size), name, size)
        length = split.task.positions(size)
    else:
        length, own = data.pop("data.seq_len", config.data.seq_len), config.data
        other = resolve({}, data).data
        if other.is_task:
            raise UserError(f"{other.name} has tokens of its own, which this run never saw.")
        kept = {"tokenizer": own.tokenizer, "pack": own.pack}  # For its chat template, and layout.
        kept |= {} if "data.chat_template" in data else {"chat_template": own.chat_template}
        other = dataclasses.replace(other, **kept)  # type: ignore[arg-type]
        split = prepare(other, folder.tokenizer()).split(name) if data else folder.split(name)
    model = at_length(config.model, length)
    if 0 < model.max_positions < length:
        raise UserError(
            f"This model has learned {model.max_positions} positions, and that needs {length}."
        )
    return split, dataclasses.replace(config, model=model).updated({"data.seq_len": length})


def evaluate(
    workdir: Location,
    step: str = "latest",
    split: str = "validation",
    stride: int = 0,
    depth: int | None = None,
    data: Settings | None = None,
    trust_code: bool = False,
) -> JsonObject:
    folder = Workdir(workdir)
    folder.trusted_record(trust_code, ("model.", "data."))
    trained = load(workdir, step, depth=depth, trust_code=trust_code)
    tokens, config = _choose_split(folder, trained.config, split, data or {})
    model = build_model(config.model, trained.tokenizer.vocab_size)
    scores = Scorer(model, config).evaluate(parameters(trained.model), tokens, stride)
    return {"step": trained.step, "split": split} | scores


def _wait_for_run(folder: Workdir) -> None:
    deadline = time.monotonic() + _START_SECONDS
    if not folder.metrics_file.exists():
        log.info("Waiting up to %d s for a run to start in %s.", _START_SECONDS, folder.path)
    while not folder.metrics_file.exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _continued_step(output: epath.Path, settings: Settings, kept: list[int]) -> int:
    """The step after which to score. TensorBoard drops what it has of later steps."""
    try:
        earlier = json.loads((output / _PROGRESS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):  # Only the kept checkpoints can be scored again.
        return min(kept, default=1) - 1
    if misfit(earlier, {"step": int}) or earlier.get("settings") != settings:
        return 0
    return min(earlier["step"], max(kept, default=1) - 1)  # The latest gives the result.


def watch(
    workdir: Location,
    split: str = "validation",
    stride: int = 0,
    depth: int | None = None,
    data: Settings | None = None,
    trust_code: bool = False,
) -> JsonObject:
    """Scores each checkpoint that is still kept when its turn comes, until the trainer is gone."""
    folder = Workdir(workdir)
    _wait_for_run(folder)
    record = folder.trusted_record(trust_code, ("model.", "data."))
    tokens, config = _choose_split(folder, local_config(record, depth), split, data or {})
    model = build_model(config.model, record.corpus["vocabulary"])
    scorer, result, output = Scorer(model, config), None, folder.path / f"eval_{split}"
    settings = {"stride": stride, "depth": depth, "data": data or {}}
    seen = _continued_step(output, settings, folder.checkpoints.steps())
    patience = time.monotonic() + _RESTART_SECONDS
    with contextlib.closing(TensorBoardWriter(output, seen + 1)) as writer:
        while True:
            alive = is_locked(folder.path)  # Before the listing, so that the last step is in it.
            patience = 0 if alive or folder.summary() else patience
            step = min((s for s in folder.checkpoints.steps() if s > seen), default=None)
            if step is None:
                if not alive and time.monotonic() > patience:
                    break
                time.sleep(_POLL_SECONDS)
                continue
            seen = step
            try:
                params = checkpoint_params(folder, model, folder.choose_step(step))
            except Exception as error:
                if step in folder.checkpoints.steps() and not isinstance(error, UserError):
                    raise
                log.warning("Skipping checkpoint %d, which was pruned or is damaged.", step)
                continue
            scores = scorer.evaluate(params, tokens, stride)
            writer.write_scalars(
                step, {f"eval/{k}": v for k, v in scores.items() if isinstance(v, float)}
            )
            writer.flush()
            write_whole(output / _PROGRESS_FILE, to_json({"step": step, "settings": settings}))
            log.info("step %d  %s loss %.4f", step, split, scores["loss"])
            result = {"step": step, "split": split} | scores
    if result is None:
        raise UserError(f"No trainer is running in {folder.path}, and it has no sound checkpoint.")
    if not folder.summary():
        log.warning("The trainer stopped before the run's last step.")
    return result
