"""Whether a run fits in memory, and the step that does."""

import contextlib
import logging
import math
import re
from pathlib import Path
from typing import NamedTuple

import jax
import psutil
from jax.sharding import Mesh

from ..config import Config, build_model
from ..errors import UserError
from ..models import count_parameters
from .program import Program, on_cpu
from .teacher import Teacher

log = logging.getLogger(__name__)


class Memory(NamedTuple):
    """Bytes on one device."""

    state: float  # Weights and optimiser.
    scratch: float  # All else that a step needs at once.

    @property
    def total(self) -> int:
        return int(self.state + self.scratch)

    def advice(self) -> str:
        if self.state > self.scratch:
            return (
                "Lower model.width or model.depth, or split the weights over devices with "
                "mesh.fsdp."
            )
        return "Raise train.microbatches, or lower train.batch_size or data.seq_len."


def capacity(mesh: Mesh) -> float:
    """Bytes per device."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / len(mesh.local_devices)


def _refuse_if_beyond(needed: Memory, mesh: Mesh) -> None:
    if needed.total > capacity(mesh):
        raise UserError(
            f"This run needs about {needed.total / 2**30:,.1f} GiB of memory per device "
            f"({needed.state / 2**30:,.1f} for weights and optimiser), and there are "
            f"{capacity(mesh) / 2**30:,.1f}.\n{needed.advice()}"
        )


def _estimate(config: Config, vocab_size: int, mesh: Mesh, remat: bool) -> Memory:
    """It needs no compiling, and errs low."""
    model, length = build_model(config.model, vocab_size), config.data.seq_len
    spec, copies = model.spec, 1 if config.model.lora_rank else 3
    state = 4 * copies * count_parameters(model) / (mesh.shape["fsdp"] * mesh.shape["tensor"])
    tokens = config.train.batch_size * length / config.train.microbatches / mesh.size
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        sublayers = model.segments["core"].block.sublayers.values()
        scores = max(part.mixer.stored_scores(length, spec.precision.dtype) for part in sublayers)
    m, train = config.model, config.train
    loops = min(train.backprop_loops or spec.core.loops, spec.core.loops)
    per_block, layers = 16 * spec.width + 4 * scores, m.depth_with(loops)
    remat = remat or train.loop_sampling != "fixed"  # Drawn loops always are.
    per_token = per_block + 4 * spec.width * layers if remat else per_block * layers
    return Memory(state, tokens * per_token)


def check_estimate(config: Config, vocab_size: int, mesh: Mesh) -> None:
    """Refuses what is far too large, before any long work."""
    _refuse_if_beyond(_estimate(config, vocab_size, mesh, remat=True), mesh)


def program_memory(program: Program) -> Memory:
    """Compiles the step, and asks the compiler."""
    try:
        found = program.compiled().memory_analysis()
    except jax.errors.JaxRuntimeError as error:  # The TPU compiler refuses what does not fit.
        used = re.search(r"(?:Used|temporaries \()\s*([\d.]+)G", str(error))
        if "RESOURCE_EXHAUSTED" not in str(error) or not used:
            raise
        leaves = jax.tree.leaves(program.abstract_state)
        state = sum(4 * math.prod(x.sharding.shard_shape(x.shape)) for x in leaves)
        return Memory(state, float(used[1]) * 2**30)
    assert found is not None
    scratch = found.temp_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return Memory(found.argument_size_in_bytes, scratch)


def fastest_within(
    available: float, config: Config, vocab_size: int, mesh: Mesh, teacher: Teacher | None = None
) -> tuple[Program, Memory]:
    """The step, rematerialised only if it needs more than is `available` otherwise."""

    def attempt(config: Config) -> tuple[Program, Memory]:
        program = Program(config, vocab_size, mesh, teacher)
        state, scratch = program_memory(program)
        # On CPU, the next step's scratch is allocated before the last one's is freed.
        return program, Memory(state, scratch * (2 if on_cpu(mesh) else 1))

    if not config.model.remat and _estimate(config, vocab_size, mesh, False).total <= available:
        program, needed = attempt(config)
        if needed.total <= available:
            return program, needed
    if not config.model.remat:
        log.info("To fit in memory, each block is recomputed in the backward pass.")
    return attempt(config.updated({"model.remat": True}))


def fitting_program(
    config: Config, vocab_size: int, mesh: Mesh, teacher: Teacher | None = None
) -> Program:
    check_estimate(config, vocab_size, mesh)
    program, needed = fastest_within(capacity(mesh), config, vocab_size, mesh, teacher)
    _refuse_if_beyond(needed, mesh)
    return program
