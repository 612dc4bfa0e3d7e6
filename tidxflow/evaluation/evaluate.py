"""Scores one checkpoint of a run, or an exported model, on a split."""

import contextlib
import dataclasses
from collections.abc import Sequence

import jax

from ..aliases import JsonObject, Location, Settings
from ..config import Config, DataConfig, build_model, build_task
from ..config.build import plan_execution
from ..config.other_data import with_other_data
from ..data import AnySplit, Generated, prepare
from ..data.sudoku_table import SudokuTable
from ..errors import UserError
from ..inference.compression import pack, stored_bytes, unpack
from ..inference.context_limit import check_context_fits
from ..inference.corpus import choose_corpus
from ..inference.placement import scoring_mesh
from ..inference.scoring import Scorer
from ..inference.stored import Stored, open_stored
from ..inference.trained import local_config
from ..models import Params, declared


@dataclasses.dataclass(frozen=True)
class Request:
    """What to score.

    Attributes:
        stride: Tokens between the starts of windows; 0 for the default.
        depth: A depth at which to run the model, in place of its own.
        loops: Loop counts, at each of which to run it.
        data: `data.*` keys that change the corpus or its lengths.
        quantize: "int8" or "int4", to round the weights as an export does.
    """

    split: str = "validation"
    stride: int = 0
    depth: int | None = None
    loops: Sequence[int] = ()
    data: Settings = dataclasses.field(default_factory=dict)
    quantize: str | None = None


def _table_split(folder: Stored, data: DataConfig, request: Request, trust_code: bool) -> AnySplit:
    """The run's own table keeps its splits, wherever it now lies. Another is scored whole."""
    if not request.data:
        return folder.split(request.split, trust_code)
    record = folder.record()
    if record.config.data.is_sudoku_table:
        with contextlib.suppress(UserError):  # A table that cannot be trained on is not the run's.
            own = prepare(dataclasses.replace(data, holdout=record.config.data.holdout))
            if own.describe()["fingerprint"] == record.corpus["fingerprint"]:
                return own.split(request.split)
    return Generated(SudokuTable(data, request.split), request.split, data.task_length)


def _choose_split(
    folder: Stored, config: Config, request: Request, trust_code: bool
) -> tuple[str, AnySplit]:
    """The corpus's name, and the split to score."""
    if config.data.is_sudoku_table:
        return config.data.path, _table_split(folder, config.data, request, trust_code)
    if config.data.is_task:
        task = build_task(config.data)
        return config.data.name, Generated(task, request.split, config.data.task_length)
    corpus = choose_corpus(folder, config.data, request.data, trust_code, request.split)
    return corpus.description["name"], corpus.split(request.split)


def _loop_counts(trained: Config, evaluated: Config, request: Request) -> list[int | None]:
    """The loop counts to score. None stands for the model's own, or that of `request.depth`."""
    if request.loops:
        return list(request.loops)
    growth = evaluated.data.task_length - trained.data.task_length
    if growth and trained.train.loop_sampling == "length" and not request.depth:
        return [max(evaluated.model.loops + growth, 1)]  # As in training, they follow the size.
    return [None]


class Evaluator:
    """Scores weights on one split, at each of the requested loop counts, on all devices."""

    def __init__(self, folder: Stored, request: Request, trust_code: bool) -> None:
        record = folder.trusted_record(trust_code, ("model.", "data."))
        config = with_other_data(record.config, request.data, "eval")
        evaluated_record = dataclasses.replace(record, config=config)
        vocab_size = folder.tokenizer().vocab_size

        self._folder = folder
        self._mesh = scoring_mesh(build_model(config.model, vocab_size))
        models = []
        self._scorers = {}
        self._flops = {}
        for loops in _loop_counts(record.config, config, request):
            local = local_config(evaluated_record, request.depth, loops)
            model = build_model(local.model, vocab_size, plan_execution(local.model, self._mesh))
            models.append(model)
            self._scorers[loops] = Scorer(model, local, self._mesh)
            self._flops[loops] = model.inference_flops(config.data.seq_len)

        self.model = models[0]  # The same weights fit all of them.
        if config.data.seq_len > record.config.data.seq_len:
            check_context_fits(self.model, config.data.seq_len, self._mesh)
        self._request = request
        self._corpus, self._split = _choose_split(folder, config, request, trust_code)

    def weights(self, step: str | int) -> tuple[Params, int]:
        """Reads the weights of "latest", "best" or a numbered step onto the devices."""
        params, chosen_step = self._folder.weights(self.model, step, self._mesh)
        if self._request.quantize:
            tensors = declared(self.model)
            stored = pack(jax.device_get(params), tensors, self._request.quantize, prune=0)
            shardings = {name: x.sharding for name, x in params.items()}
            del params  # The devices may have no room for two copies.
            params = jax.device_put(unpack(stored, tensors), shardings)
        return params, chosen_step

    def __call__(self, params: Params, step: int) -> JsonObject:
        """Returns what `eval` prints for the weights of `step`."""
        rows = []
        for loops, scorer in self._scorers.items():
            row: JsonObject = {"loops": loops} if loops else {}
            row |= scorer.evaluate(params, self._split, self._request.stride)
            row["flops_per_token"] = self._flops[loops]
            rows.append(row)

        result: JsonObject = {"step": step, "corpus": self._corpus, "split": self._request.split}
        if quantize := self._request.quantize:
            result |= {"quantize": quantize, "bytes": stored_bytes(declared(self.model), quantize)}
        if len(rows) == 1:
            result |= rows[0]
        if self._request.loops:
            result["by_loops"] = rows
        return result


def evaluate(
    workdir: Location,
    step: str = "latest",
    request: Request | None = None,
    trust_code: bool = False,
) -> JsonObject:
    """Scores the checkpoint that `step` names: "latest", "best" or a number."""
    folder = open_stored(workdir)
    evaluator = Evaluator(folder, request or Request(), trust_code)
    params, chosen_step = evaluator.weights(step)
    return evaluator(params, chosen_step)
