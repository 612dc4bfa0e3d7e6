"""A block: one or two mixers, each with a norm, and the sources of all their weights."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..errors import UserError
from ..parts import Choice
from ..sharding import split_batch
from .context import Activations, Cache, Context
from .convolution import Past, causal_conv
from .mixers import Mixer
from .norms import norm_group, normalise, scale_and_shift, standardise
from .sources import WeightSource
from .sources.generated import GeneratedNorm
from .sources.low_rank import LowRankTerms
from .spec import BlockSpec
from .tensors import Group, Recorded, Tensor, Weights, constant, joined_name

SLOTS = ("first", "second")
Rows = Any  # What the sources precompute: a tree of arrays with a row for each t.


class SublayerWeights(NamedTuple):
    norm: Weights
    conv: jax.Array | None
    mixer: Weights
    post_norm: Weights | None = None
    gain: jax.Array | None = None  # Of its output.


class SublayerCache(NamedTuple):
    conv: Past | None
    mixer: Cache


BlockWeights = dict[str, SublayerWeights]


def _mixer_groups(mixer: Mixer, reserved: set[str], updates: int) -> dict[str, Group]:
    """Under names that are not the sublayer's own."""
    groups = mixer.groups()
    counts = collections.Counter(name for group in groups.values() for name in group.tensors)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise UserError(f"{type(mixer).__name__} has two tensors named {repeated[0]!r}.")
    return {
        f"mixer_{name}" if name in reserved else name: group.for_updates(updates)
        for name, group in groups.items()
    }


class Sublayer(nnx.Module):
    """Norm, an optional short convolution, then a mixer."""

    def __init__(
        self, spec: BlockSpec, slot: str, mixer: Choice[Mixer], loops: int, updates: int
    ) -> None:
        self.spec, self.mixer = spec, mixer.part(mixer.options)
        scheme, options = spec.source.part, spec.source.options

        def brought(make: Callable[[], WeightSource]) -> WeightSource:
            return scheme.for_own_source(make, options)

        def source(group: Group) -> WeightSource:
            if own := group.source:
                return brought(lambda: own(group, mixer.options))
            return scheme.for_group(group, options, slot)

        post_norm = spec.norms_branch or spec.norms_sum
        reserved = {"norm", *["conv"] * bool(spec.conv), *["post_norm"] * post_norm}
        groups = _mixer_groups(self.mixer, reserved, updates)
        self.group_names = tuple(groups)
        self.joins = tuple(tuple(group.matrices) for group in groups.values() if group.joined)
        self.sources = nnx.Dict({name: source(group) for name, group in groups.items()})
        if spec.conv:
            identity = constant(np.eye(spec.conv)[:, -1:])
            taps = Tensor((spec.conv, spec.norm.width), identity)
            self.sources["conv"] = source(Group({"conv": taps}))

        def norm() -> WeightSource:
            if features := spec.norm.generated_from:
                return brought(lambda: GeneratedNorm(spec.norm.width, features))
            return scheme.for_norm(norm_group(spec.norm), options, slot)

        if not spec.conditioned:
            self.sources["norm"] = norm()
        if post_norm:
            self.sources["post_norm"] = norm()
        adapted = {name: g for name, g in groups.items() if spec.lora_rank and g.matrices}
        self.adapters = nnx.Dict(
            {name: LowRankTerms(g, loops, spec.lora_rank) for name, g in adapted.items()}
        )

    def precompute(self, times: np.ndarray) -> Rows:
        parts = (self.sources, self.adapters)
        return [{name: source.precompute(times) for name, source in p.items()} for p in parts]

    def assemble(
        self, row: Rows, join: bool = False, modulation: jax.Array | None = None
    ) -> SublayerWeights:
        found = {name: source.assemble(row[0][name]) for name, source in self.sources.items()}
        mixer = {key: x for name in self.group_names for key, x in found[name].items()}
        for name, adapter in self.adapters.items():
            mixer |= {key: mixer[key] + x for key, x in adapter.assemble(row[1][name]).items()}
        for names in self.joins if join else ():
            mixer[joined_name(names)] = jnp.concatenate([mixer[name] for name in names], 1)
        conv = found["conv"]["conv"] if self.spec.conv else None
        if modulation is None:
            return SublayerWeights(found["norm"], conv, mixer, found.get("post_norm"))
        norm = {"scale": 1 + modulation[0]}
        return SublayerWeights(norm, conv, mixer, found.get("post_norm"), modulation[1])

    def __call__(
        self,
        weights: SublayerWeights,
        x: Activations,
        cache: SublayerCache | None,
        context: Context,
    ) -> tuple[Activations, SublayerCache | None]:
        (past, state), dtype = cache or (None, None), self.spec.precision.dtype
        u = standardise(x, self.spec.norm)
        if weights.conv is None:
            u = scale_and_shift(weights.norm, u).astype(dtype)
        else:
            u, past = causal_conv(weights.conv, u, past, dtype, context, weights.norm)
        own = weights.mixer
        if context.recorded is not None:
            own = Recorded(own, context.recorded, context.aux)
        y, state = self.mixer(own, u, state, context)
        y = context.dropout(split_batch(y), self.spec.dropout).astype(jnp.float32)
        y = y if weights.gain is None else y * weights.gain
        if weights.post_norm is not None and self.spec.norms_sum:
            y = normalise(weights.post_norm, x + y, self.spec.norm) - x
        elif weights.post_norm is not None:
            y = normalise(weights.post_norm, y, self.spec.norm)
        return y, cache and SublayerCache(past, state)

    def init_cache(self, batch: int, length: int) -> SublayerCache | None:
        dtype, conv = self.spec.precision.dtype, self.spec.conv
        state = self.mixer.init_cache(batch, length, dtype)
        past = jnp.zeros((batch, conv - 1, self.spec.norm.width), dtype) if conv else None
        return None if state is None else SublayerCache(past, state)

    def flops(self, batch: int, length: int) -> int:
        per_token = self.mixer.flops(length) + 2 * self.spec.conv * self.spec.norm.width
        sources = (*self.sources.values(), *self.adapters.values())
        return batch * length * per_token + sum(source.flops() for source in sources)


