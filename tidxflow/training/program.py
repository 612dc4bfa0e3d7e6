"""The training step on a mesh: where its state lives, and its compiled forms."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..aliases import Tree
from ..config import Config, build_model, build_optimizer
from ..config.build import execution_preferences, plan_execution
from ..config.reasoners import refuse_if_input_is_hidden
from ..data import Batch
from ..kernels.execution import choose_plan, platform_of
from ..models import LanguageModel, Params, Tensor, adapter_names, declared, parameters
from ..models.programs import once_per_architecture
from ..optimizers import Optimizer, OptimizerSpec
from ..parts.registry import Choice, is_ours
from ..runtime.sharding import BATCH, partition, place
from .carry import CarriedRows, Halting, build_halting, row_shapes
from .loop_sampler import SampledLoops
from .objectives import Objective, StepInputs, build_objective
from .run_loops import RunLoops
from .step import Metrics, State, TrainStep
from .teacher import Teacher, open_teacher

_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}
# Per device: 10 ms at an H100's peak. A longer step hides the cost of its own dispatch.
_SHORT_STEP_FLOPS = 1e13


class Outcome(NamedTuple):
    """What one dispatch reports."""

    metrics: Metrics  # Of its last step.
    is_finite: jax.Array  # For each of its steps.


def on_cpu(mesh: Mesh) -> bool:
    """Whether the mesh's devices are CPUs."""
    return platform_of(mesh) == "cpu"


def _trained_tensors(model: LanguageModel) -> dict[str, Tensor]:
    """Only the LoRA adapters, if the model has any."""
    adapters = adapter_names(model)
    return {name: x for name, x in declared(model).items() if name in adapters or not adapters}


def _default_steps_per_dispatch(mesh: Mesh, periods: list[int], flops_per_step: int) -> int:
    """Several for an accelerator's short steps; if possible a number that divides every period."""
    if on_cpu(mesh) or flops_per_step / mesh.size > _SHORT_STEP_FLOPS:
        return 1
    return next((count for count in range(10, 3, -1) if math.gcd(*periods) % count == 0), 8)


def _dispatch(
    train_step: TrainStep,
    state: State,
    batches: Batch,
    inputs: StepInputs,
    first: jax.Array,
    seed: jax.Array,
    learning_rate: jax.Array,
) -> tuple[State, Outcome]:
    def step(
        state: State, of_step: tuple[Batch, jax.Array, SampledLoops | None]
    ) -> tuple[State, Metrics]:
        batch, number, draw = of_step
        return train_step(state, batch, number, seed, learning_rate, inputs._replace(draw=draw))

    count = len(batches.inputs)
    state, metrics = lax.scan(
        step, state, (batches, first + jnp.arange(count), inputs.draw), unroll=count == 1
    )
    is_finite = jnp.isfinite(metrics["loss"] + metrics["gradient_norm"])
    return state, Outcome(jax.tree.map(lambda x: x[-1], metrics), is_finite)


class _StepSettings(NamedTuple):
    """All that the step depends on, besides the model and the shapes of its arguments."""

    objective: Objective
    optimizer: OptimizerSpec
    microbatches: int
    halting: Halting | None
    quantization_noise: str
    mesh: Mesh
    state_structure: Any
    state_shardings: tuple[NamedSharding, ...]


class _Jitted(NamedTuple):
    """A run's jitted functions."""

    dispatch: jax.stages.Wrapped
    init_optimizer: jax.stages.Wrapped


def _itself(model: LanguageModel) -> LanguageModel:
    return model


def _jitted_step(model: LanguageModel, settings: _StepSettings) -> _Jitted:
    optimizer = Optimizer(settings.optimizer, _trained_tensors(model), model.spec.plan)
    train_step = TrainStep(
        model,
        settings.objective,
        optimizer,
        settings.microbatches,
        settings.halting,
        settings.quantization_noise,
    )
    shardings = jax.tree.unflatten(settings.state_structure, settings.state_shardings)
    everywhere = NamedSharding(settings.mesh, P())

    def dispatch(state: State, *arguments: Any) -> tuple[State, Outcome]:
        return _dispatch(train_step, state, *arguments)

    return _Jitted(
        dispatch=jax.jit(dispatch, donate_argnums=0, out_shardings=(shardings, everywhere)),
        init_optimizer=jax.jit(optimizer.init, out_shardings=shardings.optimizer),
    )


