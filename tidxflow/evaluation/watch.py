"""Follows a live run, and scores each of its checkpoints for TensorBoard."""

import contextlib
import logging
import time
from collections.abc import Iterator

from etils import epath

from ..aliases import JsonObject, Location, Settings
from ..errors import UserError
from ..inference.stored import Stored, open_stored
from ..json_text import parse_json
from ..models import Params
from ..workdir import Workdir
from ..workdir.lock import is_locked
from ..workdir.metric_writers import TensorBoardWriter
from ..workdir.storage import schema_error, to_json, writable, write_whole
from .evaluate import Evaluator, Request

log = logging.getLogger(__name__)
_PROGRESS_FILE = "progress.json"
_POLL_SECONDS = 0.5
_START_SECONDS = 60.0  # For a trainer that was launched at the same time to begin.
_RESTART_SECONDS = 15.0  # The same, for one that resumes.


def _wait_for_run(folder: Workdir) -> None:
    deadline = time.monotonic() + _START_SECONDS
    if not folder.metrics_file.exists():
        log.info("Waiting up to %d s for a run to start in %s.", _START_SECONDS, folder.path)
    while not folder.metrics_file.exists() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _last_scored_step(output: epath.Path, settings: Settings, kept: list[int]) -> int:
    """The step after which to score. TensorBoard drops what it has of later steps."""
    try:
        earlier = parse_json((output / _PROGRESS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):  # Only the kept checkpoints can be scored again.
        return min(kept, default=1) - 1
    if schema_error(earlier, {"step": int}) or earlier.get("settings") != settings:
        return 0
    return min(earlier["step"], max(kept, default=1) - 1)  # The latest gives the result.


def _scalars(result: JsonObject) -> dict[str, float]:
    rows = {"eval": result}
    for row in result.get("by_loops", ()):
        rows[f"loops_{row['loops']}"] = row
    return {
        f"{prefix}/{metric}": value
        for prefix, row in rows.items()
        for metric, value in row.items()
        if isinstance(value, float)
    }


def _new_steps(folder: Stored, last_step: int) -> Iterator[int]:
    """Yields each checkpoint's step after `last_step` as it appears, until the trainer is gone."""
    restart_deadline = time.monotonic() + _RESTART_SECONDS
    while True:
        is_training = is_locked(folder.path)  # Before the listing, so that the last step is in it.
        if is_training or folder.summary():
            restart_deadline = 0
        later_steps = [step for step in folder.checkpoints.steps() if step > last_step]
        if later_steps:
            last_step = later_steps[0]
            yield last_step
        elif is_training or time.monotonic() <= restart_deadline:
            time.sleep(_POLL_SECONDS)
        else:
            return


def _read_weights(folder: Stored, evaluator: Evaluator, step: int) -> Params | None:
    """None if the checkpoint is damaged, or if the trainer has deleted it meanwhile."""
    try:
        return evaluator.weights(step)[0]
    except Exception as error:
        if step in folder.checkpoints.steps() and not isinstance(error, UserError):
            raise
        log.warning("Skipping checkpoint %d, which was pruned or is damaged.", step)
        return None


def watch(workdir: Location, request: Request, trust_code: bool = False) -> JsonObject:
    """Scores each checkpoint that is still kept when its turn comes. Returns the last result."""
    folder = open_stored(workdir)
    if folder.is_read_only:
        raise UserError(f"{workdir} is not a live run: drop --watch.")
    _wait_for_run(folder)
    evaluator = Evaluator(folder, request, trust_code)
    output = writable(folder.path, folder.path / f"eval_{request.split}")
    settings: Settings = {"stride": request.stride, "depth": request.depth, "data": request.data}
    if request.loops:
        settings["loops"] = list(request.loops)
    if request.quantize:
        settings["quantize"] = request.quantize
    last_step = _last_scored_step(output, settings, folder.checkpoints.steps())

    result = None
    with contextlib.closing(TensorBoardWriter(output, last_step + 1)) as writer:
        for step in _new_steps(folder, last_step):
            params = _read_weights(folder, evaluator, step)
            if params is None:
                continue
            result = evaluator(params, step)
            del params  # The devices may have no room for two checkpoints.
            writer.write_scalars(step, _scalars(result))
            writer.flush()
            write_whole(output / _PROGRESS_FILE, to_json({"step": step, "settings": settings}))
            losses = " ".join(f"{row['loss']:.4f}" for row in result.get("by_loops", [result]))
            log.info("step %d  %s loss %s", step, request.split, losses)
    if result is None:
        raise UserError(f"No trainer is running in {folder.path}, and it has no valid checkpoint.")
    if not folder.summary():
        log.warning("The trainer stopped before the run's last step.")
    return result
