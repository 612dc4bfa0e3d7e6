"""Which back end runs a kernel, and the padding that the back ends share."""

import functools
import importlib

import jax
import jax.numpy as jnp

# "xla" scans serially on a CPU, and elsewhere as "chunked" does. "triton" is the Pallas scans
# with cuDNN's attention. "interpret" and "interpret_tpu" run the Pallas kernels on any device.
BACKENDS = ("xla", "chunked", "triton", "tpu", "interpret", "interpret_tpu")
KERNELS = ("scan", "selective_scan", "attention")


def platform() -> str:
    """What the program that is being traced will run on: "cpu", "gpu" or "tpu"."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    name = getattr(device, "platform", None) or jax.default_backend()
    return "gpu" if name in ("cuda", "rocm") else name


def has_triton() -> bool:
    """jax 0.12.2 removes Pallas's Triton back end."""
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        return False
    return True


def native_backend(kernel: str) -> str:
    """The back end that is written for the target, before any check of its results."""
    if platform() != "gpu":
        return "tpu" if platform() == "tpu" else "xla"
    if jax.default_backend() == "gpu":
        # Triton and cuDNN need Ampere (8.0) or later. AMD cards report a name such as "gfx90a".
        major = str(getattr(jax.local_devices()[0], "compute_capability", "")).split(".")[0]
        if not major.isdigit() or int(major) < 8:
            return "xla"
    return "triton" if kernel == "attention" or has_triton() else "xla"


@functools.cache
def _checked_backend(kernel: str, backend: str) -> str:
    from .checks import is_sound  # It calls the kernels, which call this module.

    return backend if is_sound(kernel, backend) else "xla"


def resolve_backend(name: str = "auto", kernel: str = "scan") -> str:
    """Returns `name`, or for "auto" the native back end if it agrees with XLA on this device."""
    if name == "auto":
        native = native_backend(kernel)
        is_present = platform() == jax.default_backend()  # Not so when `plan` compiles.
        return _checked_backend(kernel, native) if is_present and native != "xla" else native
    if name not in BACKENDS:
        raise ValueError(f"Unknown back end {name!r}; choose auto or one of {BACKENDS}.")
    return name


def is_tpu(backend: str) -> bool:
    return backend in ("tpu", "interpret_tpu")


def next_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def pad_to(x: jax.Array, axis: int, multiple: int, value: float = 0.0) -> jax.Array:
    """Pads the end of one axis. Kernels do not mask, so they must get whole blocks."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=value) if widths[axis][1] else x
