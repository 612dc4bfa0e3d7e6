"""Generated tasks, whose examples follow from a seed and need no files. Each is a file here."""

from .base import TASKS, UNSCORED, Task

__all__ = ["TASKS", "UNSCORED", "Task"]
