"""From the flat config to typed specs. No code below this reads the names of parts."""

import dataclasses

import jax.numpy as jnp

from ..errors import UserError
from ..models import INJECTIONS, MIXERS, RULES, SOURCES, LanguageModel, declared
from ..models.spec import BlockSpec, ModelSpec, NormSpec, Precision, SegmentSpec
from ..optimizers import OPTIMIZERS, OptimizerSpec, Schedule
from ..optimizers.optimizer import checked_function
from ..plugins import load_plugin
from ..tasks import TASKS, Task
from .schema import Config, DataConfig, ModelConfig


def _segment(name: str, m: ModelConfig) -> SegmentSpec:
    generated_from = m.time_features if m.generated_norms else None
    block = BlockSpec(
        mixers=tuple(MIXERS.choose(mixer, m) for mixer in m.mixers),
        source=SOURCES.choose(m.sharing, m),
        norm=NormSpec(m.width, m.norm == "layer", generated_from, m.norm_epsilon),
        parallel=m.block == "parallel",
        norms_branch=m.post_norm == "branch",
        norms_sum=m.post_norm == "sum",
        conditioned=m.step_conditioning,
        conv=m.conv,
        dropout=m.dropout,
        lora_rank=m.lora_rank,
        precision=Precision(None if m.dtype == "auto" else jnp.dtype(m.dtype)),
    )
    return SegmentSpec(
        name=name,
        block=block,
        blocks=m.core_blocks,
        rule=RULES.choose(m.step, m),
        injection=INJECTIONS.choose(m.inject, m),
        loop_norm=m.loop_norm,
        loops=m.depth,
        remat=m.remat,
        unrolled=None if m.loop == "auto" else m.loop == "unroll",
    )


def _schedule(m: ModelConfig) -> dict[str, ModelConfig]:
    """Each segment, as a config whose depth is that segment's loops."""
    loops = m.loops if RULES.find(m.step).has_fixed_depth else 1
    core = dataclasses.replace(m, depth=loops, loops=loops)
    plain = core.replace(sharing="none", step="residual", residual_scale=1.0, core_blocks=1)
    plain = plain.replace(inject="none", loop_norm=False, step_conditioning=False)
    prelude, coda = (dataclasses.replace(plain, depth=n, loops=n) for n in m.ends)
    segments = {"entry": prelude, "core": core, "exit": coda}
    return {name: own for name, own in segments.items() if own.depth}


def build_spec(m: ModelConfig) -> ModelSpec:
    segments = tuple(_segment(name, own) for name, own in _schedule(m).items())
    return ModelSpec(
        segments=segments,
        norm=segments[0].block.norm,
        tied_head=m.head != "plain",
        scaled_embedding=m.scale_embedding,
        exit_gate=m.exit_gate,
        factorised_width=m.embedding_width if m.head == "factorised" else None,
        learned_positions=m.positions == "learned",
        max_positions=m.max_positions or None,
        dropout=m.dropout,
        precision=segments[0].block.precision,
    )


def build_model(m: ModelConfig, vocab_size: int) -> LanguageModel:
    return LanguageModel(build_spec(m), vocab_size)


def build_optimizer(config: Config) -> OptimizerSpec:
    o = config.optimizer
    return OptimizerSpec(
        checked_function(o.name, load_plugin(o.name))
        if ":" in o.name
        else OPTIMIZERS.choose(o.name, o),
        o.clip,
        Schedule(config.train.steps, o.warmup, o.decay if o.schedule == "linear" else None),
        adapters_only=bool(config.model.lora_rank),
    )


def build_task(data: DataConfig, size: int | None = None) -> Task:
    """Refuses a task that cannot make examples of `size`, by default the largest in training."""
    chosen = TASKS.choose(data.name, data)
    for problem in chosen.part.config_problems(chosen.options, size or data.task_length):
        raise UserError(problem)
    return chosen.part(chosen.options)


def _resizable_core(m: ModelConfig) -> SegmentSpec:
    core = build_spec(m).core
    if not core.block.source.part.accepts_any_t or m.lora_rank:
        raise UserError(
            f"This model has weights for exactly {m.depth} layers; its depth cannot change."
        )
    if not core.rule.part.has_fixed_depth:
        raise UserError(f"A model with model.step={m.step} has no depth.")
    return core


def at_loops(m: ModelConfig, loops: int) -> ModelConfig:
    """The core run `loops` times, at t = 1/loops, …, 1. A residual step keeps its size."""
    if loops != m.loops or not RULES.find(m.step).has_fixed_depth:
        _resizable_core(m)
    return m.replace(loops=loops)


def at_depth(m: ModelConfig, depth: int) -> ModelConfig:
    """The same function of t, sampled at `depth` points and stepped over the same total time."""
    if depth == m.depth:
        return m
    core, new = _resizable_core(m), m.replace(depth=depth)
    if depth < m.depth_with(1):
        raise UserError(f"The depth must be at least {m.depth_with(1)}.")
    if not core.is_plain:  # Its loops are no steps of an integral.
        return new
    return new.replace(**core.rule.part.at_depth(core.rule.options, new.loops))


def at_length(m: ModelConfig, length: int) -> ModelConfig:
    """Allows a longer context, unless the model has a table with a row for each position."""
    if not 0 < m.max_positions < length:
        return m
    longer = m.replace(max_positions=length)
    return longer if declared(build_model(longer, 1)) == declared(build_model(m, 1)) else m
