"""The `doctor` job: checks the devices, every kernel on them, and a tiny run."""

import functools
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from ..aliases import JsonObject
from ..config import make_config, resolve
from ..kernels import checks
from ..kernels.attention import is_fused
from ..kernels.backends import KERNELS, has_triton, native_backend
from ..kernels.bench import median_seconds
from ..training import job

log = logging.getLogger(__name__)
Finding = JsonObject  # With "ok".


def _check(name: str, run: Callable[[], Finding]) -> Finding:
    try:
        found = run()
    except Exception as error:  # Whatever it is, it is the finding.
        found = {"ok": False, "problem": f"{type(error).__name__}: {str(error)[:300]}"}
    log.info("%s: %s", name, "ok" if found["ok"] else "FAILED")
    return {"name": name} | found


def _devices(expect: str | None) -> Finding:
    seen = jax.default_backend()
    if expect in (None, seen):
        return {"ok": True}
    extra = {"gpu": "cuda"}.get(expect or "", expect)
    cure = f' Check the driver and JAX_PLATFORMS, and pip install ".[{extra}]".' * (expect != "cpu")
    return {"ok": False, "problem": f"Expected a {expect}, and jax uses a {seen}.{cure}"}


def _backends(kernel: str) -> list[str]:
    """A CPU runs the other devices' kernels too, by their interpreters."""
    if jax.default_backend() != "cpu":
        return list(dict.fromkeys(["xla", native_backend(kernel)]))
    names = ["xla", "chunked", *["interpret"] * has_triton(), "interpret_tpu"]
    is_distinct = functools.partial(is_fused, dtype=jax.numpy.bfloat16, head_size=64)
    return [n for n in names if kernel != "attention" or n == "xla" or is_distinct(n)]


def _kernel(kernel: str, backend: str) -> Finding:
    is_interpreted, errors, seconds, ok = backend.startswith("interpret"), [], 0.0, True
    for case in checks.cases(kernel, small=is_interpreted):
        compiled = checks.with_gradients(functools.partial(case.kernel, backend=backend))
        errors.append(checks.relative_error(case, compiled))
        ok = ok and errors[-1] <= case.tolerance
        if not is_interpreted:
            arguments = jax.device_put(case.arguments)
            seconds += median_seconds(functools.partial(compiled, *arguments), 5)
    return {"ok": ok, "error": float(np.max(errors)), "ms": 1000 * seconds or None}


def _training() -> Finding:
    """Loses the last checkpoint, and must come to the same loss again."""
    with tempfile.TemporaryDirectory() as folder:
        text, workdir = Path(folder, "text.txt"), Path(folder, "run")
        text.write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(2000)))
        settings = {"data.path": text, "train.batch_size": 8 * jax.device_count()}
        settings |= {"train.sample_tokens": 0, "train.deterministic": True}
        config = resolve(make_config("tis", "tiny"), settings)
        unbroken = job.train(config, workdir)["loss"]
        shutil.rmtree(workdir / "checkpoints" / str(config.train.steps))
        resumed = job.train(config, workdir)["loss"]
    ok = unbroken < np.log(256) - 2 and abs(resumed - unbroken) < 1e-3
    return {"ok": bool(ok), "loss": unbroken, "resumed_loss": resumed}


def _findings(expect: str | None, only: str | None) -> Iterator[Finding]:
    yield (devices := _check("devices", functools.partial(_devices, expect)))
    if not devices["ok"]:
        return
    for kernel in KERNELS if only in (None, "kernels") else ():
        for backend in _backends(kernel):
            yield _check(f"{kernel}:{backend}", functools.partial(_kernel, kernel, backend))
    if only in (None, "training") and jax.process_count() == 1:  # Hosts share no temporary folder.
        yield _check("train, save and resume", _training)


def doctor(expect: str | None = None, only: str | None = None) -> JsonObject:
    found = list(_findings(expect, only))
    try:
        devices = [device.device_kind for device in jax.devices()]
    except (RuntimeError, AssertionError):  # The first check has the reason.
        devices = []
    return {"ok": all(check["ok"] for check in found), "devices": devices, "checks": found}
