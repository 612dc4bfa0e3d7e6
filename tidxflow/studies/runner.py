"""The `study` job: runs the tasks here, or hands them to Slurm."""

import collections
import contextlib
import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tqdm import tqdm

from ..aliases import JsonObject, Location
from ..data import prepare
from ..errors import RunError, UserError
from ..process import child_environment, uses_tpu
from ..workdir import Workdir
from ..workdir.lock import lock
from ..workdir.storage import as_path, is_remote
from . import confine
from .definition import Study
from .rows import store
from .tasks import COMMAND, Task, list_tasks

log = logging.getLogger(__name__)
LOG_FILE = "train.log"
_ATTEMPT = "--- New attempt ---\n"
# Our own "Error: …", or the exception under a traceback's indented lines, such as a plugin's.
_ERROR = re.compile(r"^(?:Error: |Traceback \(most recent call last\):\n(?: .*\n)+)(.+)", re.M)


def _start(task: Task, slot: int, jobs: int) -> subprocess.Popen[bytes]:
    place = map(str, (os.getpid(), slot, jobs))
    command = [sys.executable, "-m", confine.__name__, *place, *task.command()]
    task.workdir.mkdir(parents=True, exist_ok=True)
    with (task.workdir / LOG_FILE).open("ab") as output:
        output.write(_ATTEMPT.encode())
        output.flush()
        environment = child_environment() | confine.cards(slot, jobs)
        return subprocess.Popen(command, stdout=output, stderr=output, env=environment)


def _outcome(task: Task, status: int) -> tuple[str, str | None]:
    if status == 0:
        return "ok", None
    text = (task.workdir / LOG_FILE).read_text(errors="replace").replace(str(task.root), ".")
    errors = _ERROR.findall(text.rpartition(_ATTEMPT)[2])
    last = errors[-1] if errors and status in (1, 2) else f"exit status {status}"
    return "diverged" if "NaN or infinite" in last else "failed", last[:300]


def _run_here(tasks: list[Task], jobs: int) -> None:
    waiting = collections.deque(tasks)
    running: dict[int, tuple[Task, subprocess.Popen[bytes]]] = {}
    began, finished = time.monotonic(), 0

    def finish(task: Task, slot: int, status: str, error: str | None) -> None:
        nonlocal finished
        row, finished = task.record(status, error, len(confine.share(slot, jobs))), finished + 1
        left = tqdm.format_interval(
            (time.monotonic() - began) * (len(tasks) - finished) / max(finished, jobs)
        )
        result = f"loss {row['loss']:.4f}" if status == "ok" else f"{status}: {error}"
        log.info("[%d/%d] %s: %s (%s left)", finished, len(tasks), task, result, left)

    try:
        while waiting or running:
            open_slots = set(range(jobs)) - running.keys()
            if (
                waiting
                and open_slots
                and all(task.phase == waiting[0].phase for task, _ in running.values())
            ):
                task = waiting.popleft()
                try:
                    running[min(open_slots)] = task, _start(task, min(open_slots), jobs)
                except UserError as error:
                    finish(task, min(open_slots), "failed", str(error))
                continue
            time.sleep(0.1)
            for slot, (task, child) in list(running.items()):
                if child.poll() is not None:
                    finish(task, slot, *_outcome(task, running.pop(slot)[1].returncode))
    finally:
        for _, child in running.values():  # They save their step first.
            child.terminate()
            child.wait()


def _submit(study: Study, tasks: list[Task], pending: list[Task]) -> list[str]:
    """One job array per phase, each after the one before. SBATCH_* variables set the resources."""
    if not shutil.which("sbatch"):
        raise UserError("--slurm needs sbatch, which is not on PATH.")
    root = tasks[0].root
    submitted: list[str] = []
    flags = [f"--config.{key}={value}" for key, value in study.overrides.items()]
    command = shlex.join([*COMMAND, "study", f"--config={study.spec}", f"--workdir={root}", *flags])
    script = root / "slurm" / "study.sh"
    script.parent.mkdir(exist_ok=True)
    script.write_text(
        f"#!/bin/sh\ncd {shlex.quote(os.getcwd())} || exit\n"
        f'exec {command} --task="$SLURM_ARRAY_TASK_ID"\n'
    )
    for phase in sorted({task.phase for task in pending}):
        numbers = ",".join(str(tasks.index(task)) for task in pending if task.phase == phase)
        after = [f"--dependency=afterany:{job}" for job in submitted[-1:]]
        options = ["--parsable", "--requeue", "--job-name=tidxflow", f"--array={numbers}", *after]
        done = subprocess.run(
            ["sbatch", *options, script],
            cwd=script.parent,
            env=child_environment(),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RunError(f"sbatch failed: {done.stderr.strip()}")
        submitted.append(done.stdout.strip().split(";")[0])
    return submitted


def _score_test(tasks: list[Task]) -> None:
    for task in tasks:
        row = task.row()
        if not task.factor and row and row["status"] == "ok" and "test_loss" not in row:
            if not Workdir(task.workdir).summary():
                log.warning("%s: not scored on the test split, as its workdir is not here", task)
                continue
            command = [*COMMAND, "eval", f"--workdir={task.workdir}", "--split=test"]
            command.append("--trust_code")  # The study's file names its parts.
            done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
            if done.returncode:
                raise RunError(f"{task}: {done.stderr.strip()[-500:].removeprefix('Error: ')}")
            store(task.table, row | {"test_loss": json.loads(done.stdout)["loss"]})
            log.info("%s: scored on the test split", task)


def run_study(
    study: Study,
    workdir: Location,
    *,
    dry_run: bool = False,
    jobs: int = 1,
    slurm: bool = False,
    task: int | None = None,
    test: bool = False,
) -> JsonObject:
    if is_remote(workdir):
        raise UserError("A study needs a folder on a file system, not object storage.")
    if slurm + (task is not None) + (jobs > 1) > 1:
        raise UserError("Give only one of --jobs, --slurm and --task.")
    if jobs > 1 and uses_tpu():
        raise UserError("One process holds all of a TPU host's chips: drop --jobs.")
    if slurm and test:
        raise UserError("Run --test without --slurm, once the jobs have finished.")
    root = Path(as_path(workdir))
    tasks = list_tasks(study, root)
    if task is not None and task >= len(tasks):
        raise UserError(f"--task must be below {len(tasks)}.")
    chosen = tasks if task is None else [tasks[task]]
    pending = [t for t in chosen if not t.is_done()]
    if dry_run:
        rows = [{"task": i, "run": str(t), "done": t.is_done()} for i, t in enumerate(tasks)]
        return {"runs": len(tasks), "pending": len(pending), "tasks": rows}
    for data in {
        t.variant.config({"train.init_from": "-"} | t.kept_defaults).data for t in pending
    }:
        prepare(data).check_length(data.seq_len)  # Once, and before any long work.

    with lock(as_path(root)) if task is None else contextlib.nullcontext():
        log.info("%d runs to do, of %d. Each logs to its %s.", len(pending), len(tasks), LOG_FILE)
        if slurm:
            return {
                "runs": len(tasks),
                "pending": len(pending),
                "slurm_jobs": _submit(study, tasks, pending),
            }
        _run_here(pending, jobs)
        if test:
            _score_test(chosen)
    statuses = [(t.row() or {"status": "pending"})["status"] for t in tasks if not t.factor]
    return {"runs": len(statuses), **collections.Counter(statuses), "table": str(tasks[-1].table)}
