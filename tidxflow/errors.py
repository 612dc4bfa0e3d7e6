"""Errors that the command line prints as a few plain lines."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can mend. The message names the cause and the cure."""


class RunError(RuntimeError):
    """A job had to stop: a full disk, a diverged loss. Saved checkpoints are sound."""


class DivergedError(RunError):
    """The loss became NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """Training saved its current step and stopped, because a signal asked it to."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """Returns the error for a mistyped name, with the nearest valid one."""
    valid = sorted(choices)
    near = difflib.get_close_matches(name.lower(), valid, n=1, cutoff=0.5)
    message = f"Unknown {kind} {name!r}."
    if near:
        message += f" Did you mean {near[0]!r}?"
    if len(valid) <= 24 or not near:
        message += f"\nChoices: {', '.join(valid[:30])}{', …' * (len(valid) > 30)}."
    return UserError(message)


def divisors(n: int) -> str:
    """For a message that offers sizes."""
    return ", ".join(str(i) for i in range(1, min(n, 1024) + 1) if n % i == 0)
