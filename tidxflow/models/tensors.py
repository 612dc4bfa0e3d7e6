"""How a mixer declares the tensors that it needs, and how they become parameters."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..kernels.dense import product

Shape = tuple[int, ...]
Init = Callable[[np.random.Generator, Shape], np.ndarray]
Weights = dict[str, jax.Array]


def normal(std: float) -> Init:
    return lambda rng, shape: std * rng.standard_normal(shape, np.float32)


def constant(value: float | np.ndarray) -> Init:
    return lambda _, shape: np.broadcast_to(np.float32(value), shape)


@dataclass(frozen=True)
class Tensor:
    """A tensor's shape and how it starts.

    Attributes:
        shape: For a matrix, (inputs, outputs).
        init: Draws the first values, given a NumPy generator and a shape that may have extra
            leading axes.
        role: Sharing schemes, Muon and weight decay act on a "matrix". The others are "factor"
            (of a low-rank term), "generator" (of a matrix), "bias", "table" (a row per token)
            and "other".
        axes: The mesh axes that may split the last dimensions.
        is_update: Whether it writes to the residual stream, and so starts smaller when deeper.
    """

    shape: Shape
    # Not compared: two builds of a model make different functions, and must be one pytree.
    init: Init = field(default=constant(0.0), compare=False)
    role: str = "other"
    axes: tuple[str | None, ...] = ()
    is_update: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def stacked(self, count: int) -> "Tensor":
        """`count` independent copies, along a new first axis."""
        return dataclasses.replace(self, shape=(count, *self.shape))

    def param(self) -> nnx.Param[jax.Array]:
        """A parameter with no values yet, so that building a model of any size costs nothing."""
        return nnx.Param(jax.ShapeDtypeStruct(self.shape, jnp.float32), tensor=self)  # type: ignore[arg-type]


def matrix(inputs: int, outputs: int, scale: float = 1.0, *, last: bool = False) -> Tensor:
    """A linear map. A mixer's `last` one is split by rows, so tensor parallelism sums once."""
    axes = ("tensor", "fsdp") if last else ("fsdp", "tensor")
    return Tensor((inputs, outputs), normal(scale / math.sqrt(inputs)), "matrix", axes)


@dataclass(frozen=True)
class Group:
    """Tensors that share one gate and one time network, such as Q, K and V.

    Attributes:
        tensors: By name. Names must be unique within a mixer.
        gate: Which side of the matrices a gate scales: "inputs" or "outputs".
        source: A weight source that the group brings itself, whatever `model.sharing` says.
        joined: Whether the matrices read one input, so that `linears` may apply them as one.
    """

    tensors: dict[str, Tensor]
    gate: str = "inputs"
    source: type | None = None
    joined: bool = False

    @property
    def matrices(self) -> dict[str, Tensor]:
        return {name: t for name, t in self.tensors.items() if t.role == "matrix"}

    def for_updates(self, count: int) -> "Group":
        """With its maps to the residual stream scaled for a sum of `count` updates."""

        def scaled(t: Tensor) -> Tensor:
            return dataclasses.replace(t, init=lambda *args: t.init(*args) / math.sqrt(count))

        tensors = {name: scaled(t) if t.is_update else t for name, t in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors)


def with_biases(matrices: dict[str, Tensor], wanted: bool) -> dict[str, Tensor]:
    biases = {f"{name}_bias": Tensor(t.shape[-1:], role="bias") for name, t in matrices.items()}
    return matrices | biases if wanted else matrices


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    """Applies the matrix `name`, and its bias if it has one, in the type of `x`."""
    return linears(weights, [name], x)[0]


def joined_name(names: Sequence[str]) -> str:
    return "+".join(names)


class Recorded(Weights):
    """Weights for which `linears` puts each input's Gram matrix in `aux`, as "gram/NAMES"."""

    def __init__(self, weights: Weights, tokens: jax.Array, aux: dict[str, jax.Array]) -> None:
        super().__init__(weights)
        self._tokens, self._aux = tokens, aux

    def record(self, names: Sequence[str], x: jax.Array) -> None:
        if x.shape[:-1] == self._tokens.shape:
            rows = (x * self._tokens[..., None]).reshape(-1, x.shape[-1]).astype(jnp.float32)
            self._aux[f"gram/{joined_name(names)}"] = rows.T @ rows


def linears(weights: Weights, names: Sequence[str], x: jax.Array) -> list[jax.Array]:
    """`linear` for matrices that read the same input: one product, if they come joined."""
    if isinstance(weights, Recorded):
        weights.record(names, x)
    if len(names) > 1 and joined_name(names) in weights:
        ends = np.cumsum([weights[name].shape[1] for name in names[:-1]])
        outputs = jnp.split(product(x, weights[joined_name(names)]), ends, -1)
    else:
        outputs = [product(x, weights[name]) for name in names]
    biases = [weights.get(f"{name}_bias") for name in names]
    return [y if b is None else y + b.astype(y.dtype) for y, b in zip(outputs, biases, strict=True)]


def params(tensors: dict[str, Tensor]) -> nnx.Dict:
    return nnx.Dict({name: tensor.param() for name, tensor in tensors.items()})


def values(stored: nnx.Dict) -> Weights:
    return {name: param[...] for name, param in stored.items()}


def assign(stored: nnx.Dict, new: Mapping[str, jax.Array | np.ndarray]) -> None:
    for name, value in new.items():
        stored[name].set_value(jnp.asarray(value, jnp.float32))
