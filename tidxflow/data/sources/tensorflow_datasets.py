"""TFDS, without TensorFlow: our builder for the named corpora, and `tfds:NAME`."""

import contextlib
import functools
import hashlib
import io
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow_datasets as tfds
from filelock import FileLock
from tensorflow_datasets.core import visibility
from tensorflow_datasets.core.utils import gcs_utils

from ...config import DataConfig
from ...errors import UserError
from ...paths import cache_folder, data_folder
from ..readers.fields import choose_fields, documents
from ..readers.naming import SPLITS
from ..text import Piece, Reader
from .source import Source

# TFDS would otherwise contact Google Cloud Storage and list community datasets, unasked.
visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
gcs_utils._is_gcs_disabled = True


class TidxflowText(tfds.core.GeneratorBasedBuilder):
    """A published text corpus. Joined in order, the records are its files, byte for byte."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, readers: Mapping[str, Reader], **options: Any) -> None:
        self._readers = readers
        super().__init__(file_format="array_record", **options)

    def _info(self) -> Any:
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager: Any) -> Any:
        return {split: self._generate_examples(read) for split, read in self._readers.items()}

    def _generate_examples(self, read: Reader) -> Any:
        for i, piece in enumerate(read()):
            yield i, {"text": piece.text}


def _prepare(builder: Any, messages: Any) -> None:
    folder = cache_folder() / "tfds"
    folder.mkdir(parents=True, exist_ok=True)
    # TFDS prints to standard output, which is for results.
    with FileLock(folder / f"{builder.name}.lock"), contextlib.redirect_stdout(messages):
        if builder.is_prepared():
            # A builder reads its splits only when it is made, and another process may have
            # finished preparing them since.
            builder.info.read_from_directory(builder.data_dir)
            return
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )


def _records(builder: Any, split: str) -> Iterator[Any]:
    source = builder.as_data_source(split=split)
    return (source[i] for i in range(len(source)))


def build(name: str, content: list[str], readers: Mapping[str, Reader]) -> dict[str, Reader]:
    """Prepares a named corpus as a TFDS dataset, and returns readers of that."""
    for read in readers.values():  # Here, a missing file's error is not rewrapped by TFDS.
        next(read(), None)
    version = hashlib.sha256("".join(content).encode()).hexdigest()[:12]
    builder = TidxflowText(readers, data_dir=cache_folder() / "tfds" / f"{name}-{version}")
    tfds.disable_progress_bar()
    try:
        _prepare(builder, io.StringIO())
    finally:
        tfds.enable_progress_bar()

    def read_built(split: str) -> Iterator[Piece]:
        return (Piece(record["text"].decode()) for record in _records(builder, split))

    return {split: functools.partial(read_built, split) for split in readers}


def _open_catalog(name: str) -> Any:
    """A copy that is already prepared, or else a builder in our cache."""
    local = data_folder()
    folders: list[Any] = [local / "tensorflow_datasets", local] if local else []
    if tfds_folder := os.environ.get("TFDS_DATA_DIR"):
        folders.append(tfds_folder)
    for folder in folders:
        with contextlib.suppress(tfds.core.registered.DatasetNotFoundError):
            return tfds.core.read_only_builder.builder_from_files(name, data_dir=folder)
    return tfds.builder(name, data_dir=cache_folder() / "tfds", file_format="array_record")


@contextlib.contextmanager
def _as_user_error(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Builders raise anything.
        message = str(error).strip()
        problem = message.splitlines()[0][:200] if message else repr(error)
        if isinstance(error, ImportError) and "tensorflow" in str(error).lower():
            advice = 'It needs TensorFlow, an optional extra: pip install ".[tensorflow]".'
        elif isinstance(error, tfds.core.registered.DatasetNotFoundError):
            advice = "Check the name in the TFDS catalog."
        else:
            advice = (
                "A copy in array_record format may go in $TIDXFLOW_DATA_DIR/tensorflow_datasets."
            )
        raise UserError(f"Cannot prepare {name}: {problem}\n{advice}") from error


def _has_namespace(name: str) -> bool:
    """Whether a name is like `huggingface:x`. A colon before a digit starts a version."""
    return ":" in name.split("/")[0] and not name.split(":")[1][:1].isdigit()


def _split_names(available: list[str]) -> dict[str, str]:
    """Maps our split names to the dataset's. One such as `dev` serves only if ours is absent."""
    synonyms = {SPLITS[name]: name for name in available if name in SPLITS}
    exact = {name: name for name in available if name in SPLITS.values()}
    return synonyms | exact


def catalog_corpus(config: DataConfig) -> Source:
    """The corpus that `data.name=tfds:NAME` selects from the TFDS catalog."""
    name = config.name.removeprefix("tfds:")
    if _has_namespace(name):
        raise UserError(f"{config.name}: community namespaces are not read; use data.path.")
    with _as_user_error(config.name):
        builder = _open_catalog(name)

    skipped: set[str] = set()

    def read(split: str) -> Iterator[Piece]:
        with _as_user_error(config.name):
            numbered = enumerate(_records(builder, split), 1)
            records = ((f"{config.name}, {split} {number}", record) for number, record in numbered)
            yield from documents(records, config, None, skipped)

    def splits() -> dict[str, Reader]:
        with _as_user_error(config.name):
            _prepare(builder, sys.stderr)
        names = _split_names(list(builder.info.splits))
        if "train" not in names:
            raise UserError(f"{config.name} has no train split, only {list(builder.info.splits)}.")
        return {ours: functools.partial(read, theirs) for ours, theirs in names.items()}

    def field() -> str:
        first = next(_records(builder, next(iter(builder.info.splits))))
        return str(choose_fields(config.name, first, config))

    settings = [config.text_field, config.prompt_field, config.completion_field, config.holdout]
    identity = [builder.info.full_name, settings]
    return Source(config.name, identity, splits, has_records=True, describe_fields=field)
