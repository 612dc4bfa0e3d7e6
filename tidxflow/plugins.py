"""Imports the code that a config names as `module:name`, and decides whether a stored one may."""

import ast
import hashlib
import importlib
import importlib.machinery
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import UserError

_LIBRARIES = ("optax", "optax.contrib")  # Imported anyway, and named for their optimisers.


def load_plugin(name: str) -> Any:
    module, _, attribute = name.partition(":")
    # As `python -m` would; an installed command does not.
    if module not in sys.modules and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot load {name}: {error}. Run from the module's folder, or put it on PYTHONPATH."
        ) from error


def source_checksum(name: str) -> str | None:
    """Of the file that defines a plugin; None if it has none, as in a notebook."""
    try:
        path = inspect.getsourcefile(load_plugin(name))
        return hashlib.sha256(Path(path or "").read_bytes()).hexdigest()[:16]
    except (TypeError, OSError):
        return None


def _specs(module: str) -> Iterator[importlib.machinery.ModuleSpec | None]:
    """Where each package on the way to `module` would come from, without running any."""
    parts, path = module.split("."), None
    for count in range(1, len(parts) + 1):
        name = ".".join(parts[:count])
        if name in sys.modules:
            spec = sys.modules[name].__spec__
        elif path is None:
            specs = (finder.find_spec(name, None) for finder in sys.meta_path)
            spec = next(filter(None, specs), None)
            spec = spec or importlib.machinery.PathFinder.find_spec(name, [os.getcwd()])
        else:  # By its last name, since a namespace package would look for its parent.
            spec = importlib.machinery.PathFinder.find_spec(parts[count - 1], path)
        yield spec
        path = list(spec and spec.submodule_search_locations or [])


def _imports_tidxflow(path: str | None) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(Path(path or "").read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return False
    names = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    names += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom) and not n.level]
    return any(name.partition(".")[0] == __package__ for name in names)


def _distrust(name: str, folder: Path) -> str | None:
    """Why a stored config may not have `name` loaded, if it may not."""
    module, _, attribute = name.partition(":")
    loaded = getattr(sys.modules.get(module), attribute, None)
    if module in _LIBRARIES or (isinstance(loaded, type) and _extends_ours(loaded)):
        return None

    def is_inside(path: Any) -> bool:  # As written, or once links are followed.
        places = (Path(os.path.abspath(path)), Path(path).resolve())
        return any(p.is_relative_to(f) for p in places for f in (folder, folder.resolve()))

    specs = list(_specs(module)) if all(map(str.isidentifier, module.split("."))) else [None]
    for spec in filter(None, specs):
        places = [*(spec.submodule_search_locations or []), *[spec.origin] * spec.has_location]
        if any(map(is_inside, places)):
            return "it is inside that folder"
    if specs[-1] is None:
        return "it is not found. Run from the module's folder, or put it on PYTHONPATH"
    if not _imports_tidxflow(specs[-1].origin):
        return "its module does not import tidxflow"
    if is_inside(os.getcwd()):  # Now, or `load_plugin` would let its imports search the folder.
        importlib.import_module(module)
    return None


def _extends_ours(found: type) -> bool:
    return any(base.__module__.startswith(f"{__package__}.") for base in found.__mro__)


def refuse_untrusted(names: list[str], folder: Any) -> None:
    """A downloaded run must not be able to make us run its code, or any that it picks."""
    for name in names:
        if reason := _distrust(name, Path(folder)):
            raise UserError(
                f"{folder} names the code {name}, which is not loaded: {reason}.\n"
                "If you have read that code and trust it, add --trust_code."
            )
