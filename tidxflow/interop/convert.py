"""The `convert` job: a shared model from an unshared one, with no training."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Callable

import jax

from ..aliases import JsonObject, Location, Settings
from ..config import Config, build_model, resolve
from ..config.resolve import with_other_data
from ..config.schema import FIELDS
from ..data import AnySplit, prepare
from ..data.batches import TrainingBatches
from ..errors import UserError
from ..inference.scoring import Scorer
from ..inference.stored import Stored, open_stored
from ..inference.trained import TrainedModel, load
from ..models import SOURCES, LanguageModel, count_parameters, parameters
from ..workdir import Record
from ..workdir.storage import as_path
from .folders import leftovers, model_card, write_folder
from .formats import Compression
from .formats.tidxflow import Tidxflow
from .tying import Grams, input_grams, tie

log = logging.getLogger(__name__)
_LAYOUT = ("prelude", "core_blocks", "coda", "unshared_ends", "loops", "depth")
_TOKENS_PER_CALL = 2048
_KEEP_STEPS, _MOST_KEPT = 1000, 4  # `basis_keep` is searched in thousandths, up to 4.


def block_parameters(model: LanguageModel) -> int:
    """All but the tables and the final norm."""
    return sum(map(count_parameters, model.segments.values()))


def shared_config(source: Config, keys: Settings) -> Config:
    """The source's model with these keys, and the training settings of a new run."""
    old, core = source.model, build_model(source.model, 1).segments["core"]
    free = {*SOURCES.declared, "sharing", *["time_features"] * (not old.generated_norms)}
    for key in keys:
        if key.removeprefix("model.") not in (*free, *_LAYOUT, "options"):
            raise UserError(
                f"convert changes only how layers are shared, and {key} is the source's."
            )
    sharing = keys.get("model.sharing", old.sharing)
    dropped = {"loops", "lora_rank", *(free if sharing != old.sharing else ())}
    kept = {k: v for k, v in dataclasses.asdict(old).items() if k not in dropped}
    kept |= {"backend": "auto", "gate_hidden": kept.get("gate_hidden", 0)}
    if sharing == "low_rank" and not core.spec.block.source.part.is_constant:
        kept["own_vectors"] = True
    # A named model's own way of drawing loops may not suit the new weights.
    rest = {"data": dataclasses.asdict(source.data), "train": dataclasses.asdict(Config().train)}
    config = resolve({"seed": source.seed, "model": kept} | rest, keys)
    new = config.model
    if new.depth != old.depth:
        raise UserError(
            f"The source has {old.depth} layers, and this prelude, core_blocks × loops and coda "
            f"make {new.depth}."
        )
    is_moved = (new.ends, new.core_blocks) != (old.ends, old.core_blocks)
    if is_moved and not (core.spec.is_plain and core.rule.step_size == 1):
        raise UserError("This model's loops are no plain layers, so its layout cannot change.")
    return config


def keeping(share: float, source: Config, keys: Settings) -> Config:
    """With the largest ranks that leave at most this share of the block parameters."""
    config = shared_config(source, keys)
    name = SOURCES.find(config.model.sharing).size_option
    if not name or keys.keys() & {"model.rank", f"model.{name}"}:
        raise UserError(
            "--keep chooses the ranks itself, for "
            f"{SOURCES.naming(lambda part: bool(part.size_option))}."
        )
    is_whole = isinstance(FIELDS[f"model.{name}"].default, int)

    def sized(size: int) -> Config:
        return config.updated({f"model.{name}": size if is_whole else size / _KEEP_STEPS})

    def left(size: int) -> float:
        return block_parameters(build_model(sized(size).model, 1)) / whole

    whole = block_parameters(build_model(source.model, 1))
    sizes = range(1, 1 + (config.model.width if is_whole else _MOST_KEPT * _KEEP_STEPS))
    if not math.isfinite(share) or not (size := bisect.bisect_right(sizes, share, key=left)):
        raise UserError(
            f"--keep must be at least {math.ceil(1000 * left(1)) / 1000} for this layout."
        )
    return sized(size)


def _corpus(
    folder: Stored, record: Record, is_other: bool
) -> tuple[JsonObject, Callable[[str], AnySplit] | None]:
    """Its description, and what gives its splits."""
    if is_other:
        dataset = prepare(record.config.data, folder.tokenizer())
        dataset.check_length(record.config.data.seq_len)
        return dataset.describe(), dataset.split
    if not folder.has_corpus:
        log.warning("With no corpus the bare weights are fitted, which is far worse. See --help.")
    return record.corpus, folder.split if folder.has_corpus else None


def calibrate(model: LanguageModel, config: Config, split: AnySplit, tokens: int) -> list[Grams]:
    rows = max(min(_TOKENS_PER_CALL, tokens) // config.data.seq_len, 1)
    steps = math.ceil(tokens / (rows * config.data.seq_len))
    settings = {"train.batch_size": rows, "train.steps": steps}
    batches = TrainingBatches(split, config.updated(settings))
    log.info("Fitting to %s training tokens.", f"{steps * rows * config.data.seq_len:,}")
    return input_grams(model, map(batches.read, range(1, steps + 1)))


def convert(
    workdir: Location,
    output: Location,
    overrides: Settings,
    *,
    step: str = "latest",
    keep: float | None = None,
    calibration_tokens: int = 32768,
    eval_windows: int = 0,
    trust_code: bool = False,
) -> JsonObject:
    folder, target = open_stored(workdir), as_path(output)
    record = folder.trusted_record(trust_code, ("model.", "data."))
    keys = {key: value for key, value in overrides.items() if key.startswith("model.")}
    if not keys:
        raise UserError("Say how to share, such as --config.model.sharing=low_rank.")
    data = {key: value for key, value in overrides.items() if key not in keys}
    old = with_other_data(record.config, data, "convert")
    config = shared_config(old, keys) if keep is None else keeping(keep, old, keys)
    leftovers(target)
    corpus, split = _corpus(
        folder, Record(old, record.corpus), bool(data.keys() - {"data.seq_len"})
    )
    loaded = load(folder, step, trust_code=trust_code)
    old = dataclasses.replace(old, model=old.model.replace(backend="auto"))
    source = TrainedModel(old, loaded.tokenizer, parameters(loaded.model), loaded.step)

    grams, core = None, source.model.segments["core"]
    if split and calibration_tokens and core.rule.has_fixed_depth:
        grams = calibrate(source.model, old, split("train"), calibration_tokens)
    params = tie(source.model, build_model(config.model, corpus["vocabulary"]), grams, config.seed)
    del grams
    made = TrainedModel(config, source.tokenizer, jax.device_put(params), source.step)

    def loss(trained: TrainedModel) -> float | None:
        scorer, params = Scorer(trained.model, trained.config), parameters(trained.model)
        return split and scorer.evaluate(params, split("validation"), limit=eval_windows)["loss"]

    result = {
        "parameters": count_parameters(made.model),
        "block_parameters": block_parameters(made.model),
        "source_block_parameters": block_parameters(source.model),
        "loss_before": loss(source),
        "loss": loss(made),
    }
    record = Record(config, corpus, export={"converted": True})
    files = Tidxflow.write(made, record, Compression(None, 0.0)).files
    origin = {"converted_from": str(workdir) if folder.is_read_only else folder.path.name}
    card = model_card(made, record, origin | result, Tidxflow.usage(made))
    write_folder(target, {"README.md": card} | files)
    return {"output": str(target)} | result
