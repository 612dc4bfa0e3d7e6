"""What every format must provide."""

from typing import ClassVar, NamedTuple

from ...aliases import Settings
from ...config import ModelConfig
from ...data import Tokenizer
from ...inference.trained import TrainedModel
from ...models import Params
from ...models.spec import ModelSpec
from ...parts import Part, Registry
from ...workdir import Record

Files = dict[str, bytes | str]


class Compression(NamedTuple):
    quantize: str | None
    prune: float


class Written(NamedTuple):
    files: Files
    weights_file: str
    lossy: Params | None = None  # The parameters as they read back, if they have changed.


class Format(Part):
    usage: ClassVar[str]  # Python that opens FOLDER, for the model card.

    @classmethod
    def check(cls, config: ModelConfig, compression: Compression) -> None:
        """Refuses what it cannot hold, before the weights are read."""

    @classmethod
    def write(cls, trained: TrainedModel, record: Record, compression: Compression) -> Written:
        raise NotImplementedError

    @classmethod
    def read_settings(cls, name: str) -> Settings:
        """The model keys of `FORMAT:name`. Without this, the format is no such source."""
        raise NotImplementedError

    @classmethod
    def read(cls, name: str, spec: ModelSpec) -> tuple[Params, Tokenizer]:
        raise NotImplementedError


FORMATS = Registry(Format, __package__, "--format={}")


def foreign_source(source: str) -> tuple[type[Format], str] | None:
    """The format and the name in `FORMAT:NAME`; None for a folder, which `load` reads."""
    prefix, colon, name = source.partition(":")
    found = FORMATS.parts.get(prefix) if colon else None
    return (found, name) if found and "read_settings" in vars(found) else None
