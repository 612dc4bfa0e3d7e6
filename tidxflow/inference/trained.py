"""A trained model, opened from a workdir or an export."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterator

import jax
import numpy as np
import safetensors.numpy

from ..aliases import JsonObject, Location
from ..config import Config, at_depth, build_model
from ..config.rules import check, check_limit
from ..data import Tokenizer
from ..data.windows import cover
from ..errors import UserError
from ..models import LanguageModel, Params, declared, parameters, with_parameters
from ..workdir import Record, Workdir
from .compression import unpack
from .generation import Generator, Sampling
from .scoring import Scorer

log = logging.getLogger(__name__)
WEIGHTS_FILE = "model.safetensors"


class TrainedModel:
    """What `load` returns.

    Attributes:
        model: The NNX module. Called on [batch, time] token ids, it returns logits.
        tokenizer: Has `encode(text)`, `decode(ids)` and `vocab_size`.
        config: The run's settings, read-only, such as `config.model.width`.
        step: The training step of the weights.
    """

    def __init__(self, config: Config, tokenizer: Tokenizer, params: Params, step: int) -> None:
        self.config, self.tokenizer, self.step = config, tokenizer, step
        self.model = with_parameters(build_model(config.model, tokenizer.vocab_size), params)

    @functools.cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.model, self.config)

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self.model, self.config.data.seq_len)

    def score(self, text: str) -> JsonObject:
        """Returns `tokens` (ids) and `logprobs` (nats), of which the first is None.

        Past the first window, every token has at least half a window of context.
        """
        ids, length = self._encode(text), self.config.data.seq_len
        log_probs: list[float | None] = [None] * min(len(ids), 1)
        if len(ids) > 1:
            windows = cover(0, 1, len(ids), length, length // 2 or 1)
            log_probs += self._scorer.windows(
                parameters(self.model), ids, windows
            ).log_probs.tolist()
        return {"tokens": ids.tolist(), "logprobs": log_probs}

    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 200,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
    ) -> str:
        """Returns a continuation, without the prompt. Temperature 0 is greedy; `top_k` 0 is off."""
        return "".join(self._stream(prompt, Sampling(max_tokens, temperature, top_k, top_p, seed)))

    def _stream(self, prompt: str, sampling: Sampling) -> Iterator[str]:
        self._encode(prompt)
        return self._generator.text(parameters(self.model), self.tokenizer, prompt, sampling)

    def _encode(self, text: str) -> np.ndarray:
        ids = self.tokenizer.encode_all([text])[0]
        if not self.tokenizer.keeps(text, ids):
            log.warning("The run's tokenizer does not know all of this text, and loses some of it.")
        return ids


def _exported(folder: Workdir, export: JsonObject, model: LanguageModel, step: str | int) -> Params:
    if str(step) not in ("latest", str(export["step"])):
        raise UserError(f"This export holds only step {export['step']}.")
    path = folder.path / WEIGHTS_FILE
    data = path.read_bytes() if path.exists() else b""
    if hashlib.sha256(data).hexdigest() != export["sha256"]:
        raise UserError(f"{path} is missing or damaged: it fails its checksum. Export it again.")
    try:
        stored, tensors = safetensors.numpy.load(data), declared(model)
        if extra := {name.partition(":")[0] for name in stored} - tensors.keys():
            raise KeyError(min(extra))
        return jax.device_put(unpack(stored, tensors))
    except (KeyError, ValueError) as error:
        raise UserError(
            f"{path} does not hold the tensors that the config describes. Was config.json, or a "
            f"part of yours, edited? {error}"
        ) from None


def checkpoint_params(folder: Workdir, model: LanguageModel, step: int) -> Params:
    device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    shapes = {
        n: jax.ShapeDtypeStruct(t.shape, np.float32, sharding=device)
        for n, t in declared(model).items()
    }
    return folder.checkpoints.restore(step, params=shapes)["params"]


def local_config(record: Record, depth: int | None = None) -> Config:
    """The run's config for use on this machine, whose kernels may differ."""
    model = record.config.model
    if depth is not None:
        check_limit("model.depth", depth, "depth")
        model = at_depth(model, depth)
    config = dataclasses.replace(record.config, model=model.replace(backend="auto"))
    check(config)
    return config


def load(
    workdir: Location,
    step: str | int = "latest",
    *,
    depth: int | None = None,
    trust_code: bool = False,
) -> TrainedModel:
    """Opens a workdir or an export.

    Args:
        workdir: Its folder.
        step: "latest", "best" or a kept checkpoint's step.
        depth: Another number of depth steps, for a model whose weights are a function of t.
        trust_code: Whether to import the parts that the run names even from inside its folder,
            or from a module that does not import tidxflow.
    """
    folder = Workdir(workdir)
    record = folder.trusted_record(trust_code, "model.")
    config = local_config(record, depth)
    model = build_model(config.model, record.corpus["vocabulary"])
    if record.export:
        params, chosen = _exported(folder, record.export, model, step), record.export["step"]
    else:
        chosen = folder.choose_step(step)
        params = checkpoint_params(folder, model, chosen)
    return TrainedModel(config, folder.tokenizer(), params, chosen)
