"""Reads a model folder of `transformers`, or one on the Hub."""

import re
from pathlib import Path

import numpy as np
import safetensors

from ..config import Config, make_config, resolve
from ..data.hub import hub_file, hub_settings, optional_file
from ..errors import UserError
from ..models import LanguageModel, declared
from . import ARCHITECTURES
from .base import Architecture, TheirConfig

WEIGHTS_FILE = "model.safetensors"
LONGEST_CONTEXT = 8192  # Attention's memory grows with its square. `data.seq_len` can raise it.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.inv_freq$")  # They are no weights.


def read_config(name: str) -> tuple[Architecture, Config, int]:
    """Also the number of rows in its tables."""
    hub_file(name, "config.json")
    stored = hub_settings(name, "config.json")
    if "format_version" in stored:
        raise UserError(f"{name} is tidxflow's own: give its folder without hf:.")
    theirs = TheirConfig(f"hf:{name}", stored)
    architecture = ARCHITECTURES[theirs.among("model_type", *ARCHITECTURES, default="none")]
    for key in ("quantization_config", "auto_map"):
        if theirs.get(key):
            raise UserError(f"hf:{name} has {key}, so it is no plain {architecture.title}.")
    settings = architecture.settings(theirs)
    data = {"data.seq_len": min(settings.pop("context"), LONGEST_CONTEXT), "data.tokenizer": name}
    overrides = {f"model.{key}": value for key, value in settings.items()} | data
    config = resolve(make_config("transformer", architecture.recipe), overrides)
    return architecture, config, theirs.size("vocab_size")


def _weight_files(name: str) -> list[Path]:
    if whole := optional_file(name, WEIGHTS_FILE):
        return [whole]
    shards = set(hub_settings(name, f"{WEIGHTS_FILE}.index.json").get("weight_map", {}).values())
    if not shards:
        raise UserError(
            f"hf:{name} has no {WEIGHTS_FILE}. A .bin file is a pickle, which is never read: save "
            "the model as safetensors."
        )
    return [hub_file(name, Path(shard).name) for shard in sorted(shards)]


def _stored_tensors(name: str, body: str) -> dict[str, np.ndarray]:
    found: dict[str, np.ndarray] = {}
    for path in _weight_files(name):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                keys = [key for key in file.offset_keys() if not _BUFFERS.search(key)]
                found |= {key.removeprefix(f"{body}."): file.get_tensor(key) for key in keys}
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged or cut short: {error}.") from None
    return found


def read_params(
    name: str, a: Architecture, model: LanguageModel, heads: int
) -> dict[str, np.ndarray]:
    stored, wanted = _stored_tensors(name, a.body), declared(model)

    def take(key: str) -> np.ndarray:
        if key not in stored:
            raise UserError(f"hf:{name} lacks the tensor {key}.")
        return stored.pop(key).astype(np.float32)

    single = {"embedding": a.embedding, "positions": a.positions, "head": a.head}
    single = {ours: f"{theirs}.weight" for ours, theirs in single.items()}
    single["final_norm.base.scale"] = f"{a.final_norm}.weight"
    single["final_norm.base.shift"] = f"{a.final_norm}.bias"
    if model.spec.tied_head and single["head"] in stored:  # Either name may be the one saved.
        head = stored.pop(single["head"])
        if not np.array_equal(stored.setdefault(single["embedding"], head), head):
            raise UserError(f"hf:{name} has tie_word_embeddings, but a head of its own.")
    params = {ours: take(theirs) for ours, theirs in single.items() if ours in wanted}
    for theirs, module in a.modules.items():
        for suffix, names in (("weight", module.names), ("bias", module.biases)):
            ours = [f"core.block.{module.slot}.sources.{module.group}.layers.{n}" for n in names]
            if ours[0] in wanted:
                keys = (f"{a.layers}.{i}.{theirs}.{suffix}" for i in range(model.spec.core.loops))
                layers = [a.split(take(key), len(ours), heads) for key in keys]
                params |= dict(zip(ours, map(np.stack, zip(*layers, strict=True)), strict=True))
    if stored:
        raise UserError(f"hf:{name} has the tensor {min(stored)}, which a {a.title} does not use.")
    for key in (key for key, tensor in wanted.items() if params[key].shape != tensor.shape):
        raise UserError(f"hf:{name} has another shape of {key} than its config.json describes.")
    return params
