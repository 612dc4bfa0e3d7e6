"""Sizes a control to have the parameters, exported bytes or training FLOPs of another variant."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..aliases import Settings
from ..config import Config, at_loops, build_model
from ..config.rules import unused_keys
from ..data import prepare
from ..data.tokenization.builtin import Bytes
from ..errors import UserError
from ..inference.compression import stored_bytes
from ..models import LanguageModel, count_parameters, declared
from ..training.run_loops import RunLoops
from ..training.teacher import open_teacher
from .rows import TOLERANCE, training_tokens
from .variant import Variant

_Size = Callable[[LanguageModel], int]
_MAX_GAP = 512  # Between two consecutive valid values of a size.


def _exported_bytes(model: LanguageModel, quantize: str | None) -> int:
    return stored_bytes(declared(model), quantize)


SIZES: dict[str, _Size] = {
    "parameters": count_parameters,
    "bytes": functools.partial(_exported_bytes, quantize=None),
    "int8_bytes": functools.partial(_exported_bytes, quantize="int8"),
    "int4_bytes": functools.partial(_exported_bytes, quantize="int4"),
}
# By the cost to match.
ADJUSTED_KEY = dict.fromkeys(SIZES, "model.width") | {"flops": "train.steps"}


class _Candidate(NamedTuple):
    size: int
    settings: Settings


def _model(config: Config) -> LanguageModel:
    data = config.data
    is_bytes = data.tokenizer == Bytes.kind and not data.is_task
    tokenizer = Bytes() if is_bytes else prepare(data).tokenizer  # Bytes need no corpus.
    return build_model(config.model, tokenizer.vocab_size)


def _training_flops(config: Config) -> int:
    teacher = open_teacher(config)
    per_step = RunLoops(config).flops_per_step(_model(config), teacher.model if teacher else None)
    return per_step * config.train.steps


@functools.cache
def sizes(config: Config) -> dict[str, int]:
    """Returns the scaling law's inputs. A core with weights for each loop counts as run once."""
    model = build_model(config.model, 1)
    counts = {name: count_parameters(segment) for name, segment in model.segments.items()}
    loops = model.segments["core"].spec.loops
    try:
        at_loops(config.model, loops + 1)
        looped = counts.pop("core")
    except UserError:  # Its loop count is fixed by its weights.
        looped = 0
        loops = 1
    tokens = training_tokens(config)
    return {"once": sum(counts.values()), "looped": looped, "loops": loops, "tokens": tokens}


def _bracket(
    variant: Variant, size_of: _Size, target: int, settings_for: Callable[[int], Settings]
) -> list[_Candidate]:
    """Returns the models just below and just above the `target` size, the nearer first.

    The model of `settings_for(n)` must grow with n. It need not be valid for every n.
    """

    def first_valid(start: int) -> _Candidate | None:
        for n in range(start, start + _MAX_GAP):
            try:
                config = variant.config(settings_for(n))
            except UserError:  # Such as a width that the heads do not divide.
                continue
            return _Candidate(size_of(_model(config)), settings_for(n))
        return None

    def is_too_small(n: int) -> bool:
        candidate = first_valid(n)
        return candidate is not None and candidate.size < target

    low = 0
    high = 1
    while is_too_small(high):
        low = high
        high *= 2
    while high - low > 1:
        middle = (low + high) // 2
        if is_too_small(middle):
            low = middle
        else:
            high = middle
    candidates = filter(None, [first_valid(max(low, 1)), first_valid(high)])
    return sorted(candidates, key=lambda candidate: abs(candidate.size - target))


def _refine(variant: Variant, size_of: _Size, target: int, settings: Settings) -> list[_Candidate]:
    """Widths go in steps of the head count, so the MLP or the SSM makes up the rest."""
    unused = unused_keys(variant.config(settings))
    width = settings["model.width"]
    if "model.mlp_ratio" not in unused:
        return _bracket(
            variant, size_of, target, lambda n: settings | {"model.mlp_ratio": n / width}
        )
    if "model.ssm_state" not in unused:
        return _bracket(variant, size_of, target, lambda n: settings | {"model.ssm_state": n})
    return []


def _is_near(value: int, target: int) -> bool:
    return abs(value / target - 1) <= TOLERANCE


def _check_near(variant: Variant, other: Variant, cost: str, value: int, target: int) -> None:
    if not _is_near(value, target):
        raise UserError(
            f"Variant {variant.name!r} cannot come within {TOLERANCE:.0%} of the {target:,} {cost} "
            f"of {other.name!r}: the nearest is {value:,}. Change its other settings."
        )


def _equal_size(variant: Variant, other: Variant, cost: str) -> Settings:
    size_of = SIZES[cost]
    target = size_of(_model(other.config({})))
    by_width = _bracket(variant, size_of, target, lambda n: {"model.width": n})
    candidates = list(by_width)
    for start in by_width:
        if not any(_is_near(candidate.size, target) for candidate in candidates):
            candidates += _refine(variant, size_of, target, start.settings)
    nearest = min(candidates, key=lambda candidate: abs(candidate.size - target))
    _check_near(variant, other, cost, nearest.size, target)
    return nearest.settings


def _equal_flops(variant: Variant, other: Variant) -> Settings:
    target = _training_flops(other.config({}))
    config = variant.config({})
    for _ in range(2):  # The mean of sampled loop counts moves a little with the steps.
        steps = max(round(config.train.steps * target / _training_flops(config)), 1)
        config = variant.config({"train.steps": steps})
    _check_near(variant, other, "FLOPs", _training_flops(config), target)
    return {"train.steps": steps}


def matched(variant: Variant, other: Variant, costs: Sequence[str]) -> Variant:
    """Returns `variant`, resized to equal `other` in one of `SIZES`, in "flops", or in both."""
    for side in (variant, other):
        if side.config({}).train.init_from:
            raise UserError(f'{side.name!r} has the size of its source, so "match" cannot use it.')
    for cost in SIZES.keys() & costs:
        variant = variant.with_matched(_equal_size(variant, other, cost))
    if "flops" in costs:
        variant = variant.with_matched(_equal_flops(variant, other))
    return variant
