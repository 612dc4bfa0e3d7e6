"""`train.distill_from`: the model whose predictions a run learns."""

from dataclasses import dataclass

from ..config import Config, at_length, build_model
from ..data import Tokenizer
from ..errors import UserError
from ..inference.stored import Stored, open_at_step
from ..models import LanguageModel, Params


@dataclass(frozen=True)
class Teacher:
    source: str
    folder: Stored
    step: int
    model: LanguageModel

    def params(self) -> Params:
        return self.folder.weights(self.model, self.step)[0]

    def check_tokenizer(self, students: Tokenizer) -> None:
        if not self.folder.tokenizer().has_tokens_of(students):
            place = getattr(self.folder, "name", self.folder.path)
            raise UserError(
                f"The teacher {self.source} has other tokens than this run. Set "
                f"data.tokenizer={place}."
            )


def open_teacher(config: Config, trust_code: bool = False) -> Teacher | None:
    source, ours, length = config.train.distill_from, config.model, config.data.seq_len
    if not source:
        return None
    folder, step = open_at_step(source)
    record = folder.trusted_record(trust_code, "model.")
    m = at_length(record.config.model, length).replace(dtype=ours.dtype, backend=ours.backend)
    if 0 < m.max_positions < length:
        raise UserError(f"The teacher {source} reads {m.max_positions} tokens: lower data.seq_len.")
    model = build_model(m, record.corpus["vocabulary"])
    if config.data.pack and not all(x.part.cuts_at_examples for x in model.spec.core.block.mixers):
        raise UserError(f"The teacher {source} cannot keep packed examples apart: drop data.pack.")
    return Teacher(source, folder, folder.check_step(step), model)
