"""What a model is, as frozen values. `config.build_spec` makes them from the flat config."""

import contextlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from ..kernels.backends import platform
from ..parts import Choice

if TYPE_CHECKING:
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


@dataclass(frozen=True)
class BlockSpec:
    mixers: tuple[Choice["Mixer"], ...]
    source: Choice["WeightSource"]
    norm: NormSpec
    parallel: bool
    conv: int
    dropout: float
    lora_rank: int
    precision: Precision


@dataclass(frozen=True)
class SegmentSpec:
    name: str
    block: BlockSpec
    rule: Choice["DepthRule"]
    loops: int
    remat: bool
    unrolled: bool | None  # None: by its length.

    @property
    def parts(self) -> tuple[Choice, ...]:
        return (self.block.source, *self.block.mixers, self.rule)


@dataclass(frozen=True)
class ModelSpec:
    segments: tuple[SegmentSpec, ...]
    norm: NormSpec
    tied_head: bool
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
