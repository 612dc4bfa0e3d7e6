"""Tokenizers, and the file in which a run keeps its own."""

import functools
import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..aliases import JsonObject
from ..errors import UserError, unknown

TOKENIZER_FILE = "tokenizer.json"
UNKNOWN, END_OF_LINE, END_OF_TEXT = "<unk>", "<eos>", "<|endoftext|>"


def _byte_alphabet() -> list[str]:
    """The printable stand-in for each byte, as in GPT-2's vocabulary."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


class Tokenizer:
    """Turns text into token ids and back."""

    kind: str
    vocab_size: int
    end_id: int | None = None  # Without an end token, a line break ends a document.
    start_ids: tuple[int, ...] = ()  # They begin each document.
    definition: Any = None

    @property
    def end_ids(self) -> tuple[int, ...]:
        """Any of them ends a generated text."""
        return () if self.end_id is None else (self.end_id,)

    def encode(self, text: str) -> list[int]:
        return self.encode_all([text])[0].tolist()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        raise NotImplementedError

    def encode_together(self, texts: Sequence[str]) -> tuple[list[np.ndarray], bool]:
        """The tokens of the joined texts, by the text in which each ends; and if one spans two."""
        return self.encode_all(texts), False

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are not valid UTF-8 become U+FFFD."""
        return b"".join(self.token_bytes[i] for i in ids).decode(errors="replace")

    def keeps(self, text: str, ids: np.ndarray) -> bool:
        """Whether `ids` still hold all of `text`."""
        return self.decode(ids.tolist()) == text

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """What each token stands for. Vocabularies are matched by these."""
        raise NotImplementedError

    def to_json(self) -> str:
        return json.dumps({"kind": self.kind, "definition": self.definition}, sort_keys=True)

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]

    def has_tokens_of(self, other: "Tokenizer") -> bool:
        """Whether the two give any text the same ids."""
        return self.fingerprint == other.fingerprint

    def to_huggingface(self) -> Any:
        """The same tokenizer as a `tokenizers.Tokenizer`."""
        raise NotImplementedError


class Bytes(Tokenizer):
    kind, vocab_size = "byte", 256

    def __init__(self, definition: None = None) -> None:
        pass

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(errors="surrogateescape"), np.uint8) for text in texts]

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return [bytes([byte]) for byte in range(256)]

    def to_huggingface(self) -> Any:
        from tokenizers import models

        return byte_level(models.BPE({char: i for i, char in enumerate(_byte_alphabet())}, []))


class Characters(Tokenizer):
    """One token per character of the corpus. Other characters are dropped."""

    kind = "char"

    def __init__(self, definition: list[str]) -> None:
        self.definition, self.vocab_size = definition, len(definition)
        self._ids = np.full(0x110000, -1, np.int32)
        self._ids[[ord(char) for char in definition]] = np.arange(len(definition))

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        points = (np.frombuffer(t.encode("utf-32-le", "surrogatepass"), "<u4") for t in texts)
        return [ids[ids >= 0] for ids in (self._ids[p] for p in points)]

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return [char.encode() for char in self.definition]

    def to_huggingface(self) -> Any:
        from tokenizers import Tokenizer, decoders, models

        result = Tokenizer(models.BPE({char: i for i, char in enumerate(self.definition)}, []))
        result.decoder = decoders.Fuse()
        return result


class Words(Tokenizer):
    """Splits at white space, with `<eos>` for each line break and `<unk>` for other words."""

    kind = "word"

    def __init__(self, definition: list[str]) -> None:
        self.definition, self.vocab_size = definition, len(definition)
        self._ids = {word: i for i, word in enumerate(definition)}

    @staticmethod
    def split(text: str) -> list[str]:
        return text.replace("\n", f" {END_OF_LINE} ").split()

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        find, unknown = self._ids.get, self._ids[UNKNOWN]
        return [np.array([find(word, unknown) for word in self.split(t)], np.int32) for t in texts]

    def keeps(self, text: str, ids: np.ndarray) -> bool:
        return all(word in self._ids for word in self.split(text))

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return [b"\n" if word == END_OF_LINE else f" {word}".encode() for word in self.definition]

    def to_huggingface(self) -> Any:
        from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

        result = Tokenizer(models.WordLevel(self._ids, UNKNOWN))
        result.normalizer = normalizers.Replace("\n", f" {END_OF_LINE} ")
        result.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return result


