"""What a model is, as frozen values. `config.build_spec` makes them from the flat config."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from ..kernels.backends import platform
from ..parts import Choice

if TYPE_CHECKING:
    from .injections import Injection
    from .mixers import Mixer
    from .rules import DepthRule
    from .sources import WeightSource


@dataclass(frozen=True)
class Precision:
    chosen: jnp.dtype | None  # None: by the device.

    @property
    def dtype(self) -> jnp.dtype:
        """Of activations. Parameters, the residual stream and scans are always float32."""
        automatic = jnp.float32 if platform() == "cpu" else jnp.bfloat16
        return jnp.dtype(automatic if self.chosen is None else self.chosen)

    def products(self) -> contextlib.AbstractContextManager[None]:
        """Accelerators round float32 products to TF32 or bfloat16 unless they are told not to."""
        is_exact = self.dtype == jnp.float32 and platform() != "cpu"
        return jax.default_matmul_precision("highest") if is_exact else contextlib.nullcontext()


@dataclass(frozen=True)
class NormSpec:
    width: int
    centred: bool  # A layer norm; otherwise an RMS norm.
    generated_from: str | None  # The time features that make its scale and shift, if any do.
    epsilon: float


@dataclass(frozen=True)
class BlockSpec:
    mixers: tuple[Choice["Mixer"], ...]
    source: Choice["WeightSource"]
    norm: NormSpec
    parallel: bool
    norms_branch: bool  # A second norm, on each mixer's output.
    norms_sum: bool  # A second norm, on the residual stream after each mixer.
    conditioned: bool  # The step's start and size scale each mixer's input and output.
    conv: int
    dropout: float
    lora_rank: int
    precision: Precision


@dataclass(frozen=True)
class SegmentSpec:
    name: str
    block: BlockSpec
    blocks: int  # Distinct ones, which each loop applies in turn.
    rule: Choice["DepthRule"]
    injection: Choice["Injection"]
    loop_norm: bool
    loops: int
    remat: bool
    unrolled: bool | None  # None: by its length.

    @property
    def parts(self) -> tuple[Choice, ...]:
        return (self.block.source, *self.block.mixers, self.rule, self.injection)

    @property
    def is_plain(self) -> bool:
        """Whether a loop does nothing but add its mixers' outputs to the state."""
        block = self.block
        extras = (self.loop_norm, block.norms_branch, block.norms_sum, block.conditioned)
        return not (self.injection.part.injects or any(extras))


@dataclass(frozen=True)
class ModelSpec:
    segments: tuple[SegmentSpec, ...]
    norm: NormSpec
    tied_head: bool
    scaled_embedding: bool
    exit_gate: bool
    factorised_width: int | None
    learned_positions: bool
    max_positions: int | None
    dropout: float
    precision: Precision

    @property
    def width(self) -> int:
        return self.norm.width

    @property
    def core(self) -> SegmentSpec:
        return next(segment for segment in self.segments if segment.name == "core")
