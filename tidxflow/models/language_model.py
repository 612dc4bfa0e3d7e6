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
from .context import Activations, Cache, Context
from .norms import norm_group, scale_and_shift, standardise
from .segment import Segment
from .sources import WeightSource
from .sources.generated import GeneratedNorm
from .sources.shared import Shared
from .spec import ModelSpec
from .tensors import Tensor, normal

Tokens = Int[Array | np.ndarray, "batch time"]
Features = Float[Array, "batch time features"]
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
        self.final_norm: WeightSource = (
            GeneratedNorm(width, features) if features else Shared(norm_group(spec.norm))
        )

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
        if self.spec.factorised_width:
            with self.spec.precision.products():
                x = x @ self.widen[...]
        if self.spec.learned_positions and positions is not None:
            x += jnp.asarray(self.positions[...])[positions]
        elif self.spec.learned_positions:
            x += lax.dynamic_slice_in_dim(self.positions[...], start, tokens.shape[1])
        return split_batch(x)

    def read_out(self, x: Activations) -> Features:
        x = scale_and_shift(self.final_norm.at(1.0), standardise(x, self.spec.norm))
        if self.spec.factorised_width:
            x = x @ self.narrow[...]
        return x.astype(self.spec.precision.dtype)

    def transform(
        self, x: Activations, context: Context, cache: Cache = None
    ) -> tuple[Features, Cache]:
        """From embeddings to the features that the output table reads, and the new cache."""
        x, caches = context.child(0).dropout(x, self.spec.dropout), {}
        with self.spec.precision.products():
            for i, (name, segment) in enumerate(self.segments.items()):
                own = context.child(i + 1)
                x, caches[name] = segment(x, cache and cache[name], own)
                context.aux.update({f"{name}/{key}": value for key, value in own.aux.items()})
            return self.read_out(x), cache and caches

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

    def training_flops(self, batch: int, length: int) -> int:
        """Of a forward and backward pass: every block application, and attention in full."""
        factors = 2 * self.spec.width * bool(self.spec.factorised_width)
        head = self.embedding.shape[1] * (self.vocab_size + factors)
        segments = sum(part.training_flops(batch, length) for part in self.segments.values())
        return segments + 6 * batch * length * head
