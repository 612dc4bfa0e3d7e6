"""Any model as a list of plain layers with plain tensors, for export, analysis and conversion."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
from flax import nnx

from .block import BlockWeights
from .language_model import LanguageModel
from .sources.none import Independent
from .spec import SegmentSpec


class Layer(NamedTuple):
    """One block in one loop: x + step_size·block(x), or with None a step of another form."""

    segment: SegmentSpec
    t: float
    step_size: float | None
    weights: BlockWeights  # At t, the loop's end, as NumPy arrays.
    block: int  # Which of the segment's.


def unroll(model: LanguageModel, loops: int | None = None) -> Iterator[Layer]:
    """Yields the layers in order. `loops` samples the core's weights at that many depths."""
    for segment in model.segments.values():
        spec = segment.spec
        count = loops if loops and spec == model.spec.core else spec.loops
        size = segment.rule.step_size and segment.rule.step_size * spec.loops / count
        # A smaller step scales the change that several blocks make together, and not each one's.
        size = size if spec.is_plain and (spec.blocks == 1 or size == 1) else None
        for t in ((i + 1) / count for i in range(count)):
            for block, weights in enumerate(jax.device_get(segment.at(t, 1 / count))):
                yield Layer(spec, t, size, weights, block)


def multiplied_out(model: LanguageModel) -> LanguageModel:
    """A copy with whole matrices in place of factors, which decoding would multiply every token."""
    copy = nnx.clone(model)
    for segment in copy.segments.values():
        times = segment.times()[:, -1]
        for part in (part for block in segment.blocks for part in block.sublayers.values()):
            for name, source in list(part.sources.items()):
                if not (source.has_factors or name in part.adapters):
                    continue
                whole = jax.vmap(source.assemble)(source.precompute(times))
                if name in part.adapters:
                    terms = jax.vmap(part.adapters[name].assemble)(
                        part.adapters[name].precompute(times)
                    )
                    whole |= {key: whole[key] + term for key, term in terms.items()}
                part.sources[name] = Independent.holding(whole)
            part.adapters = nnx.Dict({})
    return copy
