"""The language model: an embedding, then prelude, core and coda, then a head."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..errors import UserError
from ..kernels.decoding import thin_matmul
from ..kernels.dense import matmul
from ..kernels.masks import Start
from ..runtime.sharding import split_batch
from .auxiliary import Aux
from .cache import rows_from
from .context import Activations, Cache, Context
from .depth import FULL, Backprop, Schedule
from .halting_head import HaltingHead
from .loss import target_log_probs
from .norms import norm_group, normalise
from .rules.base import Carry
from .segment import Segment
from .sources import WeightSource
from .sources.generated import GeneratedNorm
from .sources.shared import Shared
from .spec import CODA, CORE, PRELUDE, ModelSpec
from .tensors import Tensor, normal
from .time import Dense

Tokens = Int[Array | np.ndarray, "batch time"]
Features = Float[Array, "batch time features"]
ByLoop = Float[Array, "loops batch time features"]
Logits = Float[Array, "batch time vocabulary"]


class ModelOutput(NamedTuple):
    """What `LanguageModel.forward` returns.

    Attributes:
        features: What the head reads. `model.logits(features)` gives the logits.
        aux: The parts' auxiliary outputs. Add `aux.loss` to your training loss; `aux.scalars()`
            has every loss and metric by name.
        cache: The new decoding cache, if one was given.
        carry: The core's last state, which a later call can start from.
        states: With `save_states`, the core's hidden state after each loop.
    """

    features: Features
    aux: Aux
    cache: Cache
    carry: Carry
    states: ByLoop | None


class LanguageModel(nnx.Module):
    """Maps token ids to next-token logits. `tidxflow.build_model` makes an initialised one."""

    run_config: Any = None  # From `tidxflow.build_model`, for `tidxflow.save`.

    def __init__(self, spec: ModelSpec, vocab_size: int) -> None:
        """Declares the parameters, with shapes only. `with_parameters` gives them values."""
        self.spec = spec
        self.vocab_size = vocab_size
        width = spec.width
        table_width = spec.factorised_width or width

        def table(std: float) -> nnx.Param[jax.Array]:
            return Tensor((vocab_size, table_width), normal(std), "table", (None, "fsdp")).param()

        # A tied table's logits must start small, and so must a table that is scaled up.
        embedding_std = table_width**-0.5 if spec.tied_head or spec.scaled_embedding else 0.3
        self.embedding = table(embedding_std)
        if not spec.tied_head:
            self.head = table(0.3 * width**-0.5)
        if spec.factorised_width:
            self.widen = Tensor((table_width, width), normal(0.3)).param()
            self.narrow = Tensor((width, table_width), normal(0.3 * width**-0.5)).param()
        if spec.learned_positions:
            shape = (spec.max_positions or 0, width)
            self.positions = Tensor(shape, normal(embedding_std / 3)).param()
        if spec.coordinates:
            values = sum(max(axis) + 1 for axis in spec.coordinates)
            self.coordinates = Tensor((values, width), normal(embedding_std)).param()
        if spec.prefix_positions:
            self.prefix = Tensor((spec.prefix_positions, width)).param()
        for segment in spec.segments:
            setattr(self, segment.name, Segment(segment))
        self.final_norm = _final_norm(spec)
        if spec.exit_gate:
            self.exit_gate = Dense(table_width, 1, scale=0.1)
        if spec.halting_head:
            self.halting_head = HaltingHead(width, reads_first_position=spec.prefix_positions > 0)

    def __call__(self, tokens: Tokens) -> Logits:
        """Returns, at each position of [batch, time] token ids, the logits of the next token."""
        return self.logits(self.features(tokens))

    def forward(
        self,
        tokens: Tokens,
        context: Context | None = None,
        cache: Cache = None,
        *,
        schedule: Schedule | None = None,
        gradient: Backprop = FULL,
        carry: Carry | None = None,
        restart: Bool[Array, " batch"] | None = None,
        save_states: bool = False,
    ) -> ModelOutput:
        """The whole forward pass but the head, with everything that it produces.

        Args:
            tokens: Token ids, [batch, time].
            context: By default, that of evaluation. `Context(dropout_key=key)` is for training.
            cache: From `init_cache` or an earlier call, holding `context.start` tokens.
            schedule: The core's loops, if not the model's own fixed number. Outside training that
                is its loop budget, if it has one.
            gradient: Through which of the core's loops to backpropagate.
            carry: The core's first state, from an earlier output. By default the injection's.
            restart: The rows that ignore `carry`, and begin at the injection's first state.
            save_states: Whether to return the core's hidden state after each loop.
        """
        context = context or Context()
        budget = self.spec.loop_budget
        if budget and schedule is None and not context.training:
            schedule = Schedule(budget, budget, period=self.spec.core.loops)
        with self.spec.plan.matmul_precision():
            x, prelude_cache, prelude_aux = self.run_prelude(tokens, context, cache)
            core = self.segments[CORE](
                x,
                None if cache is None else cache[CORE],
                self.segment_context(CORE, context),
                schedule=schedule,
                gradient=gradient,
                carry=carry,
                restart=restart,
                save_states=save_states,
            )
            features, coda_cache, coda_aux = self.run_coda(core.x, context, cache)

        if cache is not None:
            cache = prelude_cache | {CORE: core.cache} | coda_cache
        aux = prelude_aux | core.aux.under(CORE) | coda_aux
        return ModelOutput(features, aux, cache, core.carry, core.states)

    def run_prelude(
        self, tokens: Tokens, context: Context, cache: Cache
    ) -> tuple[Activations, dict[str, Cache], Aux]:
        """From tokens to the core's input. Also the prelude's new cache, by segment name."""
        x = self.embed(tokens, context.start, context.positions)
        x = context.child(0).dropout(x, self.spec.dropout)
        return self._run_if_present(PRELUDE, x, context, cache)

    def run_coda(
        self, x: Activations, context: Context, cache: Cache
    ) -> tuple[Features, dict[str, Cache], Aux]:
        """From the core's output to the features. Also the coda's new cache, by segment name."""
        x, coda_cache, aux = self._run_if_present(CODA, x, context, cache)
        return self.read_out(x), coda_cache, aux

    def _run_if_present(
        self, name: str, x: Activations, context: Context, cache: Cache
    ) -> tuple[Activations, dict[str, Cache], Aux]:
        if name not in self.segments:
            return x, {}, Aux()
        segment_cache = None if cache is None else cache[name]
        output = self.segments[name](x, segment_cache, self.segment_context(name, context))
        return output.x, {name: output.cache}, output.aux.under(name)

    def segment_context(self, name: str, context: Context) -> Context:
        """The context of one segment. Child 0 is the embedding's."""
        return context.child(1 + list(self.segments).index(name))

    @property
    def segments(self) -> dict[str, Segment]:
        """The segments that this model has, in order."""
        return {segment.name: getattr(self, segment.name) for segment in self.spec.segments}

    @property
    def output_table(self) -> Float[Array, "vocabulary features"]:
        """A logit is a row of it times the features."""
        return (self.embedding if self.spec.tied_head else self.head)[...]

    def embed(
        self, tokens: Tokens, start: Start = 0, positions: Tokens | None = None
    ) -> Activations:
        """The embeddings of tokens that begin at `start`, or that lie at `positions`."""
        length = tokens.shape[1]
        if self.spec.max_positions and length > self.spec.max_positions:
            raise UserError(f"This model reads at most {self.spec.max_positions} tokens at once.")
        x = jnp.asarray(self.embedding[...])[tokens]
        if self.spec.scaled_embedding:
            x *= self.spec.width**0.5
        if self.spec.factorised_width:
            with self.spec.plan.matmul_precision():
                x = x @ self.widen[...]
        if self.spec.learned_positions:
            table = jnp.asarray(self.positions[...])
            x += rows_from(table, start, length) if positions is None else table[positions]
        if self.spec.coordinates:
            x += rows_from(self._coordinate_vectors(length), start, length)
        if self.spec.prefix_positions:
            prefix = jnp.broadcast_to(self.prefix[...], (len(x), *self.prefix.shape))
            x = jnp.concatenate([prefix, x], 1)
        return split_batch(x)

    def _coordinate_vectors(self, length: int) -> Float[Array, "positions width"]:
        """For each position, the sum of one learned vector from each axis."""
        coordinates = np.array(self.spec.coordinates)
        count = coordinates.shape[1]
        if length > count or (self.spec.bidirectional and length < count):
            raise UserError(f"This model has coordinates for {count} tokens, not {length}.")
        sizes = coordinates.max(1) + 1
        first_rows = np.cumsum(sizes) - sizes  # The axes share one table.
        return jnp.asarray(self.coordinates[...])[first_rows[:, None] + coordinates].sum(0)

    def read_out(self, x: Activations) -> Features:
        """The final norm, and the narrowing of a factorised head, at the tokens' positions."""
        x = x[:, self.spec.prefix_positions :]
        if self.final_norm:
            x = normalise(self.final_norm.at(1.0), x, self.spec.norm)
        if self.spec.factorised_width:
            x = x @ self.narrow[...]
        return x.astype(self.spec.plan.dtype)

    def logits(self, features: Features, is_decoding: bool = False) -> Logits:
        """Applies the head. The logits are float32. Decoding has a faster form for few tokens."""
        with self.spec.plan.matmul_precision():
            if is_decoding:
                scores = thin_matmul(features, self.output_table, jnp.dtype("float32"))
            else:
                scores = matmul(features, self.output_table.T, jnp.dtype("float32"))
        return _stablemax_logits(scores) if self.spec.stablemax else scores

    def target_log_probs(self, features: Features, targets: Tokens) -> tuple[jax.Array, jax.Array]:
        """Each target's log-probability, and whether it is the most likely token."""
        if not self.spec.stablemax:
            return target_log_probs(features, self.output_table, targets)
        log_probs = jax.nn.log_softmax(self.logits(features))
        of_targets = jnp.take_along_axis(log_probs, targets[..., None], -1)[..., 0]
        return of_targets, of_targets >= log_probs.max(-1)

    def require_causal(self, use: str) -> None:
        """Refuses a `use` of a bidirectional model that takes its outputs for next tokens."""
        if self.spec.bidirectional:
            raise UserError(
                f"{use} needs a model of the next token, and this one is bidirectional. Use "
                "`solve` for its answers, or `eval` for its accuracy."
            )

    def features(self, tokens: Tokens, context: Context | None = None) -> Features:
        """What the head reads."""
        return self.forward(tokens, context).features

    def read_loop(
        self, state: Activations, context: Context, cache: Cache = None
    ) -> tuple[Features, dict[str, Cache]]:
        """The features if the core stopped at the hidden `state`, and the coda's new cache."""
        with self.spec.plan.matmul_precision():
            x = self.segments[CORE].injection.finish(state)
            features, coda_cache, _ = self.run_coda(x, context, cache)
        return features, coda_cache

    def by_loop(self, tokens: Tokens) -> tuple[ByLoop, ByLoop]:
        """The core's hidden state after each loop, and the features that each would give."""
        states = self.forward(tokens, save_states=True).states
        assert states is not None
        return states, lax.map(lambda state: self.read_loop(state, Context())[0], states)

    def exit_logits(self, features: jax.Array) -> jax.Array:
        """The exit gate's logit for stopping at this loop, given that the token has reached it."""
        return self.exit_gate(features.astype(jnp.float32))[..., 0]

    def halting_logit(self, state: Activations) -> Float[Array, " batch"]:
        """The logit that a row's whole answer is right, if the core stops at the hidden `state`."""
        with self.spec.plan.matmul_precision():
            return self.halting_head(state)

    def init_cache(self, batch: int, length: int) -> Cache:
        """An empty decoding cache for up to `length` tokens, or None if this model has none."""
        if self.spec.bidirectional or self.spec.loop_budget:
            return None
        caches = {name: part.init_cache(batch, length) for name, part in self.segments.items()}
        return None if any(cache is None for cache in caches.values()) else caches

    def decode(self, tokens: Tokens, cache: Cache, start: Start) -> tuple[Logits, Cache]:
        """The logits of tokens that follow the `start` tokens in `cache`, and the new cache.

        `start` is one position for the whole batch, or an array with one for each row.
        """
        output = self.forward(tokens, Context(start), cache)
        return self.logits(output.features, is_decoding=True), output.cache

    def training_flops(
        self, batch: int, length: int, loops: int | None = None, gradient: Backprop = FULL
    ) -> int:
        """The FLOPs of a forward and backward pass, with `loops` loops of the core if given."""
        ends = [segment for name, segment in self.segments.items() if name != CORE]
        positions = self.spec.prefix_positions + length
        flops = sum(segment.training_flops(batch, positions) for segment in ends)
        flops += self.segments[CORE].training_flops(batch, positions, loops, gradient)
        return flops + self.head_flops(batch, length)

    def inference_flops(self, length: int) -> int:
        """The forward FLOPs for each token of a window, without those of making the weights."""
        positions = self.spec.prefix_positions + length

        def forward_flops(batch: int) -> int:
            flops = self.head_flops(batch, length) // 3
            for name, segment in self.segments.items():
                loops = self.spec.loop_budget if name == CORE else None
                flops += segment.forward_flops(batch, positions, loops)
            return flops

        return (forward_flops(2) - forward_flops(1)) // length

    def head_flops(self, batch: int, length: int) -> int:
        """The heads' FLOPs, forward and backward, with those of a factorised embedding."""
        outputs = self.vocab_size
        if self.spec.factorised_width:
            outputs += 2 * self.spec.width
        flops = 6 * batch * length * self.embedding.shape[1] * outputs
        if self.spec.halting_head:
            flops += 3 * batch * self.halting_head.flops(length)
        return flops


def _stablemax_logits(scores: jax.Array) -> jax.Array:
    """log s(v), where s(v) is 1 + v from 0 up and 1 / (1 - v) below (Prieto et al. 2025)."""
    sign = jnp.where(scores >= 0, 1.0, -1.0)  # Not `jnp.sign`, which would zero the slope at 0.
    return sign * jnp.log1p(sign * scores)


def _final_norm(spec: ModelSpec) -> WeightSource | None:
    last = spec.segments[-1]
    if last.loop_norm or last.block.post_norm_only:  # The norm that ends it is the final one.
        return None
    if spec.norm.generated_from:
        return GeneratedNorm(spec.width, spec.norm.generated_from)
    return Shared(norm_group(spec.norm))
