"""One training step, as a pure function."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from clu.metrics import Average
from jax import lax
from jax.sharding import PartitionSpec as P

from ..aliases import Tree
from ..data import Batch
from ..models import Context, LanguageModel, Params, declared, with_parameters
from ..models.context import Shard
from ..optimizers import Optimizer, OptimizerState
from ..parts.registry import is_ours
from ..runtime.sharding import BATCH, batch_shards
from .carry import CarriedRows, Halting, Progress, Start, begin_step
from .objectives import NO_INPUTS, LateLooping, Objective, StepInputs
from .quantization_noise import with_quantization_noise

Metrics = dict[str, jax.Array]
OPTIMIZER_SCOPE = "optimizer"  # Names the update's operations, for profiles and for `plan`.
_NOISE_STREAM = 2**31 - 2  # Folded into a step's key, apart from microbatches and halting.


class State(NamedTuple):
    """All that a run needs besides its step: batches and dropout follow from seed and step."""

    params: Params
    optimizer: OptimizerState
    carry: CarriedRows | None = None


class Rows(NamedTuple):
    """All of a step's inputs that have a row for each of the batch's, and are split with it."""

    batch: Batch
    start: Start | None


class Gradients(NamedTuple):
    """The gradients and metrics of some rows of a batch. Adding two gives those of both."""

    by_name: Params
    metrics: dict[str, Average]


def _sums_locally(model: LanguageModel, microbatches: int, fsdp: int) -> bool:
    """Whether each device should sum its own rows' gradients before any exchange.

    Left alone, the compiler reduces a shared matrix's gradient once a layer, and every gradient
    once a microbatch. With `mesh.fsdp`, a device may have no room for all of an unshared model's.
    The solver of a fixed point couples the rows of a batch, and a user's part may.
    """
    core = model.spec.core
    is_ours_alone = all(is_ours(choice.part) for choice in core.parts)
    would_repeat = core.block.source.part.ties_matrices or (microbatches > 1 and fsdp == 1)
    return is_ours_alone and would_repeat and core.rule.part.has_fixed_depth


@dataclass(frozen=True)
class TrainStep:
    """Computes the gradients of a batch, and updates the state.

    The seed and the learning rate are arguments, so that a study's runs share one compiled program.
    """

    model: LanguageModel
    objective: Objective
    optimizer: Optimizer
    microbatches: int
    halting: Halting | None = None  # If state is carried.
    quantization_noise: str = "none"

    def __call__(
        self,
        state: State,
        batch: Batch,
        step: jax.Array,
        seed: jax.Array,
        peak_learning_rate: jax.Array,
        inputs: StepInputs = NO_INPUTS,
    ) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(seed), step)
        if (
            inputs.draw and len(inputs.draw.row_loops) > 1
        ):  # So that they are split as its rows are.
            batch = batch._replace(loops=inputs.draw.row_loops[:, None])
        rows = Rows(batch, None) if state.carry is None else Rows(*begin_step(state.carry, batch))
        weights = self._weights(state.params, key)
        with self.model.spec.plan.matmul_precision():
            (grads, averages), progress = self._gradients(weights, rows, key, inputs)
            with jax.named_scope(OPTIMIZER_SCOPE):
                params, optimizer, metrics = self.optimizer.update(
                    state.params, state.optimizer, grads, step, peak_learning_rate
                )
        # Not `compute`: the loss mask may leave a batch no token.
        metrics |= {name: a.total / jnp.maximum(a.count, 1) for name, a in averages.items()}
        if state.carry is None:
            return State(params, optimizer), metrics

        assert self.halting is not None and progress is not None
        carry = self.halting.end_step(state.carry, rows.batch, progress, key)
        metrics["halted"] = (carry.steps == 0).mean(dtype=jnp.float32)
        return State(params, optimizer, carry), metrics

    def _weights(self, params: Params, key: jax.Array) -> Params:
        """The values at which the gradient is taken."""
        if self.quantization_noise == "none":
            return params
        noise_key = jax.random.fold_in(key, _NOISE_STREAM)
        tensors = declared(self.model)
        return with_quantization_noise(params, tensors, self.quantization_noise, noise_key)

    def _gradients(
        self, params: Params, rows: Rows, key: jax.Array, inputs: StepInputs
    ) -> tuple[Gradients, Progress | None]:
        if isinstance(self.objective, LateLooping):

            def of_phase(objective: Objective) -> tuple[Gradients, Progress | None]:
                return replace(self, objective=objective)._gradients(params, rows, key, inputs)

            return self.objective.choose(inputs, of_phase)

        mesh = jax.sharding.get_abstract_mesh()
        target_count = jnp.maximum(rows.batch.scored.sum(), 1)
        shards = 1 if mesh.empty else batch_shards(mesh)
        if shards == 1 or not _sums_locally(self.model, self.microbatches, mesh.shape["fsdp"]):
            return self._accumulate(params, rows, key, target_count, inputs, Shard())

        def on_local_rows(
            params: Params,
            rows: Rows,
            key: jax.Array,
            target_count: jax.Array,
            inputs: StepInputs,
        ) -> tuple[Gradients, Progress | None]:
            shard = Shard(lax.axis_index(BATCH), shards)
            gradients, progress = self._accumulate(params, rows, key, target_count, inputs, shard)
            return lax.psum(gradients, BATCH), progress

        return jax.shard_map(
            on_local_rows,
            in_specs=(P(), P(BATCH), P(), P(), P()),
            out_specs=(P(), P(BATCH)),
            axis_names={axis for axis, size in mesh.shape.items() if axis in BATCH or size == 1},
            check_vma=False,
        )(params, rows, key, target_count, inputs)

    def _accumulate(
        self,
        params: Params,
        rows: Rows,
        key: jax.Array,
        target_count: jax.Array,
        inputs: StepInputs,
        shard: Shard,
    ) -> tuple[Gradients, Progress | None]:
        parts = self.microbatches

        def loss(
            trainable: Params, part: jax.Array | int, rows: Rows
        ) -> tuple[jax.Array, tuple[dict[str, Average], Progress | None]]:
            batch = rows.batch
            model = with_parameters(self.model, params | trainable)
            context = Context(
                dropout_key=jax.random.fold_in(key, part), positions=batch.positions, shard=shard
            )
            losses = self.objective(model, batch, context, inputs._replace(start=rows.start))
            averages = {name: Average.from_model_output(x) for name, x in losses.metrics.items()}
            for name, x in (losses.terms | {"loss": losses.by_token}).items():
                averages[name] = Average.from_model_output(x, batch.scored)
            # This microbatch's share of the mean over the whole batch.
            total = jnp.where(batch.scored, losses.objective, 0).sum() / target_count
            total += losses.auxiliary / (parts * shard.total)
            return total, (averages, None if rows.start is None else losses.progress)

        def gradients(part: jax.Array | int, rows: Rows) -> tuple[Gradients, Progress | None]:
            trainable = self.optimizer.trainable(params)
            by_name, (averages, progress) = jax.grad(loss, has_aux=True)(trainable, part, rows)
            return Gradients(by_name, averages), progress

        if parts == 1:
            return gradients(0, rows)
        split = _split_rows(rows, parts)
        shapes, _ = jax.eval_shape(gradients, 0, jax.tree.map(lambda x: x[0], split))

        def add(
            total: Gradients, microbatch: tuple[jax.Array, Rows]
        ) -> tuple[Gradients, Progress | None]:
            more, progress = gradients(*microbatch)
            return jax.tree.map(jnp.add, total, more), progress

        zeros = jax.tree.map(jnp.zeros_like, shapes)
        total, progress = lax.scan(add, zeros, (jnp.arange(parts), split))
        return total, _join_rows(progress)


def _split_rows(tree: Tree, parts: int) -> Tree:
    """Every parts-th row, so that each microbatch stays spread over all devices."""
    return jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), tree)


def _join_rows(tree: Tree) -> Tree:
    """The inverse of `_split_rows`."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), tree)
