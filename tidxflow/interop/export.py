"""Writes a checkpoint as a folder to share: weights, config, tokenizer and a model card."""

import jax
from etils import epath

from ..aliases import JsonObject, Location
from ..errors import UserError
from ..inference.scoring import Scorer
from ..inference.trained import TrainedModel, load
from ..models import count_parameters, parameters
from ..workdir import Record, Workdir
from ..workdir.storage import as_path, write_whole
from .formats import FORMATS, Compression
from .formats.base import Files

# Lists the files of an export until all are written, so that a second try may replace them.
_UNFINISHED = ".tidxflow-unfinished"


def _model_card(trained: TrainedModel, record: Record, result: JsonObject, usage: str) -> str:
    m = trained.config.model
    facts = {
        "Model": f"{m.name}: {' and '.join(m.mixers)}; sharing {m.sharing}; {m.step} steps",
        "Size": f"width {m.width}, depth {m.depth}, context {trained.config.data.seq_len}",
        "Corpus": f"{record.corpus['name'].rsplit('/', 1)[-1]} ({record.corpus['fingerprint']})",
        "Tokenizer": f"{trained.tokenizer.kind}, {trained.tokenizer.vocab_size} tokens",
    }
    facts |= {key.replace("_", " ").capitalize(): value for key, value in result.items() if value}
    rows = "\n".join(f"    {name}: {value}" for name, value in facts.items())
    return (
        f"---\npipeline_tag: text-generation\n---\n\n# A {m.name} language model\n\n"
        f"Trained with tidxflow. Losses are nats per token on the validation split.\n\n{rows}\n\n"
        f"```python\n{usage}\n```\n\n"
        "It is a research model. It may repeat its corpus, whose licence may apply to it.\n"
    )


def _leftovers(target: epath.Path) -> list[epath.Path]:
    """The files of a failed export. Anything else in the folder is someone's, and is refused."""
    marker, allowed = target / _UNFINISHED, [_UNFINISHED]
    allowed += marker.read_text().splitlines() if marker.exists() else []
    allowed += [f".{name}.partial" for name in allowed]
    found = list(target.iterdir()) if target.is_dir() else [target] * target.exists()
    if any(path == target or path.name not in allowed for path in found):
        raise UserError(f"{target} is not an empty folder. Choose another --output.")
    return [path for path in found if path != marker]


def _write_folder(target: epath.Path, files: Files) -> None:
    for path in _leftovers(target):
        path.unlink()
    write_whole(target / _UNFINISHED, "\n".join(files))
    for name, content in files.items():
        write_whole(target / name, content)
    (target / _UNFINISHED).unlink()


def export(
    workdir: Location,
    output: Location,
    step: str = "latest",
    format: str = "tidxflow",
    quantize: str | None = None,
    prune: float = 0.0,
    trust_code: bool = False,
) -> JsonObject:
    folder, target = Workdir(workdir), as_path(output)
    writer, compression = FORMATS.find(format), Compression(quantize, prune)
    record = folder.trusted_record(
        trust_code, ("model.", "data.") if any(compression) else "model."
    )
    if not 0 <= prune < 1:
        raise UserError(f"--prune must be at least 0 and below 1, not {prune}.")
    _leftovers(target)
    writer.check(record.config.model, compression)
    trained = load(workdir, step, trust_code=trust_code)
    summary, size = folder.summary() or {}, count_parameters(trained.model)
    loss = summary["loss"] if summary.get("step") == trained.step else None
    result = {"format": format, "step": trained.step, "parameters": size}

    files, weights_file, lossy = writer.write(trained, record, compression)
    if lossy:
        scorer, split = Scorer(trained.model, trained.config), folder.split("validation")
        before = loss or scorer.evaluate(parameters(trained.model), split)["loss"]
        result |= compression._asdict() | {"loss_before": before}
        loss = scorer.evaluate(jax.device_put(lossy), split)["loss"]
    result |= {"loss": loss, "bytes": len(files[weights_file]), "float32_bytes": 4 * size}
    _write_folder(target, {"README.md": _model_card(trained, record, result, writer.usage)} | files)
    return {"output": str(target)} | result