class Program:
    """The training step, compiled for a mesh.

    A dispatch is one call to the device. It takes `steps_per_dispatch` steps, or one. Each size is
    compiled separately, since a loop of unknown length asks the host at every step.
    """

    def __init__(
        self, config: Config, vocab_size: int, mesh: Mesh, teacher: Teacher | None = None
    ) -> None:
        refuse_if_input_is_hidden(config)
        train = config.train
        self.config = config
        self.mesh = mesh
        self._teacher = teacher or open_teacher(config)
        self._run_loops = RunLoops(config)

        plan = plan_execution(config.model, mesh)
        self.model = build_model(config.model, vocab_size, plan)
        self.optimizer = Optimizer(build_optimizer(config), _trained_tensors(self.model), plan)

        periods = [train.log_every, train.eval_every]
        if not config.checkpoint.minutes:
            periods.append(config.checkpoint.every)
        if config.checkpoint.keep_every:
            periods.append(config.checkpoint.keep_every)
        self._stops = (*periods, train.steps)  # No dispatch runs past a multiple of these.
        wanted = train.steps_per_dispatch
        if train.deterministic:  # The clock chooses between the sizes, which compile separately.
            wanted = 1
        wanted = wanted or _default_steps_per_dispatch(mesh, periods, self.flops_per_step)
        self.steps_per_dispatch = min(wanted, *self._stops)

        self._batch_sharding = NamedSharding(mesh, P(None, BATCH))
        self.abstract_state = self._abstract_state()
        self.shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        self._jitted = self._jit_step()
        self._compiled: dict[int, jax.stages.Compiled] = {}

    def _jit_step(self) -> _Jitted:
        optimizer = self.optimizer.spec
        shardings, structure = jax.tree.flatten(self.shardings)
        settings = _StepSettings(
            objective=build_objective(self.config, self._planned_teacher()),
            optimizer=optimizer,
            microbatches=self.config.train.microbatches,
            halting=build_halting(self.config),
            quantization_noise=self.config.train.quantization_noise,
            mesh=self.mesh,
            state_structure=structure,
            state_shardings=tuple(shardings),
        )
        if isinstance(optimizer.rule, Choice) and is_ours(optimizer.rule.part):
            return once_per_architecture(_jitted_step, self.model, settings)
        return _jitted_step(self.model, settings)  # A user's code may change between runs.

    def _planned_teacher(self) -> LanguageModel | None:
        """The teacher's model, computed as the student's is."""
        if self._teacher is None:
            return None
        model = self._teacher.model
        plan = choose_plan(execution_preferences(self.config.model), model.spec.kernels, self.mesh)
        planned = LanguageModel(model.spec.with_plan(plan), model.vocab_size)
        # Models compare by identity, so runs share a step only if they hold one teacher object.
        return once_per_architecture(_itself, planned)

    @functools.cached_property
    def flops_per_step(self) -> int:
        """The mean FLOPs of the run's steps."""
        return self.mean_flops(self.config.own_steps())

    def mean_flops(self, steps: range) -> int:
        """The mean FLOPs of some steps."""
        teacher = self._teacher.model if self._teacher else None
        return self._run_loops.flops_per_step(self.model, teacher, steps)

    def _stacked_draws(self, first: int, count: int) -> SampledLoops | None:
        draws = [self._run_loops.at(step) for step in range(first, first + count)]
        return jax.tree.map(lambda *values: np.stack(values), *draws)

    def _abstract_state(self) -> State:
        params = parameters(self.model)
        state = State(params, jax.eval_shape(self.optimizer.init, params))
        return self._sharded(state, self.model)._replace(carry=self._abstract_carry())

    def _abstract_carry(self) -> CarriedRows | None:
        if build_halting(self.config) is None:
            return None
        by_row = NamedSharding(self.mesh, P(BATCH))
        shapes = row_shapes(self.model, self.config.train.batch_size, self.config.data.seq_len)
        return jax.tree.map(lambda x: x.update(sharding=by_row), shapes)

    def _abstract_teacher(self) -> Params | None:
        model = self._teacher.model if self._teacher else None
        return self._sharded(parameters(model), model) if model else None

    @functools.cached_property
    def _teacher_params(self) -> Params | None:
        values = jax.device_get(self._teacher.params()) if self._teacher else None
        return jax.tree.map(lambda x, to: place(x, to.sharding), values, self._abstract_teacher())

    def _sharded(self, shapes: Tree, model: LanguageModel) -> Tree:
        tensors = declared(model)

        def shard(path: jax.tree_util.KeyPath, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            tensor = tensors.get(getattr(path[-1], "key", ""))  # Moments follow their parameter.
            axes = (None,) * (x.ndim - len(tensor.axes)) + tensor.axes if tensor else ()
            sharding = NamedSharding(self.mesh, partition(self.mesh, axes, x.shape))
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        return jax.tree.map_with_path(shard, shapes)

    def initial_state(self, values: Iterable[tuple[str, np.ndarray]]) -> State:
        """The state before the first step, on the mesh, given each parameter's value."""
        params = {name: place(value, self.shardings.params[name]) for name, value in values}
        carry = jax.tree.map(
            lambda x: place(np.zeros(x.shape, x.dtype), x.sharding), self.abstract_state.carry
        )
        return State(params, self._jitted.init_optimizer(params), carry)

    def _batch_shape(self, count: int) -> tuple[int, int, int]:
        return count, self.config.train.batch_size, self.config.data.seq_len

    @property
    def own_rows(self) -> list[int]:
        """The rows of each batch that this host's devices hold."""
        shape = self._batch_shape(1)
        indices = self._batch_sharding.addressable_devices_indices_map(shape).values()
        return sorted({row for index in indices if index for row in range(shape[1])[index[1]]})

    def dispatch_size(self, step: int) -> int:
        """The most steps that the dispatch after `step` can take."""
        room = min(n - step % n for n in self._stops)
        return self.steps_per_dispatch if room >= self.steps_per_dispatch else 1

    def __call__(self, state: State, batches: Sequence[Batch], first: int) -> tuple[State, Outcome]:
        """Takes a step for each of `batches`, which hold `own_rows`. It donates `state`."""

        def spread(*steps: np.ndarray) -> jax.Array:
            shape = self._batch_shape(len(steps))
            return jax.make_array_from_process_local_data(
                self._batch_sharding, np.stack(steps), shape
            )

        seed = np.int32(self.config.seed)
        learning_rate = np.float32(self.config.optimizer.learning_rate)
        inputs = StepInputs(self._stacked_draws(first, len(batches)), self._teacher_params)
        return self.compiled(len(batches))(
            state,
            jax.tree.map(spread, *batches),
            inputs,
            np.int32(first),
            seed,
            learning_rate,
        )

    def trace(self, count: int) -> jax.stages.Traced:
        """Traces a dispatch of `count` steps. Call and lower it under the mesh's abstract form."""
        everywhere = NamedSharding(self.mesh, P())

        def rows(dtype: type) -> jax.ShapeDtypeStruct:
            shape = self._batch_shape(count)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self._batch_sharding)

        integer = jax.ShapeDtypeStruct((), np.int32, sharding=everywhere)
        real = jax.ShapeDtypeStruct((), np.float32, sharding=everywhere)
        packed = rows(np.int32) if self.config.data.pack else None
        batches = Batch(rows(np.int32), rows(np.int32), rows(bool), packed)  # type: ignore[arg-type]
        draws = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere),
            self._stacked_draws(1, count),
        )
        inputs = StepInputs(draws, self._abstract_teacher())
        dispatch = self._jitted.dispatch
        return dispatch.trace(self.abstract_state, batches, inputs, integer, integer, real)

    def compiled(self, count: int | None = None) -> jax.stages.Compiled:
        """The program for a dispatch of `count` steps, by default the usual number."""
        count = count or self.steps_per_dispatch
        if count not in self._compiled:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                lowered = self.trace(count).lower()
            is_gpu = self.mesh.devices.flat[0].platform == "gpu"
            options = _DETERMINISTIC if is_gpu and self.config.train.deterministic else None
            self._compiled[count] = lowered.compile(options)
        return self._compiled[count]

    def compile_for_run(self) -> None:
        """Compiles all that a run needs, so that the loop never waits for it."""
        self.compiled()
        self.compiled(1)
