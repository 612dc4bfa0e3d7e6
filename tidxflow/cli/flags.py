"""The commands and their flags."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..aliases import JsonObject
from ..errors import UserError, unknown

_OVERRIDE = "--config."


def whole_number(text: str) -> int:
    """Reads `1e3` as it was meant."""
    if not float(text).is_integer() or float(text) < 0:
        raise ValueError(text)
    return int(float(text))


def positive_number(text: str) -> int:
    if not whole_number(text):
        raise ValueError(text)
    return whole_number(text)


def lengths(text: str) -> list[int]:
    return [positive_number(part) for part in text.split(",")]


def _flag(doc: str, default: Any = None, **options: Any) -> JsonObject:
    default = False if options.get("action") == "store_true" else default
    return {
        "help": doc + (f" (default: {default})" if default else ""),
        "default": default,
        **options,
    }


_CONFIG = _flag("a config file or a shipped name, then :PRESETS", "tis", metavar="FILE[:PRESETS]")
_PRINT_CONFIG = _flag("show the resolved config and exit", action="store_true")
_WORKDIR = _flag("the run's folder", metavar="DIR")
_STEP = _flag("latest, best or a number", "latest")
_TRUST = _flag("import any code that a stored config names", action="store_true")
_SOURCE = _flag("a run's folder, an export, hf:NAME or pretrained:NAME", metavar="DIR")
_LOOPS = _flag("run the core this often", type=positive_number)
_OUTPUT = _flag("a new or empty folder", metavar="DIR")
_READS = {"workdir": _SOURCE, "step": _STEP, "trust_code": _TRUST}
_CONFIGURED = {"config": _CONFIG, "print_config": _PRINT_CONFIG}

COMMANDS: dict[str, tuple[str, JsonObject]] = {
    "train": (
        "Train, or resume the run in the workdir (the default command).",
        _CONFIGURED
        | {
            "config": _CONFIG | {"default": None, "help": _CONFIG["help"][:-1] + ", or the run's)"},
            "workdir": _WORKDIR,
            "trust_code": _TRUST,
            "profile": _flag("trace the first steps for TensorBoard", action="store_true"),
            "coordinator": _flag("for several hosts: auto (Slurm, TPU), or the first's HOST:PORT"),
            "num_processes": _flag("with HOST:PORT, how many processes", type=positive_number),
            "process_id": _flag("with HOST:PORT, this one's number, from 0", type=whole_number),
        },
    ),
    "eval": (
        "Score a checkpoint on a whole split. --config.data.* keys change the corpus or length.",
        _READS
        | {
            "split": _flag("which split", "validation", choices=("validation", "test")),
            "watch": _flag("score each checkpoint of a live run", action="store_true"),
            "stride": _flag("slide the window by this many tokens", 0, type=positive_number),
            "depth": _flag("use another number of depth steps", type=positive_number),
            "loops": _flag("run the core this often; for several, such as 1,2,4", type=lengths),
        },
    ),
    "score": (
        "Print the log-probability of each token of a text.",
        _READS
        | {
            "text_file": _flag("the text", metavar="FILE"),
            "encoding": _flag("if not UTF-8", ""),
            "loops": _LOOPS,
        },
    ),
    "generate": (
        "Continue a prompt.",
        _READS
        | {
            "prompt": _flag("the text to continue", ""),
            "max_tokens": _flag("most tokens to generate", 200, type=whole_number),
            "temperature": _flag("0 is greedy", 1.0, type=float),
            "top_k": _flag("sample among the k likeliest; 0 is off", 0, type=whole_number),
            "top_p": _flag("sample among the likeliest that hold this share", 1.0, type=float),
            "seed": _flag("seeds the sampling", 0, type=whole_number),
            "stop": _flag("end before this text; may be repeated", action="append", metavar="TEXT"),
            "loops": _LOOPS,
            "exit_threshold": _flag(
                "stop a token's loops once its prediction moves by a KL below this", 0.0, type=float
            ),
        },
    ),
    "prepare": (
        "Tokenize a corpus into the cache.",
        _CONFIGURED
        | {"workdir": _flag("accepted, so that train's flags can be reused; not written")},
    ),
    "plan": (
        "Compile the training step for accelerators that are not here, and say if it fits.",
        _CONFIGURED
        | {"target": _flag("such as a100-40gb:8, h100:8 or v5e:4", metavar="KIND:COUNT")},
    ),
    "doctor": (
        "Check the kernels and a tiny run on this machine's devices.",
        {
            "expect": _flag("fail unless jax sees such a device", choices=("cpu", "gpu", "tpu")),
            "only": _flag(
                "check the devices and no more, or just one part",
                choices=("devices", "kernels", "training"),
            ),
        },
    ),
    "bench": (
        "Time the training step and the scan on this machine.",
        _CONFIGURED
        | {
            "lengths": _flag("sequence lengths", "128,512,2048,8192", type=lengths),
            "only": _flag("time one of the two", choices=("step", "scan")),
            "repeats": _flag("timed calls of each step", 5, type=positive_number),
        },
    ),
    "export": (
        "Write a checkpoint as safetensors, with its config, tokenizer and a model card.",
        _READS
        | {
            "output": _OUTPUT,
            "format": _flag("tidxflow, onnx, or hf for a stock architecture", "tidxflow"),
            "quantize": _flag("pack the weights", choices=("int8", "int4")),
            "prune": _flag("share of the weights to zero", 0.0, type=float, metavar="FRACTION"),
        },
    ),
    "convert": (
        "Tie a model's layers as --config.model.* keys say, with no training. --config.data.* "
        "keys name the corpus to fit to.",
        _READS
        | {
            "output": _OUTPUT,
            "keep": _flag("choose ranks for this share of the block parameters", type=float),
            "calibration_tokens": _flag(
                "training tokens to fit to; 0 fits the bare weights", 32768, type=whole_number
            ),
            "eval_windows": _flag("validation windows to score; 0 is all", 0, type=whole_number),
        },
    ),
    "analyze": (
        "Write figures of a model's weights, attention and stability.",
        _READS
        | {
            "text_file": _flag("the text to look at; by default, validation text", metavar="FILE"),
            "encoding": _flag("if that file is not UTF-8", ""),
            "output": _flag("the page's folder; by default, analysis/ in the run's", metavar="DIR"),
        },
    ),
    "study": (
        "Train variants × seeds. --config.KEY overrides apply to every run.",
        {
            "config": _flag(
                "a study file or a shipped name, then :PRESETS", metavar="FILE[:PRESETS]"
            ),
            "workdir": _flag("the study's folder", metavar="DIR"),
            "dry_run": _flag("list the runs and exit", action="store_true"),
            "jobs": _flag(
                "runs at once, each on its own share of the cores", 1, type=positive_number
            ),
            "slurm": _flag("write and submit Slurm job arrays", action="store_true"),
            "cpus_per_task": _flag("with --slurm, the cores of each run", type=positive_number),
            "task": _flag("do one run, by its number in --dry_run", type=whole_number),
            "test": _flag("also score the test split of finished runs, once", action="store_true"),
        },
    ),
    "report": (
        "Write tables, tests and figures for a study or a folder of runs.",
        {"workdir": _flag("the study's folder", metavar="DIR")},
    ),
}
_REQUIRED = {"score": ["text_file"], "plan": ["target"], "export": ["output"], "study": ["config"]}
_REQUIRED["convert"] = ["output"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.replace('_number value', ' number')}. See `{self.prog} --help`.")


def _parser(command: str, named: bool) -> _Parser:
    description, flags = COMMANDS[command]
    epilog = ["Override a config key with --config.KEY=VALUE."] if "config" in flags else []
    if not named:
        epilog += ["", "commands:", *(f"  {name:9} {doc}" for name, (doc, _) in COMMANDS.items())]
    parser = _Parser(
        f"tidxflow {command}" if named else "tidxflow",
        description=description,
        epilog="\n".join(epilog),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    for name, options in flags.items():
        parser.add_argument(f"--{name}", **options)
    return parser


def _take_overrides(words: list[str]) -> tuple[JsonObject, list[str]]:
    """Reads `--config.KEY=VALUE`, `--config.KEY VALUE`, and a bare `--config.FLAG` as true."""
    overrides, rest = {}, []
    while words:
        word = words.pop(0)
        if not word.startswith(_OVERRIDE):
            name, equals, value = word.partition("=")
            rest.append(
                f"--{name[2:].replace('-', '_')}{equals}{value}" if name[:2] == "--" else word
            )
            continue
        from ..config.schema import FIELDS, checked  # Not before: it imports the parts.

        key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        if not equals and words and not words[0].startswith("--") and words[0] not in COMMANDS:
            value = words.pop(0)
        elif not equals and key in FIELDS:
            if not isinstance(FIELDS[key].default, bool):
                raise UserError(f"{word} needs a value: {word}=VALUE.")
            value = "true"
        overrides[key] = checked(key, value)
    return overrides, rest


def _find_command(words: list[str]) -> str | None:
    """Removes and returns the first word that is neither a flag nor a flag's value."""
    switches = {
        f"--{name}"
        for _, flags in COMMANDS.values()
        for name, o in flags.items()
        if o["default"] is False
    }
    is_value = False
    for i, word in enumerate(words):
        if not is_value and not word.startswith("-"):
            if word not in COMMANDS:
                raise unknown("command", word, COMMANDS)
            return words.pop(i)
        is_value = word.startswith("--") and "=" not in word and word not in {*switches, "--help"}
    return None


