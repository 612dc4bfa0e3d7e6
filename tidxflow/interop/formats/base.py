"""What every format must provide."""

from typing import NamedTuple

from ...config import ModelConfig
from ...inference.scoring import Scorer
from ...inference.trained import TrainedModel
from ...models import Params
from ...parts import Part, Registry
from ...workdir import Record

Files = dict[str, bytes | str]


class Compression(NamedTuple):
    quantize: str | None
    prune: float


class Written(NamedTuple):
    files: Files
    model_files: tuple[str, ...]  # Those that count as its size.
    lossy: Params | None = None  # The parameters as they read back, if they have changed.
    scorer: Scorer | None = None  # For a format that computes in its own way.


class Format(Part):
    @classmethod
    def usage(cls, trained: TrainedModel) -> str:
        """Python that opens FOLDER, for the model card."""
        raise NotImplementedError

    @classmethod
    def check(cls, config: ModelConfig, compression: Compression) -> None:
        """Refuses what it cannot hold, before the weights are read."""

    @classmethod
    def write(cls, trained: TrainedModel, record: Record, compression: Compression) -> Written:
        raise NotImplementedError


FORMATS = Registry(Format, __package__, "--format={}")