class Symbols(Tokenizer):
    """A task's tokens, written with spaces between."""

    kind = "symbols"

    def __init__(self, definition: list[str]) -> None:
        self.definition, self.vocab_size = definition, len(definition)
        self._ids = {symbol: i for i, symbol in enumerate(definition)}

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        try:
            return [np.array([self._ids[s] for s in text.split()], np.int32) for text in texts]
        except KeyError as error:
            raise unknown("symbol", error.args[0], self.definition) from None

    def keeps(self, text: str, ids: np.ndarray) -> bool:
        return True

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return [f" {symbol}".encode() for symbol in self.definition]

    def to_huggingface(self) -> Any:
        from tokenizers import Tokenizer, models, pre_tokenizers

        result = Tokenizer(models.WordLevel(self._ids))
        result.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return result


def _built(definition: JsonObject) -> Any:
    import tokenizers

    return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


class HuggingFace(Tokenizer):
    """Any `tokenizers` definition, our own trained BPE included.

    Its key "declared" holds the `start_ids`, `end_ids` and `vocab_size` that the files around it
    give, where they are not what the definition alone suggests.
    """

    kind = "huggingface"
    _END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", END_OF_LINE, "[EOS]", "[SEP]")

    def __init__(self, definition: JsonObject) -> None:
        self.definition = definition | {"truncation": None, "padding": None}
        self._own = {key: value for key, value in self.definition.items() if key != "declared"}
        self._inner, declared = _built(self._own), definition.get("declared", {})
        self.vocab_size = declared.get("vocab_size", max(self._inner.get_vocab().values()) + 1)
        special = {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
        usual = [special[name] for name in self._END_TOKENS if name in special][:1]
        self._end_ids = tuple(declared.get("end_ids", usual))
        self.end_id = next(iter(self._end_ids), None)
        self.start_ids = tuple(declared.get("start_ids", ()))

    @property
    def end_ids(self) -> tuple[int, ...]:
        return self._end_ids

    def declaring(self, **facts: Any) -> "HuggingFace":
        new = {name: value for name, value in facts.items() if value != getattr(self, name)}
        declared = self.definition.get("declared", {}) | new
        return HuggingFace(self._own | {"declared": declared}) if new else self

    def has_tokens_of(self, other: Tokenizer) -> bool:
        return isinstance(other, HuggingFace) and self._own == other._own

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._inner.encode_batch_fast(
            list(map(_valid, texts)), add_special_tokens=False
        )
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    @functools.cached_property
    def _locating(self) -> Any:
        """A post-processor may trim the spaces from tokens' offsets."""
        return _built(self._own | {"post_processor": None})

    def encode_together(self, texts: Sequence[str]) -> tuple[list[np.ndarray], bool]:
        found = self._locating.encode(_valid("".join(texts)), add_special_tokens=False)
        starts, ends = np.array(found.offsets, int).reshape(-1, 2).T
        cuts = np.cumsum([len(text) for text in texts[:-1]])
        spans = ((starts[:, None] < cuts) & (cuts < ends[:, None])).any()
        return np.split(np.array(found.ids, np.int32), np.searchsorted(ends, cuts, "right")), bool(
            spans
        )

    def decode(self, ids: Iterable[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        tokens = [self._inner.id_to_token(i) or "" for i in range(self.vocab_size)]
        byte_of = {char: byte for byte, char in enumerate(_byte_alphabet())}
        if "ByteLevel" not in json.dumps(self.definition.get("decoder")):
            return [token.replace("▁", " ").encode() for token in tokens]
        return [
            bytes(map(byte_of.__getitem__, t)) if set(t) <= byte_of.keys() else t.encode()
            for t in tokens
        ]

    def to_huggingface(self) -> Any:
        return self._inner


def byte_level(model: Any) -> Any:
    """Wraps a BPE model so that it reads and writes any bytes."""
    from tokenizers import Tokenizer, decoders, pre_tokenizers

    result = Tokenizer(model)
    result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    result.decoder = decoders.ByteLevel()
    return result


def read_tokenizer(path: Any) -> Tokenizer:
    """Opens one of our tokenizer files, or one of Hugging Face's."""
    kinds: JsonObject = {c.kind: c for c in (Bytes, Characters, Words, Symbols, HuggingFace)}
    try:
        stored = json.loads(path.read_bytes())
        return (
            kinds[stored["kind"]](stored["definition"]) if "kind" in stored else HuggingFace(stored)
        )
    except Exception as error:  # `tokenizers` raises a bare Exception.
        raise UserError(f"{path} is not a tokenizer file: {error}") from error