def parse(argv: Sequence[str]) -> argparse.Namespace:
    overrides, words = _take_overrides(list(argv))
    named = _find_command(words)
    command = named or "train"
    flags, parser = COMMANDS[command][1], _parser(command, bool(named))
    args, extra = parser.parse_known_args(words)
    for word in extra:
        from ..config.schema import FIELDS

        name = word.partition("=")[0]
        if not name.startswith("-"):
            parser.error(f"Unexpected {word!r}; quote a value that has spaces")
        if keys := [
            key for key in FIELDS if name[2:] in (key, key.split(".")[-1]) and "config" in flags
        ]:
            raise UserError(f"Unknown flag {name}. Did you mean --config.{keys[0]}?")
        if name == "--config":
            raise UserError(f"{command} reads its config from the workdir: drop --config.")
        raise unknown(f"{command} flag", name, [f"--{flag}" for flag in flags])
    if overrides and "config" not in flags and command not in ("eval", "convert"):
        raise UserError(
            f"{command} reads its config from the workdir: drop --config.{next(iter(overrides))}."
        )
    needs_workdir = "workdir" in flags and command != "prepare"
    for name in _REQUIRED.get(command, []) + ["workdir"] * needs_workdir:
        if not getattr(args, name) and not getattr(args, "print_config", False):
            parser.error(f"--{name}={flags[name]['metavar']} is required")
    args.command, args.overrides = (
        "print_config" if getattr(args, "print_config", 0) else command,
        overrides,
    )
    return args
