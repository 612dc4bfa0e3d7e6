"""The training step of another commit, in a process of its own that steps when it is asked."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_WORKER = """
import json, sys
from tidxflow import process
process.hide_unused_cuda_plugin(), process.keep_freed_memory()
from tidxflow.config import get_config, resolve
try:
    from tidxflow.devices.bench import BareStep
except ImportError:
    from tidxflow.training.bench import BareStep
step = BareStep(resolve(get_config(sys.argv[1]), json.loads(sys.argv[2])))
for _ in sys.stdin:
    step()
    print(flush=True)
"""


@contextlib.contextmanager
def step_at(commit: str, spec: str, settings: dict[str, Any]) -> Iterator[Callable[[], None]]:
    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "x"], input=files, cwd=folder, check=True)
        with subprocess.Popen(
            [sys.executable, "-c", _WORKER, spec, json.dumps(settings)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        ) as worker:

            def step() -> None:
                assert worker.stdin and worker.stdout
                worker.stdin.write(b"\n")
                if not worker.stdout.readline():
                    raise RuntimeError(f"The step of commit {commit} failed.")

            step()
            yield step
