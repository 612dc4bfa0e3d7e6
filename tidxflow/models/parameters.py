"""A model's parameters as one flat dictionary, which is how they are trained and stored."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from flax import nnx

from ..aliases import Tree
from .tensors import Tensor

Params = dict[str, Tree]
Model = TypeVar("Model", bound=nnx.Module)


def _name(path: tuple[Any, ...]) -> str:
    """The stored name. A depth rule's parameters are named as its segment's own."""
    return ".".join(str(key) for i, key in enumerate(path) if (i, key) != (1, "rule"))


def declared(model: nnx.Module) -> dict[str, Tensor]:
    return {_name(path): v.tensor for path, v in nnx.to_flat_state(nnx.state(model))}


def parameters(model: nnx.Module) -> Params:
    return {_name(path): v.get_value() for path, v in nnx.to_flat_state(nnx.state(model))}


def count_parameters(model: nnx.Module) -> int:
    return sum(tensor.size for tensor in declared(model).values())


def with_parameters(model: Model, params: Mapping[str, Any]) -> Model:
    """Returns a copy of `model` that holds `params`."""
    graph, state = nnx.split(model)
    return nnx.merge(graph, nnx.map_state(lambda path, v: v.replace(params[_name(path)]), state))


def initial_values(model: nnx.Module, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    """Draws on the host, by name: the same on every mesh, whatever other tensors there are."""
    for name, tensor in declared(model).items():
        rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
        yield name, np.array(tensor.init(rng, tensor.shape), np.float32)
