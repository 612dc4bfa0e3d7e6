"""Compiles the real sharded step for a target. `targets.plan` runs this as a process."""

import collections
import json
import math
import re
import sys
from typing import Any

import jax
from jax.experimental import topologies

from ..config import Config
from ..data import prepare
from ..data.vocabulary import fixed_tokenizer
from ..errors import UserError
from ..models import LanguageModel, count_parameters
from ..sharding import make_mesh
from .hardware import memory_advice, program_memory
from .step import TrainStep
from .targets import TARGETS, Gpu, Tpu
from .transfer import inherited_settings

# jax takes three quarters of a GPU's memory unless told otherwise; launch/ tells it 0.9.
_USABLE_SHARE = 0.9
_COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(.*"
)
_KERNELS = {"linear_scan": "linear_scan", "selective_scan": "selective_scan"}
_KERNELS["attention"] = "mha|flash_attention"


def _devices(name: str, count: int) -> Any:
    kind = TARGETS[name]
    if isinstance(kind, Tpu):
        # A v4 chip's two cores are one device on a real slice, but not by default here.
        cores = {"chip_config_name": "megacore"} if name == "v4" else {}
        return topologies.get_topology_desc(f"{name}:{kind.slices[count]}", "tpu", **cores).devices
    per_host = math.gcd(count, 8) if count > 8 else count
    shape = f"1x{count // per_host}x{per_host}"
    options = {"target_config": kind.target_config(), "topology": shape}
    return topologies.get_topology_desc(name, "cuda", **options).devices


def _kernels(program: str) -> list[str]:
    calls = "".join(
        re.findall(r"^.*custom_call_target=\"[^\"]*(?:triton|tpu_custom_call).*", program, re.M)
    )
    return [name for name, pattern in _KERNELS.items() if re.search(pattern, calls)]


def _collectives(program: str) -> dict[str, Any]:
    """Counts each kind as written in the program, where one inside a loop stands once."""
    counts: collections.Counter[str] = collections.Counter()
    gathered = set()
    for match in _COLLECTIVE.finditer(program):
        counts[match[2]] += 1
        if match[2] == "all-gather":
            gathered.update(re.findall(r"\[([\d,]+)\]", match[1]))
    shapes = sorted([int(n) for n in shape.split(",")] for shape in gathered)
    return {"collectives": dict(counts), "gathered_shapes": shapes}


def compile_for(config: Config, name: str, count: int) -> dict[str, Any]:
    kind, config = TARGETS[name], config.updated(inherited_settings(config))
    native = "triton" if isinstance(kind, Gpu) else "tpu"
    if config.model.backend not in ("auto", "xla", native):
        raise UserError(f"model.backend={config.model.backend} is not for {name}; use auto.")
    automatic = {"model.backend": native, "model.dtype": "bfloat16"}
    config = config.updated({k: v for k, v in automatic.items() if config.flat()[k] == "auto"})
    mesh = make_mesh(config, _devices(name, count))
    tokenizer = fixed_tokenizer(config.data.tokenizer) or prepare(config.data).tokenizer
    model = LanguageModel(config.model, tokenizer.vocab_size)
    program, usable = TrainStep(config, model, mesh), int(_USABLE_SHARE * kind.memory)
    try:
        compiled = program.lower().compile()
        (state, scratch), text = program_memory(compiled), compiled.as_text() or ""
    except jax.errors.JaxRuntimeError as error:  # The TPU compiler refuses what does not fit.
        used = re.search(r"(?:Used|temporaries \()\s*([\d.]+)G", str(error))
        if "RESOURCE_EXHAUSTED" not in str(error) or not used:
            raise
        leaves = jax.tree.leaves(program.abstract_state)
        state = sum(4 * math.prod(x.sharding.shard_shape(x.shape)) for x in leaves)
        scratch, text = max(int(float(used[1]) * 2**30), usable + 1) - state, ""
    fits = state + scratch <= usable
    return {
        "target": f"{name}:{count}",
        "fits": fits,
        "memory_bytes": state + scratch,
        "usable_bytes": usable,
        "parameters": count_parameters(model),
        "flops_per_step": model.training_flops(config.train.batch_size, config.data.seq_len),
        "mesh": dict(mesh.shape),
        "kernels": _kernels(text),
        **_collectives(text),
        "advice": None if fits else memory_advice(config, state, scratch),
    }


if __name__ == "__main__":
    request = json.load(sys.stdin)
    try:
        config = Config().updated(request["config"])
        answer = compile_for(config, request["target"], request["count"])
    except UserError as mistake:
        answer = {"error": str(mistake)}
    print(json.dumps(answer))
