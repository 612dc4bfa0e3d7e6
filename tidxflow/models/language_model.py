"""The language model: an embedding, the segments, and a head."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from ..errors import UserError
from ..kernels.dense import product
from ..sharding import split_batch
from .context import Activations, Cache, Context, Loops
from .norms import norm_group, normalise
from .segment import Segment
from .sources import WeightSource
from .sources.generated import GeneratedNorm
from .sources.shared import Shared
from .spec import ModelSpec
from .tensors import Tensor, normal
from .time import Dense

Tokens = Int[Array | np.ndarray, "batch time"]
Features = Float[Array, "batch time features"]
ByLoop = Float[Array, "loops batch time features"]
Logits = Float[Array, "batch time vocabulary"]


class LanguageModel(nnx.Module):
    """Maps tokens to next-token logits. A new one has shapes only: see `with_parameters`."""

    def __init__(self, spec: ModelSpec, vocab_size: int) -> None:
        self.spec, self.vocab_size = spec, vocab_size
        width, narrow = spec.width, spec.factorised_width or spec.width

        def table(std: float) -> nnx.Param[jax.Array]:
            return Tensor((vocab_size, narrow), normal(std), "table", (None, "fsdp")).param()

        std = narrow**-0.5 if spec.tied_head else 0.3  # A tied table's logits must start small.
        self.embedding = table(std)
        if not spec.tied_head:
            self.head = table(0.3 * width**-0.5)
        if spec.factorised_width:
            self.widen = Tensor((narrow, width), normal(0.3)).param()
            self.narrow = Tensor((width, narrow), normal(0.3 * width**-0.5)).param()
        if spec.learned_positions:
            self.positions = Tensor((spec.max_positions or 0, width), normal(std / 3)).param()
        for segment in spec.segments:
            setattr(self, segment.name, Segment(segment))
        features = spec.norm.generated_from
        final = GeneratedNorm(width, features) if features else Shared(norm_group(spec.norm))
        # A norm that ends the last loop is the final one.
        self.final_norm: WeightSource | None = None if spec.segments[-1].loop_norm else final
        if spec.exit_gate:
            self.exit_gate = Dense(narrow, 1, scale=0.1)

    @property
    def segments(self) -> dict[str, Segment]:
        return {segment.name: getattr(self, segment.name) for segment in self.spec.segments}

    @property
    def output_table(self) -> Float[Array, "vocabulary features"]:
        """A logit is a row of it times the features."""
        return (self.embedding if self.spec.tied_head else self.head)[...]

    def embed(
        self, tokens: Tokens, start: jax.Array | int = 0, positions: Tokens | None = None
    ) -> Activations:
        if self.spec.max_positions and tokens.shape[1] > self.spec.max_positions:
            raise UserError(f"This model reads at most {self.spec.max_positions} tokens at once.")
        x = jnp.asarray(self.embedding[...])[tokens]
        if self.spec.scaled_embedding:
            x *= self.spec.width**0.5
        if self.spec.factorised_width:
            with self.spec.precision.products():
                x = x @ self.widen[...]
        if self.spec.learned_positions and positions is not None:
            x += jnp.asarray(self.positions[...])[positions]
        elif self.spec.learned_positions:
            x += lax.dynamic_slice_in_dim(self.positions[...], start, tokens.shape[1])
        return split_batch(x)

    def read_out(self, x: Activations) -> Features:
        if self.final_norm:
            x = normalise(self.final_norm.at(1.0), x, self.spec.norm)
        if self.spec.factorised_width:
            x = x @ self.narrow[...]
        return x.astype(self.spec.precision.dtype)

    def transform(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Features, Cache]:
        """From embeddings to the features that the output table reads, and the new cache."""
        x = context.child(0).dropout(x, self.spec.dropout)
        with self.spec.precision.products():
            x, caches = self.through(list(self.segments), x, cache, context)
            return self.read_out(x), cache and caches

    def through(
        self, names: list[str], x: Activations, cache: Cache, context: Context
    ) -> tuple[Activations, dict[str, Cache]]:
        """Runs those of the named segments that this model has."""
        caches = {}
        for i, (name, segment) in enumerate(self.segments.items()):
            if name not in names:
                continue
            own = context.child(i + 1)
            if name != "core":
                own.loops, own.keeps_states = None, False
            x, caches[name] = segment(x, cache and cache[name], own)
            context.aux.update({f"{name}/{key}": value for key, value in own.aux.items()})
        return x, caches

    def read_loop(
        self, state: Activations, cache: Cache, context: Context
    ) -> tuple[Features, dict[str, Cache]]:
        """The features if the core stopped at `state`, and the coda's cache."""
        with self.spec.precision.products():
            x = self.segments["core"].injection.finish(state)
            x, caches = self.through(["exit"], x, cache, context)
            return self.read_out(x), caches

    def by_loop(self, tokens: Tokens, context: Context) -> tuple[ByLoop, ByLoop]:
        """The core's state after each loop, and the features that it would give."""
        context.keeps_states = True
        self.features(tokens, context)
        states, context.keeps_states = context.aux.pop("core/states"), False
        return states, lax.map(lambda x: self.read_loop(x, None, context.child(0))[0], states)

    def exit_logits(self, features: jax.Array) -> jax.Array:
        """Of the chance that a token stops at this loop, if it has come so far."""
        return self.exit_gate(features.astype(jnp.float32))[..., 0]

    def features(self, tokens: Tokens, context: Context | None = None) -> Features:
        context = context or Context()
        return self.transform(self.embed(tokens, 0, context.positions), context)[0]

    def logits(self, features: Features) -> Logits:
        with self.spec.precision.products():
            return product(features, self.output_table.T, jnp.dtype("float32"))

    def __call__(self, tokens: Tokens) -> Logits:
        """Returns, at each position, the logits of the next token."""
        return self.logits(self.features(tokens))

    def init_cache(self, batch: int, length: int) -> Cache:
        """The decoding state for up to `length` tokens, or None if this model has none."""
        caches = {name: part.init_cache(batch, length) for name, part in self.segments.items()}
        return None if any(cache is None for cache in caches.values()) else caches

    def decode(self, tokens: Tokens, cache: Cache, start: jax.Array | int) -> tuple[Logits, Cache]:
        """Logits for tokens that follow the `start` tokens in `cache`, and the new cache."""
        features, cache = self.transform(self.embed(tokens, start), Context(start), cache)
        return self.logits(features), cache

    def training_flops(self, batch: int, length: int, loops: Loops | None = None) -> int:
        """Of a forward and backward pass: every block application, and attention in full."""
        flops = {
            name: part.training_flops(batch, length, loops if name == "core" else None)
            for name, part in self.segments.items()
        }
        return sum(flops.values()) + self.head_flops(batch, length)

    def head_flops(self, batch: int, length: int) -> int:
        factors = 2 * self.spec.width * bool(self.spec.factorised_width)
        return 6 * batch * length * self.embedding.shape[1] * (self.vocab_size + factors)
