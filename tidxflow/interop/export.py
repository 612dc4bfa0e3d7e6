"""Writes a checkpoint as a folder to share: weights, config, tokenizer and a model card."""

import jax

from ..aliases import JsonObject, Location
from ..errors import UserError
from ..inference.scoring import Scorer
from ..inference.stored import open_stored
from ..inference.trained import load
from ..models import count_parameters, parameters
from ..workdir.storage import as_path
from .folders import leftovers, model_card, write_folder
from .formats import FORMATS, Compression


def export(
    workdir: Location,
    output: Location,
    step: str = "latest",
    format: str = "tidxflow",
    quantize: str | None = None,
    prune: float = 0.0,
    trust_code: bool = False,
) -> JsonObject:
    folder, target = open_stored(workdir), as_path(output)
    writer, compression = FORMATS.find(format), Compression(quantize, prune)
    record = folder.trusted_record(
        trust_code, ("model.", "data.") if any(compression) else "model."
    )
    if not 0 <= prune < 1:
        raise UserError(f"--prune must be at least 0 and below 1, not {prune}.")
    leftovers(target)
    writer.check(record.config.model, compression)
    trained = load(workdir, step, trust_code=trust_code)
    summary, size = folder.summary() or {}, count_parameters(trained.model)
    loss = summary["loss"] if summary.get("step") == trained.step else None
    result = {"format": format, "step": trained.step, "parameters": size}

    files, counted, lossy, their_scorer = writer.write(trained, record, compression)
    result |= compression._asdict() | {"loss_before": None} if any(compression) else {}
    if any(compression) and folder.has_corpus:
        scorer, split = Scorer(trained.model, trained.config), folder.split("validation")
        result["loss_before"] = loss or scorer.evaluate(parameters(trained.model), split)["loss"]
        loss = (their_scorer or scorer).evaluate(jax.device_put(lossy or {}), split)["loss"]
    stored = sum(len(files[name]) for name in counted)
    result |= {"loss": loss, "bytes": stored, "float32_bytes": 4 * size}
    write_folder(
        target, {"README.md": model_card(trained, record, result, writer.usage(trained))} | files
    )
    return {"output": str(target)} | result
