"""The `study` job: runs the tasks here, or hands them to Slurm."""

import collections
import contextlib
import itertools
import logging
import os
import re
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from ..aliases import JsonObject, Location
from ..config.resolve import with_other_data
from ..data import prepare
from ..errors import RunError, UserError
from ..process import child_environment, uses_tpu
from ..workdir import Workdir
from ..workdir.lock import lock
from ..workdir.storage import as_path, is_remote
from . import confine, evaluations
from .definition import Study
from .evaluations import COMMAND
from .matching import sizes
from .rows import HIGHER_IS_BETTER, store
from .search import without_rate
from .tasks import Task, list_tasks

log = logging.getLogger(__name__)
LOG_FILE = "train.log"
_ATTEMPT = "--- New attempt ---\n"
# Our own "Error: …", or the exception under a traceback's indented lines, such as a plugin's.
_ERROR = re.compile(r"^(?:Error: |Traceback \(most recent call last\):\n(?: .*\n)+)(.+)", re.M)


def _start(task: Task, slot: int, jobs: int) -> subprocess.Popen[bytes]:
    process = confine.confined(task.begin(), slot, jobs)
    task.workdir.mkdir(parents=True, exist_ok=True)
    with (task.workdir / LOG_FILE).open("ab") as output:
        output.write(_ATTEMPT.encode())
        output.flush()
        return subprocess.Popen(**process, stdout=output, stderr=output)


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
        is_ok = row["status"] == "ok"
        result = f"loss {row['loss']:.4f}" if is_ok else f"{row['status']}: {row.get('error')}"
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
                if task.choice() is None and task.result():
                    log.warning("%s: kept as it is, until its search is complete", task)
                    continue
                if task.is_done():  # The wider search has made the same choice.
                    finished += 1
                    continue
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


def _submit(study: Study, tasks: list[Task], pending: list[int], cores: int | None) -> list[str]:
    """One job array per phase, each after the one before. SBATCH_* variables set the rest."""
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
    for phase in sorted({tasks[i].phase for i in pending}):
        numbers = ",".join(str(i) for i in pending if tasks[i].phase == phase)
        after = [f"--dependency=afterany:{job}" for job in submitted[-1:]]
        options = ["--parsable", "--requeue", "--job-name=tidxflow", f"--array={numbers}", *after]
        options += [f"--cpus-per-task={cores}"] if cores else []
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


def _unscored(tasks: list[Task], test: bool) -> Iterator[tuple[Task, str, str]]:
    """The names and splits of the evaluations that finished runs lack."""
    for task in tasks:
        row = task.row()
        if task.point or not row or row["status"] != "ok" or not task.is_done():
            continue
        wanted = [(task, *which) for which in evaluations.missing(task.variant, row, test)]
        if wanted and not Workdir(task.workdir).summary():
            log.warning("%s: not scored, as its workdir is not here", task)
        else:
            yield from wanted


def _score(tasks: list[Task], test: bool, jobs: int) -> list[str]:
    """Adds those evaluations to the rows. Returns what went wrong."""
    own, slots = threading.local(), itertools.count()

    def evaluate(task: Task, name: str, split: str) -> JsonObject:
        keys = task.variant.evaluations.get(name, {})
        return evaluations.evaluate(task.workdir, keys, split, own.slot, jobs)

    errors = []
    pool = ThreadPoolExecutor(jobs, initializer=lambda: setattr(own, "slot", next(slots)))
    try:
        started = [(*which, pool.submit(evaluate, *which)) for which in _unscored(tasks, test)]
        for task, name, split, scores in started:
            row, keys = task.row() or {}, task.variant.evaluations.get(name, {})
            try:
                store(task.table, evaluations.with_scores(row, name, keys, split, scores.result()))
                log.info("%s: scored on the %s split%s", task, split, name and f", for {name}")
            except RunError as error:
                errors.append(f"{task}: {error}")
                log.warning("%s", errors[-1])
    finally:
        pool.shutdown(cancel_futures=True)
    return errors


