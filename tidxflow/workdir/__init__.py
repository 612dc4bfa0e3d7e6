"""Everything that is stored for a run. docs/training.md describes the files."""

from .folder import Workdir
from .record import Record

__all__ = ["Record", "Workdir"]
