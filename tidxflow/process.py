"""Settings of the whole process. Importing this module changes none of them."""

import contextlib
import ctypes
import glob
import os
import platform
import re
import subprocess
import sys
import types
from collections.abc import Iterator
from pathlib import Path

from .errors import UserError
from .paths import cache_folder

_GOOGLE_PCI_VENDOR = "0x1ae0"


def _has_tpu() -> bool:
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    from_google = any(vendor.read_text().strip() == _GOOGLE_PCI_VENDOR for vendor in vendors)
    return from_google and bool(glob.glob("/dev/accel*") or glob.glob("/dev/vfio/[0-9]*"))


def uses_tpu() -> bool:
    return os.environ.get("JAX_PLATFORMS") != "cpu" and _has_tpu()


def has_accelerator() -> bool:
    """Whether the machine has the device files of one. jax may still lack its plugin."""
    return _has_tpu() or any(map(glob.glob, ("/dev/nvidia*", "/dev/dxg", "/dev/kfd")))


def visible_gpus() -> list[str]:
    """This process's NVIDIA cards, as CUDA_VISIBLE_DEVICES names them. It opens none."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return []
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.replace(" ", "").split(",") if name not in ("", "-1")]
    try:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, stderr=subprocess.DEVNULL).split()
    except (OSError, subprocess.CalledProcessError):
        return []


def take_little_gpu_memory() -> None:
    """For commands that read a run, maybe beside its trainer: one card, and memory as needed."""
    import jax

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.config.values["jax_cuda_visible_devices"] == "all":
        jax.config.update("jax_cuda_visible_devices", "0")


def skip_absent_accelerators() -> None:
    """With `plan`'s compilers installed, jax would probe for cards and ask a metadata server."""
    if sys.platform != "linux" or _has_tpu():
        return
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if not has_accelerator():
        os.environ.setdefault("JAX_PLATFORMS", "cpu")


def hide_unused_cuda_plugin() -> None:
    """On CPU, the plugin only prints warnings about the missing driver."""
    if os.environ.get("JAX_PLATFORMS") == "cpu" and "jax" not in sys.modules:
        inert = types.SimpleNamespace(initialize=lambda: None)
        sys.modules["jax_plugins.xla_cuda12"] = inert  # type: ignore[assignment]
        sys.modules["jax_cuda12_plugin"] = None  # type: ignore[assignment]


def widen_thread_pool() -> None:
    """Simulated CPU devices deadlock when every thread of XLA's pool waits in a collective."""
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    devices = os.environ.get("JAX_NUM_CPU_DEVICES") or (flag[1] if flag else "1")
    if devices.isdecimal() and int(devices) > 1:
        os.environ.setdefault("PJRT_NPROC", str(16 * int(devices)))


def keep_freed_memory() -> None:
    """Stops glibc from handing XLA's scratch memory back to the system after every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, -1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def cache_compiled_programs() -> None:
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def native_output_to_stderr() -> Iterator[None]:
    """Gloo and NCCL print to standard output, which is for results."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def child_environment() -> dict[str, str]:
    """Lets a child process import this package, even if it is only a checkout."""
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _slurm_cards() -> list[int] | None:
    """jax gives each Slurm task one card, even a task that has its node to itself."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS")
    is_alone = tasks is not None and tasks == os.environ.get("SLURM_STEP_NUM_NODES")
    if not is_alone or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    return list(range(len(visible_gpus()))) or None


def join_processes(coordinator: str, count: int | None, index: int | None) -> None:
    """Starts `jax.distributed`. With "auto", jax reads the settings from Slurm or the TPU."""
    import jax

    if coordinator == "auto" and count is None and index is None:
        try:
            return jax.distributed.initialize(local_device_ids=_slurm_cards())
        except ValueError as error:
            raise UserError(f"Found no cluster ({error}) Give --coordinator=HOST:PORT.") from None
    if count is None or index is None or not 0 <= index < count or ":" not in coordinator:
        raise UserError(
            "Give --coordinator=auto alone, or --coordinator=HOST:PORT with --num_processes=N and "
            "a --process_id from 0 to N-1."
        )
    # A host's own name may resolve to loopback, so only a loopback coordinator is bound as given.
    on_loopback = coordinator.startswith(("127.", "localhost:"))
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if on_loopback else None,
    )