def _annotate(study: Study, tasks: list[Task]) -> None:
    """Puts what a report needs of the study's file in each row, since it reads only those."""
    stale = []
    for task in tasks:
        if task.point or not (row := task.row()):
            continue
        new = {key: value for key, value in row.items() if key not in ("metric", "fit")}
        if study.metric != "loss":
            new["metric"] = study.metric
        if study.held_out is not None:
            config = task.variant.config(without_rate(row.get("search_choice", {})))
            new["fit"] = sizes(config) | {"held_out": task.variant.name in study.held_out}
        stale += [new] * (new != row)
    if stale:
        store(tasks[-1].table, *stale)


def _check_data(study: Study, pending: list[Task]) -> None:
    """Prepares each corpus once, and before any long work."""
    for data in {task.config.data for task in pending}:
        dataset = prepare(data)
        dataset.check_length(data.seq_len)
        are_examples = all(split.stats["examples"] for split in dataset.splits.values())
        if study.metric in HIGHER_IS_BETTER and (dataset.mix or not are_examples):
            raise UserError(f"{dataset.name} has no answers, so it has no {study.metric}.")
        if study.metric == "bits_per_byte" and dataset.task:
            raise UserError(f"{dataset.name} is no text, so it has no {study.metric}.")
    for variant in {task.variant.name: task.variant for task in pending}.values():
        for keys in filter(None, map(evaluations.data_keys, variant.evaluations.values())):
            prepare(with_other_data(variant.config({}), keys, "it").data)


def run_study(
    study: Study,
    workdir: Location,
    *,
    dry_run: bool = False,
    jobs: int = 1,
    slurm: bool = False,
    task: int | None = None,
    test: bool = False,
    cpus_per_task: int | None = None,
) -> JsonObject:
    if is_remote(workdir):
        raise UserError("A study needs a folder on a file system, not object storage.")
    if slurm + (task is not None) + (jobs > 1) > 1:
        raise UserError("Give only one of --jobs, --slurm and --task.")
    if jobs > 1 and uses_tpu():
        raise UserError("One process holds all of a TPU host's chips: drop --jobs.")
    if slurm and test:
        raise UserError("Run --test without --slurm, once the jobs have finished.")
    if cpus_per_task and not slurm:
        raise UserError("--cpus_per_task is for --slurm.")
    for variant in study.variants.values():
        evaluations.check_evaluations(variant)
    root = Path(as_path(workdir))
    tasks = list_tasks(study, root)
    if task is not None and task >= len(tasks):
        raise UserError(f"--task must be below {len(tasks)}.")
    numbers = range(len(tasks)) if task is None else [task]
    chosen, pending = [tasks[i] for i in numbers], [i for i in numbers if not tasks[i].is_done()]
    if dry_run:
        rows = [{"task": i, "run": str(t), "done": t.is_done()} for i, t in enumerate(tasks)]
        matched = [{"variant": v.name, **v.matched} for v in study.variants.values() if v.matched]
        return {"runs": len(tasks), "pending": len(pending), "tasks": rows} | (
            {"matched": matched} if matched else {}
        )
    _check_data(study, [tasks[i] for i in pending])

    with lock(as_path(root)) if task is None else contextlib.nullcontext():
        log.info("%d runs to do, of %d. Each logs to its %s.", len(pending), len(tasks), LOG_FILE)
        if slurm:
            submitted = _submit(study, tasks, pending, cpus_per_task)
            return {"runs": len(tasks), "pending": len(pending), "slurm_jobs": submitted}
        _run_here([tasks[i] for i in pending], jobs)
        _annotate(study, chosen)
        errors = _score(chosen, test, jobs)
    rows = [t.row() or {} for t in chosen if not t.point or task is not None]
    if not any(row.get("status") == "ok" for row in rows):
        errors.append(f"No run succeeded. The first: {rows[0].get('error')}")
    statuses = [(t.row() or {"status": "pending"})["status"] for t in tasks if not t.point]
    result = {"runs": len(statuses), **collections.Counter(statuses), "table": str(tasks[-1].table)}
    return result | ({"error": errors[0]} if errors else {})
