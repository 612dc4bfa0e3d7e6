"""The folder of an export: its model card, and writing it whole."""

from etils import epath

from ..aliases import JsonObject
from ..errors import UserError
from ..inference.trained import TrainedModel
from ..workdir import Record
from ..workdir.storage import write_whole
from .formats.base import Files

# Lists the files of an export until all are written, so that a second try may replace them.
_UNFINISHED = ".tidxflow-unfinished"


def model_card(trained: TrainedModel, record: Record, result: JsonObject, usage: str) -> str:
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
        f"Made with tidxflow. Losses are nats per token on the validation split.\n\n{rows}\n\n"
        f"```python\n{usage}\n```\n\n"
        "It is a research model. It may repeat its corpus, whose licence may apply to it.\n"
    )


def leftovers(target: epath.Path) -> list[epath.Path]:
    """The files of a failed export. Anything else in the folder is someone's, and is refused."""
    marker, allowed = target / _UNFINISHED, [_UNFINISHED]
    allowed += marker.read_text().splitlines() if marker.exists() else []
    allowed += [f".{name}.partial" for name in allowed]
    found = list(target.iterdir()) if target.is_dir() else [target] * target.exists()
    if any(path == target or path.name not in allowed for path in found):
        raise UserError(f"{target} is not an empty folder. Choose another --output.")
    return [path for path in found if path != marker]


def write_folder(target: epath.Path, files: Files) -> None:
    for path in leftovers(target):
        path.unlink()
    write_whole(target / _UNFINISHED, "\n".join(files))
    for name, content in files.items():
        write_whole(target / name, content)
    (target / _UNFINISHED).unlink()
