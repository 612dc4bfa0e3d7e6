"""The training step on a mesh: where its state lives, and its compiled forms."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..aliases import Tree
from ..config import Config, build_model, build_optimizer
from ..config.loops import Draw
from ..data import Batch
from ..kernels.backends import platform
from ..models import LanguageModel, Params, declared, parameters
from ..optimizers import Optimizer
from ..sharding import AXES, BATCH, partition, place
from .draws import Draws
from .objectives import Given, build_objective
from .step import Metrics, State, TrainStep
from .teacher import Teacher, open_teacher

_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


class Requests(NamedTuple):
    """What one host asks of all. They agree through the step itself, so none waits for another."""

    stop: bool = False
    save: bool = False


class Outcome(NamedTuple):
    """Of one dispatch."""

    metrics: Metrics  # Of its last step.
    is_finite: jax.Array  # For each of its steps.
    requests: jax.Array  # For each of `Requests`, whether any host made it.


def on_cpu(mesh: Mesh) -> bool:
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return platform() == "cpu"


class Program:
    """A dispatch is one call to the device. It takes `steps_per_dispatch` steps, or one.

    Each size is compiled apart, since a loop of unknown length asks the host at every step.
    """

    def __init__(
        self, config: Config, vocab_size: int, mesh: Mesh, teacher: Teacher | None = None
    ) -> None:
        self.config, self.mesh, self._teacher = config, mesh, teacher or open_teacher(config)
        self.model = build_model(config.model, vocab_size)
        self.optimizer = Optimizer(build_optimizer(config), declared(self.model))
        train, self._draws = config.train, Draws(config)
        objective = build_objective(config, self._teacher.model if self._teacher else None)
        self._step = TrainStep(self.model, objective, self.optimizer, train.microbatches)
        periods = [train.log_every, train.eval_every]
        periods += [] if config.checkpoint.minutes else [config.checkpoint.every]
        self._stops = (*periods, train.steps)  # No dispatch runs past a multiple of these.
        even = (n for n in range(10, 3, -1) if math.gcd(*periods) % n == 0)
        automatic = 1 if on_cpu(mesh) else next(even, 8)
        self.steps_per_dispatch = min(train.steps_per_dispatch or automatic, *self._stops)
        self._batch_sharding = NamedSharding(mesh, P(None, BATCH))
        self._request_sharding = NamedSharding(mesh, P(AXES))
        self.abstract_state = self._abstract_state()
        self.shardings = jax.tree.map(lambda x: x.sharding, self.abstract_state)
        self._compiled: dict[int, jax.stages.Compiled] = {}

    @functools.cached_property
    def flops_per_step(self) -> int:
        return self._draws.flops_per_step(
            self.model, self._teacher.model if self._teacher else None
        )

    def _drawn(self, first: int, count: int) -> Draw | None:
        draws = [self._draws.at(step) for step in range(first, first + count)]
        return jax.tree.map(lambda *values: np.stack(values), *draws)

    def _abstract_state(self) -> State:
        params = parameters(self.model)
        return self._sharded(State(params, jax.eval_shape(self.optimizer.init, params)), self.model)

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
        params = {name: place(value, self.shardings.params[name]) for name, value in values}
        init = jax.jit(self.optimizer.init, out_shardings=self.shardings.optimizer)
        return State(params, init(params))

    def _batch_shape(self, count: int) -> tuple[int, int, int]:
        return count, self.config.train.batch_size, self.config.data.seq_len

    @property
    def own_rows(self) -> list[int]:
        """The rows of each batch that this host's devices hold."""
        shape = self._batch_shape(1)
        indices = self._batch_sharding.addressable_devices_indices_map(shape).values()
        return sorted({row for index in indices if index for row in range(shape[1])[index[1]]})

    def dispatch_size(self, step: int) -> int:
        """It follows from the step alone, so a resumed run uses the programs of an unbroken one."""
        room = min(n - step % n for n in self._stops)
        return self.steps_per_dispatch if room >= self.steps_per_dispatch else 1

    def __call__(
        self, state: State, batches: Sequence[Batch], first: int, requests: Requests
    ) -> tuple[State, Outcome]:
        """Takes a step for each of `batches`, which hold `own_rows`. It donates `state`."""

        def spread(*steps: np.ndarray) -> jax.Array:
            shape = self._batch_shape(len(steps))
            return jax.make_array_from_process_local_data(
                self._batch_sharding, np.stack(steps), shape
            )

        flags = place(np.tile(requests, (self.mesh.size, 1)), self._request_sharding)
        numbers = np.int32(first), np.int32(self.config.seed)
        rate = np.float32(self.config.optimizer.learning_rate)
        given = Given(self._drawn(first, len(batches)), self._teacher_params)
        return self.compiled(len(batches))(
            state, jax.tree.map(spread, *batches), given, *numbers, rate, flags
        )

    def _dispatch(
        self,
        state: State,
        batches: Batch,
        given: Given,
        first: jax.Array,
        seed: jax.Array,
        rate: jax.Array,
        requests: jax.Array,
    ) -> tuple[State, Outcome]:
        def step(
            state: State, inputs: tuple[Batch, jax.Array, Draw | None]
        ) -> tuple[State, Metrics]:
            batch, number, draw = inputs
            return self._step(state, batch, number, seed, rate, given._replace(draw=draw))

        count = len(batches.inputs)
        state, metrics = lax.scan(
            step, state, (batches, first + jnp.arange(count), given.draw), unroll=count == 1
        )
        is_finite = jnp.isfinite(metrics["loss"] + metrics["gradient_norm"])
        return state, Outcome(jax.tree.map(lambda x: x[-1], metrics), is_finite, requests.any(0))

    def trace(self, count: int) -> jax.stages.Traced:
        """Call it, and lower the result, under the target's abstract mesh."""
        everywhere = NamedSharding(self.mesh, P())

        def rows(dtype: type) -> jax.ShapeDtypeStruct:
            shape = self._batch_shape(count)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self._batch_sharding)

        whole, real = (jax.ShapeDtypeStruct((), t, sharding=everywhere) for t in ("i4", "f4"))
        flags = jax.ShapeDtypeStruct(
            (self.mesh.size, len(Requests())), bool, sharding=self._request_sharding
        )
        packed = rows(np.int32) if self.config.data.pack else None
        batches = Batch(rows(np.int32), rows(np.int32), rows(bool), packed)  # type: ignore[arg-type]
        draws = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere),
            self._drawn(1, count),
        )
        jitted = jax.jit(
            self._dispatch, donate_argnums=0, out_shardings=(self.shardings, everywhere)
        )
        given = Given(draws, self._abstract_teacher())
        return jitted.trace(self.abstract_state, batches, given, whole, whole, real, flags)

    def compiled(self, count: int | None = None) -> jax.stages.Compiled:
        count = count or self.steps_per_dispatch
        if count not in self._compiled:
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
                lowered = self.trace(count).lower()
            is_gpu = self.mesh.devices.flat[0].platform == "gpu"
            options = _DETERMINISTIC if is_gpu and self.config.train.deterministic else None
            self._compiled[count] = lowered.compile(options)
        return self._compiled[count]

    def compile_for_run(self, start: int) -> None:
        """So that nothing compiles inside the loop."""
        self.compiled()
        if any(n % self.steps_per_dispatch for n in (start, *self._stops)):
            self.compiled(1)
