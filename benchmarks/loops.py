"""Truncation's memory, early exit and ONNX decoding. Run it while nothing else runs.

Its argument is the workdir of a looped model on text. It needs the `onnx` extra.
"""

import functools
import json
import sys
import tempfile

from tidxflow.runtime import process

process.skip_absent_accelerators()
process.hide_unused_cuda_plugin()
process.keep_freed_memory()

import jax  # noqa: E402
import numpy as np  # noqa: E402
import onnxruntime  # noqa: E402

import tidxflow  # noqa: E402
from tidxflow.config import get_config, resolve  # noqa: E402
from tidxflow.data import Split  # noqa: E402
from tidxflow.data.batching.windows import evaluation_windows, gather, spread  # noqa: E402
from tidxflow.interop.export import export  # noqa: E402
from tidxflow.models import Params, parameters, with_parameters  # noqa: E402
from tidxflow.models.context import Cache  # noqa: E402
from tidxflow.models.exits import decode_until_settled  # noqa: E402
from tidxflow.training.memory import program_memory  # noqa: E402
from tidxflow.training.mesh import make_mesh  # noqa: E402
from tidxflow.training.program import Program  # noqa: E402
from tidxflow.workdir import Workdir  # noqa: E402

from .timing import show, take_turns  # noqa: E402

LOOPS = 12
WINDOWS = 32
TOKENS = 120
THRESHOLDS = (0.003, 0.03, 0.3)
PACKAGED = "pretrained:tis-wikitext2"


def truncated_memory() -> None:
    """How a step's memory grows with the loops, under truncated backpropagation."""

    def memory(loops: int) -> int:
        settings = {"model.loops": loops, "train.backprop_loops": 4}
        config = resolve(get_config("looped:relu2"), settings)
        return program_memory(Program(config, 256, make_mesh(config))).total

    print(json.dumps({"memory at 32 loops over 8": round(memory(32) / memory(8), 3)}))


def early_exit(workdir: str) -> None:
    """The loops, the added loss and the speed-up at each exit threshold."""
    trained = tidxflow.load(workdir, loops=LOOPS)
    split = Workdir(workdir).split("validation")
    assert isinstance(split, Split)
    length = trained.config.data.seq_len
    rows = gather(split.tokens, spread(evaluation_windows(split, length)[:-1], WINDOWS), length)[0]

    @jax.jit
    def decoded(params: Params, row: jax.Array, threshold: jax.Array) -> jax.Array:
        """The loss and the loops of each token, with the cache that early exit leaves."""
        model = with_parameters(trained.model, params)

        def step(cache: Cache, i: jax.Array) -> tuple[Cache, jax.Array]:
            log_probs, cache, loops = decode_until_settled(
                model, row[i][None, None], cache, i, threshold
            )
            return cache, jax.numpy.array([-log_probs[0, 0, row[i + 1]], loops[0]])

        return jax.lax.scan(step, model.init_cache(1, length), jax.numpy.arange(length))[1]

    def means(threshold: float) -> list[float]:
        per_token = [decoded(parameters(trained.model), row, threshold) for row in rows]
        return np.mean(per_token, (0, 1)).tolist()

    full_loss, _ = means(-1.0)
    generate = functools.partial(trained.generate, "The", max_tokens=TOKENS)
    for threshold in THRESHOLDS:
        loss, loops = means(threshold)
        print(json.dumps({"threshold": threshold, "loops": loops, "added_loss": loss - full_loss}))
        times = take_turns(
            21, full=generate, early=functools.partial(generate, exit_threshold=threshold)
        )
        show(f"speed over that of {LOOPS} loops", times["full"], times["early"])


def onnx_decoding() -> None:
    """Greedy decoding in onnxruntime against `generate`."""
    trained = tidxflow.load(PACKAGED)

    def decode(session: onnxruntime.InferenceSession) -> None:
        sizes = {"batch": 1, "past": 0}
        new = trained.tokenizer.encode("The")
        past = {
            x.name: np.zeros([sizes.get(n, n) for n in x.shape], "f4" if x.shape else "i8")
            for x in session.get_inputs()[1:]
        }
        for _ in range(TOKENS):
            logits, *present = session.run(None, {"input_ids": np.array([new]), **past})
            past = dict(zip(past, present, strict=True))
            new = [logits[0, -1].argmax()]

    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(export(PACKAGED, folder, format="onnx")))
        session = onnxruntime.InferenceSession(f"{folder}/decode.onnx")
    ours = functools.partial(trained.generate, "The", max_tokens=TOKENS, temperature=0)
    times = take_turns(15, ours=ours, onnx=functools.partial(decode, session))
    show("speed of ONNX over generate's", times["ours"], times["onnx"])


if __name__ == "__main__":
    truncated_memory()
    early_exit(sys.argv[1])
    onnx_decoding()