class Block(nnx.Module):
    """The function that is applied at every depth. It returns what to add to its input."""

    def __init__(self, spec: BlockSpec, loops: int, updates: int) -> None:
        """`updates` is how many of its outputs the depth rule adds up."""
        self.parallel, self.slots = spec.parallel, SLOTS[: len(spec.mixers)]
        for slot, mixer in zip(self.slots, spec.mixers, strict=True):
            setattr(self, slot, Sublayer(spec, slot, mixer, loops, updates))

    @property
    def sublayers(self) -> dict[str, Sublayer]:
        return {slot: getattr(self, slot) for slot in self.slots}

    def precompute(self, times: np.ndarray) -> Rows:
        return {slot: part.precompute(times) for slot, part in self.sublayers.items()}

    def assemble(
        self, row: Rows, join: bool = False, modulation: jax.Array | None = None
    ) -> BlockWeights:
        """With `join`, also each `Group.joined`'s matrices side by side."""
        return {
            slot: part.assemble(row[slot], join, None if modulation is None else modulation[i])
            for i, (slot, part) in enumerate(self.sublayers.items())
        }

    def at(self, t: float) -> BlockWeights:
        """Plain tensors at depth t, for each mixer."""
        return self.assemble(jax.tree.map(lambda x: x[0], self.precompute(np.array([t]))))

    def __call__(
        self, weights: BlockWeights, x: Activations, cache: Cache, context: Context
    ) -> tuple[Activations, Cache]:
        change, caches = jnp.zeros_like(x), {}
        for i, (slot, part) in enumerate(self.sublayers.items()):
            own = context.child(i)
            seen = x if self.parallel else x + change
            y, caches[slot] = part(weights[slot], seen, cache and cache[slot], own)
            change += y
            context.aux.update({f"{slot}/{name}": value for name, value in own.aux.items()})
        return change, cache and caches

    def init_cache(self, batch: int, length: int) -> Cache:
        caches = {slot: part.init_cache(batch, length) for slot, part in self.sublayers.items()}
        return None if any(cache is None for cache in caches.values()) else caches

    def flops(self, batch: int, length: int) -> int:
        """Forward FLOPs of one application, with the making of its weights."""
        return sum(part.flops(batch, length) for part in self.sublayers.values())
