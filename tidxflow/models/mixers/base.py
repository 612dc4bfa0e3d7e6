"""What every mixer is given and must provide."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ... import kernels
from ...kernels.linear import Numbers
from ...parts import Part, PartConfig, Registry
from ...sharding import per_device
from ..context import Activations, Cache, Context
from ..tensors import Group, Tensor, Weights, matrix

Product = tuple[np.ndarray, np.ndarray]  # Two stacks of matrices, by head.


@dataclass(frozen=True)
class Mixer(Part):
    """A causal map from activations to activations, which holds no weights itself.

    A subclass needs `groups` and `__call__`. It should also give `init_cache`: without one,
    generation runs the whole prefix again for each token.
    """

    class Options(Part.Options):
        width: int
        backend: str

    config: PartConfig
    applies_rotary: ClassVar[bool] = False
    splits_by_head: ClassVar[bool] = False  # So `mesh.tensor` must divide `model.heads`.
    cuts_at_examples: ClassVar[bool] = False  # It heeds `context.positions`, as `data.pack` needs.

    def groups(self) -> dict[str, Group]:
        """Declares the tensors that `__call__` needs."""
        raise NotImplementedError

    def __call__(
        self, weights: Weights, x: Activations, cache: Cache, context: Context
    ) -> tuple[Activations, Cache]:
        """Returns the output and the new cache. `cache` is None except in decoding."""
        raise NotImplementedError

    def init_cache(self, batch: int, length: int, dtype: jnp.dtype) -> Cache:
        """The state before the first token: any tree of arrays, or None if there is no cache."""
        return None

    def flops(self, length: int) -> int:
        """Forward FLOPs per token, in a window of `length` tokens."""
        return 2 * sum(t.size for group in self.groups().values() for t in group.matrices.values())

    def stored_scores(self, length: int, dtype: jnp.dtype) -> int:
        """Values per token that it keeps for the backward pass, and that grow with `length`."""
        return 0

    def circuits(self, weights: Weights) -> dict[str, Product]:
        """The products of its matrices whose spectra `analyze` shows."""
        return {}

    def output_matrix(self, inputs: int) -> Tensor:
        """The map back to the residual stream, small enough that depth does not blow it up."""
        tensor = matrix(inputs, self.config.width, 0.5 / math.sqrt(2), last=True)
        return dataclasses.replace(tensor, is_update=True)

    def scan(
        self, a: Numbers, b: Numbers, initial: Numbers | None, context: Context | None = None
    ) -> tuple[Numbers, Numbers]:
        """`kernels.scan`, on each device's own rows and channels. A new example forgets all."""
        if context and (positions := context.positions) is not None:
            a = jax.tree.map(lambda x: jnp.where(positions[..., None] == 0, 0, x), a)
        if initial is None:
            initial = jax.tree.map(lambda x: jnp.zeros(x[:, 0].shape), b)
        decay = "c" if jax.tree.leaves(a)[0].ndim == 1 else "btc"

        def kernel(*args: Numbers) -> tuple[Numbers, Numbers]:
            return kernels.scan(*args, backend=self.config.backend)

        return per_device(kernel, (decay, "btc", "bc"), ("btc", "bc"), a, b, initial)


MIXERS = Registry(Mixer, __package__, "the mixer {}")
