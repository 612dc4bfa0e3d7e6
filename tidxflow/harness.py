"""The model type `tidxflow` for lm-evaluation-harness. Importing this module registers it.

`python -m tidxflow.harness` is the harness's own command line, with that type added.
"""

from collections.abc import Sequence
from typing import Any

from . import process

process.skip_absent_accelerators()

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. Install the extra: pip install ".[lm-eval]"') from None

from .errors import UserError, unknown
from .inference.continuation import Continuation
from .inference.generation import Sampling
from .inference.scoring import Scores
from .inference.trained import load
from .models import parameters

_MOST_GENERATED = 256  # The harness's own default.
_DRAWING = ("temperature", "top_k", "top_p")
Pair = tuple[list[int], list[int]]  # A context, and its continuation.


@register_model("tidxflow")
class Harnessed(TemplateLM):
    """`workdir`, `step`, `loops`, `depth` and `trust_code` are those of `tidxflow.load`.

    `batch_size` is of generation; scoring sizes its own batches, and jax chooses the device.
    """

    def __init__(
        self,
        workdir: str = "",
        step: str | int = "latest",
        loops: int | None = None,
        depth: int | None = None,
        trust_code: bool = False,
        exit_threshold: float = 0.0,
        seed: int = 0,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__()
        if not workdir:
            raise UserError("Name the model: --model_args workdir=DIR.")
        self.trained = load(str(workdir), step, depth=depth, loops=loops, trust_code=trust_code)
        self.max_length = self.trained.config.data.seq_len
        self._exit_threshold, self._seed = exit_threshold, seed
        self._rows = int(str(batch_size)) if str(batch_size).isdecimal() else max_batch_size or 16

    @property
    def eot_token_id(self) -> int:
        tokenizer = self.trained.tokenizer
        return (*tokenizer.end_ids, *tokenizer.encode("\n"), 0)[0]

    @property
    def prefix_token_id(self) -> int:
        return (*self.trained.tokenizer.start_ids, self.eot_token_id)[0]

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        start, ids = list(self.trained.tokenizer.start_ids), self.trained.tokenizer.encode(string)
        return ids if add_special_tokens is False or ids[: len(start)] == start else start + ids

    def _scores(self, pairs: Sequence[Pair]) -> list[Scores]:
        sequences = []
        for context, continuation in pairs:
            room = max(self.max_length + 1 - len(continuation), 1)
            seen = (context or [self.prefix_token_id])[-room:]
            sequences.append((seen + continuation, len(seen)))
        return self.trained._scorer.continuations(parameters(self.trained.model), sequences)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        found = self._scores([request[1:] for request in requests])
        answers = [(float(s.log_probs.sum(dtype="f8")), bool(s.is_likeliest.all())) for s in found]
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("loglikelihood", request[0], answer)
        return answers

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        def windows(text: str) -> list[Pair]:
            ids = self.tok_encode(text)
            rolling = get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1)
            return list(map(make_disjoint_window, rolling))

        by_text = [windows(request.args[0]) for request in requests]
        scores = iter(self._scores([pair for own in by_text for pair in own]))
        totals = [
            float(sum(next(scores).log_probs.sum(dtype="f8") for _ in own)) for own in by_text
        ]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def _row(self, prompt: str, given: dict[str, Any], number: int) -> Continuation:
        options = dict(normalize_gen_kwargs(given, _MOST_GENERATED))
        count, stop = options.pop("max_gen_toks"), tuple(filter(None, options.pop("until")))
        for name in options.keys() - {"do_sample", *_DRAWING}:
            raise unknown("generation option", name, _DRAWING)
        drawing: dict[str, Any] = {"temperature": 0.0} | {
            name: options[name] for name in _DRAWING if name in options
        }
        seed = self._seed + number  # Repeats of one request are to differ.
        sampling = Sampling(
            count, seed=seed, stop=stop, exit_threshold=self._exit_threshold, **drawing
        )
        row = self.trained._begin(prompt, sampling)
        if count < self.max_length:  # As its `hf` back end does, to leave room for the answer.
            row.prompt = row.prompt[count - self.max_length :]
        return row

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        rows = [self._row(r.args[0], r.args[1], i) for i, r in enumerate(requests)]
        self.trained._finish(rows, self._rows)
        for request, row in zip(requests, rows, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, row.text)
        return [row.text for row in rows]


if __name__ == "__main__":
    try:
        cli_evaluate()
    except UserError as error:
        raise SystemExit(f"Error: {error}") from None
