"""A whole model, with its loops written out."""

from collections.abc import Iterator

import numpy as np

from ...models import LanguageModel
from ...models.block import Block, BlockWeights, Sublayer, SublayerWeights
from ...models.injections.base import Additive
from ...models.injections.concat import Concat
from ...models.injections.decay import Decay
from ...models.norms import EPSILON
from ...models.segment import Segment
from ...models.sources.base import Terms
from ...parts import is_ours
from .builder import DATA_FILE, Store, Value
from .mixers import FORMS, Maps
from .operations import Pass

MODEL_FILE, DECODE_FILE = "model.onnx", "decode.onnx"


def obstacles(model: LanguageModel) -> Iterator[str]:
    core = model.segments["core"]
    for mixer in core.spec.block.mixers:
        if mixer.part not in FORMS:
            yield f"the mixer {mixer.name}"
    if core.rule.step_size is None or not is_ours(core.spec.rule.part):
        yield f"model.step={core.spec.rule.name}"


def _sublayer(g: Pass, part: Sublayer, weights: SublayerWeights, t: float, x: Value) -> Value:
    """What it adds to `x`."""
    terms: dict[str, Terms] = {}
    for name in part.group_names:
        plain = part.sources[name].at(t)
        terms |= {key: [[w]] for key, w in plain.items()} | part.sources[name].factors(t)
    for adapter in part.adapters.values():
        terms |= {key: terms[key] + own for key, own in adapter.factors(t).items()}
    u = g.normalise(weights.norm, x, part.spec.norm)
    u = u if weights.conv is None else g.convolve(weights.conv, u)
    y = FORMS[type(part.mixer)](g, part.mixer, Maps(g, weights.mixer, terms), u)
    y = y if weights.gain is None else y * weights.gain
    if weights.post_norm is None:
        return y
    if part.spec.norms_sum:
        return g.normalise(weights.post_norm, x + y, part.spec.norm) - x
    return g.normalise(weights.post_norm, y, part.spec.norm)


def _block(g: Pass, block: Block, weights: BlockWeights, t: float, x: Value) -> Value:
    y = x
    for slot, part in block.sublayers.items():
        y = y + _sublayer(g, part, weights[slot], t, x if block.parallel else y)
    return y


def _segment(g: Pass, segment: Segment, x: Value) -> Value:
    spec, injection, size = segment.spec, segment.injection, segment.rule.step_size
    injected = x
    if isinstance(injection, Concat):
        injected = g.times(x, injection.of_input[...])
    elif isinstance(injection, Decay):
        normal = g.op("RMSNormalization", x, injection.scale[...], epsilon=EPSILON)
        injected = g.times(normal, injection.b[...]) * injection.step_size
    if isinstance(injection, Additive):
        x = g.op("Expand", injection.fixed_state(), g.op("Shape", x))
    for t in np.arange(1, spec.loops + 1) / spec.loops:
        y = g.times(x, injection.of_state[...]) if isinstance(injection, Concat) else x
        y = y * injection.decay if isinstance(injection, Decay) else y
        y = y + injected if injection.injects else y
        for block, weights in zip(segment.blocks, segment.at(t, 1 / spec.loops), strict=True):
            y = _block(g, block, weights, t, y)
        y = g.normalise(segment.loop_norm.at(1.0), y, spec.block.norm) if segment.loop_norm else y
        x = y if size == 1 else x + (y - x) * size
    return g.times(x, injection.c[...]) if isinstance(injection, Decay) else x


def _graph(g: Pass, model: LanguageModel) -> bytes:
    spec, x = model.spec, g.look_up(model.embedding[...], g.tokens)
    x = x * spec.width**0.5 if spec.scaled_embedding else x
    x = g.times(x, model.widen[...]) if spec.factorised_width else x
    x = x + g.op("Gather", model.positions[...], g.positions) if spec.learned_positions else x
    for segment in model.segments.values():
        x = _segment(g, segment, x)
    x = g.normalise(model.final_norm.at(1.0), x, spec.norm) if model.final_norm else x
    x = g.times(x, model.narrow[...]) if spec.factorised_width else x
    return g.finish(g.logits(x, model.output_table), model.vocab_size)


def onnx_files(model: LanguageModel, int8: bool) -> dict[str, bytes]:
    store = Store()
    files = {MODEL_FILE: _graph(Pass(store, False, int8), model)}
    files[DECODE_FILE] = _graph(Pass(store, True, int8), model)
    return files | {DATA_FILE: bytes(store.data)}
