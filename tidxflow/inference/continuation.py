"""The text that follows a prompt, as its tokens are sampled."""

from typing import NamedTuple

import numpy as np

from ..data import Tokenizer
from .generation import Row, Sampling

_SEEN = 8  # Tokens before a new one, on which its spacing may depend.


class Habits(NamedTuple):
    """What a model learned from pairs of a prompt and a completion."""

    ends_at_line: bool = False  # A line break ended each completion, and came nowhere else.
    joins: bool = False  # A token could reach from the end of a prompt into its completion.


NO_HABITS = Habits()


def _open_end(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """A prompt's last tokens, if one longer token could stand for them and what follows."""
    for count in range(min(_SEEN, len(ids) - (not tokenizer.start_ids)), 0, -1):
        if _extensions(tokenizer, ids[-count:]).any():
            return ids[-count:]
    return []


def _extensions(tokenizer: Tokenizer, ids: list[int]) -> np.ndarray:
    begun = b"".join(tokenizer.token_bytes[i] for i in ids)
    return np.array([own.startswith(begun) and own != begun for own in tokenizer.token_bytes])


class Continuation(Row):
    """The prompt and `text` together are what all the tokens decode to."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: str, sampling: Sampling, habits: Habits = NO_HABITS
    ) -> None:
        ids = tokenizer.encode(prompt)
        self._redone = _open_end(tokenizer, ids) if habits.joins else []
        begun = [*tokenizer.start_ids, *ids[: len(ids) - len(self._redone)]]
        new_document = tokenizer.encode("\n") if tokenizer.end_id is None else [tokenizer.end_id]
        super().__init__(begun or new_document or [0], sampling)
        self._tokenizer, self._habits, self._text = tokenizer, habits, ""
        self._shown = ids[: len(ids) - len(self._redone)][-_SEEN:]
        self._known = len(tokenizer.decode(self._shown + self._redone))
        self._held: list[int] = []  # They end in the middle of a character.

    def choose(self, logits: np.ndarray) -> int:
        if self._redone:  # They are chosen again, or a token that begins with them is.
            fits = _extensions(self._tokenizer, self._redone)
            fits[self._redone[0]] = True
            logits = np.where(fits, logits, -np.inf)
        return super().choose(logits)

    def append(self, token: int) -> None:
        if self._redone[:1] == [token]:  # Nothing new, so it does not count.
            self._shown.append(self._redone.pop(0))
            return
        super().append(token)
        self._redone, is_end = [], token in self._tokenizer.end_ids
        self._held += [] if is_end else [token]
        self.is_done |= is_end
        new = self._tokenizer.decode(self._shown + self._held)[self._known :]
        if new.endswith("\ufffd") and not self.is_done:
            return
        self._shown, self._held = self._held, []
        self._known = len(self._tokenizer.decode(self._shown))
        searched = max(len(self._text) - self._reach, 0)
        self._text += new
        ends = [self._text.find(stop, searched) for stop in self.sampling.stop]
        if self._habits.ends_at_line and "\n" in new:
            ends.append(self._text.index("\n") + 1)
        if found := [end for end in ends if end >= 0]:
            self._text, self.is_done = self._text[: min(found)], True

    @property
    def _reach(self) -> int:
        """How many of the last characters may yet turn out to begin a stop."""
        return max(map(len, self.sampling.stop), default=1) - 1

    @property
    def text(self) -> str:
        """As far as it is certain."""
        return self._text if self.is_done else self._text[: max(len(self._text) - self._reach, 0)]
