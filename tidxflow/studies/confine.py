"""`python -m tidxflow.studies.confine PARENT SLOT JOBS COMMAND…` becomes one of a study's runs.

The run gets its share of the cores, and ends when the study dies. Both need Linux.
"""

import ctypes
import os
import signal
import sys

_SET_PARENT_DEATH_SIGNAL = 1


def share(slot: int, jobs: int) -> list[int]:
    """The cores that the run in `slot` may use."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))
    cores = sorted(os.sched_getaffinity(0))
    return cores[slot::jobs] or cores


if __name__ == "__main__":
    parent, slot, jobs, *command = sys.argv[1:]
    if sys.platform == "linux":
        os.sched_setaffinity(0, share(int(slot), int(jobs)))
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    if os.getppid() != int(parent):  # It died before we could ask to be told.
        sys.exit(1)
    os.execv(command[0], command)
