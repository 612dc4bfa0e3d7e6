"""Fits the weights of one model to the layers of another that has as many."""

from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from ..data import Batch
from ..errors import UserError
from ..models import (
    Context,
    LanguageModel,
    Params,
    WeightSource,
    declared,
    initial_values,
    parameters,
    unroll,
    with_parameters,
)
from ..models.block import Sublayer, SublayerWeights
from ..models.fitting import Targets

Grams = dict[str, dict[str, np.ndarray]]  # Of one layer, by slot and matrix.


def input_grams(model: LanguageModel, batches: Iterable[Batch]) -> list[Grams]:
    """For each layer in order, XᵀX of each matrix's inputs X."""

    def of_batch(params: Params, batch: Batch) -> Params:
        is_text = jnp.cumsum(batch.scored[:, ::-1], 1)[:, ::-1] > 0  # Padding follows it.
        context = Context(positions=batch.positions, recorded=is_text)
        with_parameters(model, params).features(batch.inputs, context)
        return {key: value for key, value in context.aux.items() if "/gram/" in key}

    @jax.jit(donate_argnums=0)
    def add(total: Params, params: Params, batch: Batch) -> Params:
        return {key: total.get(key, 0) + value for key, value in of_batch(params, batch).items()}

    total: Params = {}
    for batch in tqdm(batches, "calibrating", leave=False, delay=2, disable=None):
        total = jax.block_until_ready(add(total, parameters(model), batch))
    total = jax.device_get(total)

    def of_slot(prefix: str, loop: int) -> dict[str, np.ndarray]:
        own = {key.removeprefix(prefix): x for key, x in total.items() if key.startswith(prefix)}
        return {name: x[loop] for names, x in own.items() for name in names.split("+")}

    return [
        {slot: of_slot(f"{name}/{f'{i + 1}/' * bool(i)}{slot}/gram/", loop) for slot in block.slots}
        for name, segment in model.segments.items()
        for loop in range(segment.spec.loops)
        for i, block in enumerate(segment.blocks)
    ]


def _sublayers(model: LanguageModel) -> Iterator[tuple[str, str, Sublayer, slice, np.ndarray]]:
    """Each one's name and slot, the layers that it serves, and their times."""
    first = 0
    for name, segment in model.segments.items():
        spec = segment.spec
        for i, (block_name, block) in enumerate(
            zip(segment.block_names, segment.blocks, strict=True)
        ):
            served = slice(first + i, first + spec.blocks * spec.loops, spec.blocks)
            for slot, part in block.sublayers.items():
                times = np.arange(1, spec.loops + 1) / spec.loops
                yield f"{name}.{block_name}.{slot}", slot, part, served, times
        first += spec.blocks * spec.loops


def _targets(
    group: str, source: WeightSource, layers: list[SublayerWeights]
) -> dict[str, np.ndarray]:
    shapes = source.at(1.0)
    found: list[Params] = [
        {"norm": own.norm, "post_norm": own.post_norm, "conv": {"conv": own.conv}}.get(group)
        or own.mixer
        for own in layers
    ]
    if group.endswith("norm") and any(np.any(own[k]) for own in found for k in own.keys() - shapes):
        raise UserError("The source's norms shift with t, and the new model's cannot.")
    return {
        k: np.stack([own.get(k, np.zeros(x.shape, "f4")) for own in found])
        for k, x in shapes.items()
    }


def tie(
    source: LanguageModel, model: LanguageModel, grams: list[Grams] | None, seed: int
) -> Params:
    """Parameters for `model`. Those outside its blocks are the source's own."""
    old, layers = parameters(source), [layer.weights for layer in unroll(source)]
    kept = {n: old[n] for n, t in declared(model).items() if n in old and old[n].shape == t.shape}
    model = with_parameters(model, dict(initial_values(model, seed)) | kept)
    for name, slot, part, served, times in _sublayers(model):
        for group, own in part.sources.items():
            tensors = _targets(group, own, [layer[slot] for layer in layers[served]])
            seen = [layer[slot] for layer in grams[served]] if grams else [{}]
            by_matrix = {key: [x[key] for x in seen] for key in tensors if key in seen[0]}
            try:
                own.fit(Targets(times, tensors, by_matrix))
            except NotImplementedError:  # A mixer's own source can still be carried over whole.
                if not all(f"{name}.sources.{group}.{key}" in kept for key in declared(own)):
                    raise UserError(
                        f"convert cannot fit the {group} weights of {type(own).__name__}. It makes "
                        "model.sharing=shared, low_rank, gated or basis."
                    ) from None
    return parameters(model)
