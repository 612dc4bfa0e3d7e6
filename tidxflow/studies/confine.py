"""`python -m tidxflow.studies.confine PARENT SLOT JOBS COMMAND…` becomes one of a study's runs.

The run gets its share of the cores, and ends when the study dies. Both need Linux.
"""

import ctypes
import os
import signal
import sys
from typing import Any

from ..process import child_environment, visible_gpus

_SET_PARENT_DEATH_SIGNAL = 1


def share(slot: int, jobs: int) -> list[int]:
    """The cores that the run in `slot` may use."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    cores = sorted(os.sched_getaffinity(0))
    return cores[slot::jobs] or cores


def cards(slot: int, jobs: int) -> dict[str, str]:
    """The environment that gives the run in `slot` GPUs of its own, or its share of one."""
    gpus = visible_gpus() if jobs > 1 else []
    if not gpus:
        return {}
    each = max(len(gpus) // jobs, 1)  # As many for all, so that their times compare.
    first = slot * each % len(gpus)
    own = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[first : first + each])}
    if (sharing := -(-jobs // len(gpus))) > 1:  # jax would take three quarters for each.
        whole = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
        own["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{whole / sharing:.3f}"
    return own


def confined(command: list[str], slot: int, jobs: int) -> dict[str, Any]:
    """The arguments with which `subprocess` runs `command` in `slot`."""
    place = map(str, (os.getpid(), slot, jobs))
    return {
        "args": [sys.executable, "-m", __name__, *place, *command],
        "env": child_environment() | cards(slot, jobs),
    }


if __name__ == "__main__":
    parent, slot, jobs, *command = sys.argv[1:]
    if sys.platform == "linux":
        os.sched_setaffinity(0, share(int(slot), int(jobs)))
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    if os.getppid() != int(parent):  # It died before we could ask to be told.
        sys.exit(1)
    os.execv(command[0], command)
