"""The command line: flags in, one function called, errors out."""

import json
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from .. import process
from ..aliases import JsonObject
from ..errors import Interrupted, RunError, UserError
from .flags import parse

__all__ = ["main"]


def _short(item: Any) -> str:
    if isinstance(item, list):
        return f"[{', '.join(map(_short, item))}]"
    if isinstance(item, float):
        return f"{item:.6g}"
    return item if isinstance(item, str) and item.isprintable() else json.dumps(item)


def _lines(value: Any, indent: str = "") -> Iterator[str]:
    for key, item in value.items():
        if isinstance(item, dict):
            yield f"{indent}{key}:"
            yield from _lines(item, indent + "  ")
        elif isinstance(item, list) and item and isinstance(item[0], dict):
            yield f"{indent}{key}:"
            yield from (f"{indent}  {', '.join(_lines(row))}" for row in item)
        else:
            yield f"{indent}{key}: {_short(item)}"


def _print_result(result: JsonObject) -> None:
    if sys.stdout.isatty():
        print("\n".join(_lines(result)))
    else:  # Strict JSON has no NaN or Infinity.
        print(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))


def _log_to_stderr(quiet: bool) -> None:
    log = logging.getLogger("tidxflow")
    log.handlers, log.propagate = [logging.StreamHandler(sys.stderr)], False
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    # Orbax logs pages of tracebacks for a failed save, whose cause we report ourselves.
    logging.getLogger("absl").setLevel(logging.CRITICAL)


def _fail(message: Any, status: int) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    jax = sys.modules.get("jax")
    if jax and jax.distributed.is_initialized() and status == 1:
        os._exit(status)  # A clean shutdown would wait for hosts that are still training.
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> None:
    """Exits with 2 for a user's mistake, 1 for a failed job, and 128 + N after signal N."""
    try:
        process.skip_absent_accelerators()  # First: reading a config key imports jax.
        process.hide_unused_cuda_plugin()
        process.widen_thread_pool()
        args = parse(sys.argv[1:] if argv is None else argv)
        _log_to_stderr(quiet=bool(getattr(args, "process_id", None)))
        from . import commands

        if (result := getattr(commands, args.command)(args)) is not None:
            _print_result(result)
            if "error" in result:
                raise RunError(result["error"])
            if result.get("ok") is False:
                sys.exit(1)
    except UserError as error:
        _fail(f"Error: {error}", 2)
    except Interrupted as stop:
        _fail(stop, 128 + stop.signal_number)
    except KeyboardInterrupt:
        _fail("Interrupted. The same command continues from what was saved.", 128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (RunError, OSError) as error:
        _fail(f"Error: {error}", 1)
