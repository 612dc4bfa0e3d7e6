"""Finds a Hugging Face file on disk, and downloads it only if it is not there."""

import json
from http import HTTPStatus
from pathlib import Path

from ..aliases import JsonObject
from ..errors import UserError


def optional_file(name: str, filename: str) -> Path | None:
    """`name` is a folder or a repository on the Hub. A failure does not pass for absence."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if (cached := try_to_load_from_cache(name, filename)) is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(name, filename))
    except Exception as error:  # The Hub's client has many kinds.
        # A mirror's 404 may not say what is absent. Offline mode means "what is cached".
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        is_absent = getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND
        if is_absent or isinstance(error.__cause__, errors.OfflineModeIsEnabled):
            return None
        raise missing(name, f"{filename} ({type(error).__name__})") from error


def missing(name: str, files: str) -> UserError:
    if Path(name).expanduser().is_dir():
        return UserError(f"{name} has no {files}.")
    return UserError(
        f"{name} is no file or folder, and the Hugging Face Hub gave no {files} for it. Check the "
        "name, or download it and give its path."
    )


def hub_file(name: str, filename: str) -> Path:
    if not (path := optional_file(name, filename)):
        raise missing(name, filename)
    return path


def hub_settings(name: str, filename: str) -> JsonObject:
    """The object in a JSON file; empty if there is no such file."""
    path = optional_file(name, filename)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}.") from None
