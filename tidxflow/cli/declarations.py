"""The commands, and the flags that each takes. `--help` and the reference are made from these."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..aliases import JsonObject
from ..errors import UserError
from ..parts.options import abbreviated, limit_error, to_number

_MAX_DEPTH = 10_000  # As for `model.depth` and `model.loops`.
_MAX_LENGTH = 2**24
_MAX_COUNT = 10**7
_MAX_PROCESSES = 2**16


@dataclass(frozen=True)
class Number:
    """The type of a numeric flag. Every one has a limit.

    Attributes:
        limit: The largest value.
        least: The smallest value.
        whole: Whether it must be a whole number, which may be written as `1e3`.
        several: Whether the flag takes a list, with commas between the numbers.
    """

    limit: int
    least: int = 0
    whole: bool = True
    several: bool = False

    def parse(self, flag: str, text: str) -> float | list[float]:
        """Reads the value of `flag`, or raises a `UserError` that says what it takes."""
        if self.several:
            return [self._parse_one(flag, part) for part in text.split(",")]
        return self._parse_one(flag, text)

    def _parse_one(self, flag: str, text: str) -> float:
        try:
            number = to_number(text, self.whole)
        except ValueError:
            expected = "a whole number" if self.whole else "a number"
            raise UserError(f"{flag} must be {expected}, not {abbreviated(text)}.") from None
        if number < self.least:
            raise UserError(f"{flag} must be at least {self.least}, not {abbreviated(number)}.")
        if number > self.limit:
            raise limit_error(flag, text, self.limit)
        return number


class Command(NamedTuple):
    """A command's description, and for each of its flags the arguments of `add_argument`."""

    description: str
    flags: dict[str, JsonObject]


def _flag(doc: str, default: Any = None, **options: Any) -> JsonObject:
    notes = []
    if default:
        notes.append(f"default: {default}")
    if "type" in options:
        notes.append(f"at most {options['type'].limit:,}")
    if notes:
        doc += f" ({'; '.join(notes)})"
    return {"help": doc, "default": default, **options}


def _switch(doc: str) -> JsonObject:
    return _flag(doc, False, action="store_true")


_CONFIG_HELP = "a config file or the name of a built-in model, optionally followed by :PRESETS"
_CONFIG_FLAGS = {
    "config": _flag(_CONFIG_HELP, "tis", metavar="FILE[:PRESETS]"),
    "print_config": _switch("print the resolved config and exit"),
}
_TRUST_CODE = _switch(
    "trust a stored config: import any code that it names, and read any address (URL, bucket or "
    "Hub name) that it names"
)
_MODEL_FLAGS = {
    "workdir": _flag("a run's folder, an export, hf:NAME or pretrained:NAME", metavar="DIR"),
    "step": _flag("the checkpoint to load: latest, best or a step number", "latest"),
    "trust_code": _TRUST_CODE,
}
_LOOPS = _flag("number of times to run the core", type=Number(_MAX_DEPTH, least=1))
_OUTPUT = _flag("a new or empty folder to write", metavar="DIR")
_ENCODING = _flag("the encoding of --text_file, if it is not UTF-8", "")
_STUDY_WORKDIR = _flag("the study's folder", metavar="DIR")
_SAMPLING_FLAGS = {
    "temperature": _flag(
        "sampling temperature; 0 is greedy decoding", 1.0, type=Number(10**10, whole=False)
    ),
    "top_k": _flag("sample from the k most likely tokens; 0 turns this off", 0, type=Number(10**9)),
    "top_p": _flag(
        "sample from the most likely tokens whose probabilities add up to this",
        1.0,
        type=Number(1, whole=False),
    ),
    "seed": _flag("random seed for sampling", 0, type=Number(2**64)),
    "stop": _flag("stop before this text; may be repeated", action="append", metavar="TEXT"),
    "loops": _LOOPS,
    "exit_threshold": _flag(
        "early exit: stop a token's loops once the KL divergence between successive "
        "predictions is below this; 0 turns this off",
        0.0,
        type=Number(10**10, whole=False),
    ),
}

COMMANDS: dict[str, Command] = {
    "train": Command(
        "Train a model, or resume the run in the workdir (the default command).",
        {
            **_CONFIG_FLAGS,
            "config": _flag(
                f"{_CONFIG_HELP} (default: the config of the run in the workdir, or else tis)",
                metavar="FILE[:PRESETS]",
            ),
            "workdir": _flag("the run's folder", metavar="DIR"),
            "trust_code": _TRUST_CODE,
            "profile": _switch("record a trace of the first steps for TensorBoard"),
            "coordinator": _flag(
                "for multi-host training: auto (Slurm or TPU), or HOST:PORT of process 0"
            ),
            "num_processes": _flag(
                "with --coordinator=HOST:PORT, the number of processes",
                type=Number(_MAX_PROCESSES, least=1),
            ),
            "process_id": _flag(
                "with --coordinator=HOST:PORT, this process's index, from 0",
                type=Number(_MAX_PROCESSES - 1),
            ),
        },
    ),
    "eval": Command(
        "Evaluate a checkpoint on a whole split. --config.data.* keys change the corpus or the "
        "context length.",
        {
            **_MODEL_FLAGS,
            "split": _flag("the split to evaluate", "validation", choices=("validation", "test")),
            "watch": _switch("evaluate each checkpoint of a run that is still training"),
            "stride": _flag(
                "use overlapping windows that start this many tokens apart",
                0,
                type=Number(_MAX_LENGTH, least=1),
            ),
            "depth": _flag(
                "evaluate with this many depth steps in place of the trained number",
                type=Number(_MAX_DEPTH, least=1),
            ),
            "loops": _flag(
                "number of times to run the core, or several numbers such as 1,2,4",
                type=Number(_MAX_DEPTH, least=1, several=True),
            ),
            "quantize": _flag(
                "round the weights to this type, as an export does", choices=("int8", "int4")
            ),
        },
    ),
    "score": Command(
        "Print the log-probability of each token of a text.",
        {
            **_MODEL_FLAGS,
            "text_file": _flag("the text to score", metavar="FILE"),
            "encoding": _ENCODING,
            "loops": _LOOPS,
        },
    ),
    "generate": Command(
        "Continue a prompt.",
        {
            **_MODEL_FLAGS,
            "prompt": _flag("the text to continue", ""),
            "max_tokens": _flag(
                "maximum number of tokens to generate", 200, type=Number(_MAX_COUNT)
            ),
            **_SAMPLING_FLAGS,
        },
    ),
    "chat": Command(
        "Hold a conversation with a chat-tuned model. Piped input has a message on each line.",
        {
            **_MODEL_FLAGS,
            "prompt": _flag("ask this one question, and exit", metavar="TEXT"),
            "system": _flag("a system message to begin with", metavar="TEXT"),
            "encoding": _flag("the encoding of piped input, if it is not UTF-8", ""),
            "max_tokens": _flag(
                "maximum number of tokens in a reply", 500, type=Number(_MAX_COUNT)
            ),
            **_SAMPLING_FLAGS,
        },
    ),
    "solve": Command(
        "Run a task's model, such as pretrained:sudoku, on your own inputs.",
        {
            **_MODEL_FLAGS,
            "input": _flag(
                "a file with one input on each line, or grids; - for standard input",
                metavar="FILE",
            ),
            "encoding": _flag("the encoding of --input, if it is not UTF-8", ""),
            "loops": _flag(
                "the most loops for one input; by default 256 if the model can halt, and "
                "otherwise as many as in evaluation",
                type=Number(_MAX_DEPTH, least=1),
            ),
            "no_halting": _switch("run every loop, even once the model trusts its answer"),
            "picture": _flag("draw the first answer as it forms, loop by loop", metavar="FILE.png"),
        },
    ),
    "prepare": Command(
        "Tokenize a corpus into the cache or into shards, or check every id of token shards.",
        {
            **_CONFIG_FLAGS,
            "output": _flag(
                "write token shards to this folder or bucket, or continue there", metavar="DIR"
            ),
            "num_processes": _flag(
                "with --output, the number of processes that share the work",
                type=Number(_MAX_PROCESSES, least=1),
            ),
            "process_id": _flag(
                "with --num_processes, this process's index, from 0",
                type=Number(_MAX_PROCESSES - 1),
            ),
            "workdir": _flag("ignored, so that a train command's flags can be reused"),
        },
    ),
    "plan": Command(
        "Compile the training step for absent accelerators, and estimate its memory and time.",
        {
            **_CONFIG_FLAGS,
            "target": _flag(
                "the accelerators, such as a100-40gb:8, h100:8 or v5e:4", metavar="KIND:COUNT"
            ),
        },
    ),
    "doctor": Command(
        "Check the kernels and a tiny training run on this machine's devices.",
        {
            "expect": _flag("fail unless JAX finds such a device", choices=("cpu", "gpu", "tpu")),
            "only": _flag(
                "run only this group of checks", choices=("devices", "kernels", "training")
            ),
        },
    ),
    "bench": Command(
        "Time the training step and the state-space scan on this machine.",
        {
            **_CONFIG_FLAGS,
            "lengths": _flag(
                "sequence lengths to time",
                "128,512,2048,8192",
                type=Number(_MAX_LENGTH, least=1, several=True),
            ),
            "only": _flag("time only one of the two", choices=("step", "scan")),
            "repeats": _flag("number of timed calls of each step", 5, type=Number(10**5, least=1)),
        },
    ),
    "export": Command(
        "Write a checkpoint as safetensors, with its config, tokenizer and a model card.",
        {
            **_MODEL_FLAGS,
            "output": _OUTPUT,
            "format": _flag("tidxflow, onnx, or hf for a transformers architecture", "tidxflow"),
            "quantize": _flag("quantize the weights to this type", choices=("int8", "int4")),
            "prune": _flag(
                "fraction of the weights to set to zero",
                0.0,
                type=Number(1, whole=False),
                metavar="FRACTION",
            ),
        },
    ),
    "convert": Command(
        "Tie, loop or drop a model's layers without training. --config.model.* keys say how, and "
        "--config.data.* keys choose the calibration corpus.",
        {
            **_MODEL_FLAGS,
            "output": _OUTPUT,
            "keep": _flag(
                "choose the ranks that keep this fraction of the block parameters",
                type=Number(100, whole=False),
            ),
            "layers": _flag(
                "the source's layers to use, from 0, such as 0-11,15-17,18-29 (default: chosen by "
                "their loss on the calibration text)",
                metavar="LIST",
            ),
            "control": _flag(
                "also write the control here: a plain model of that size, made by dropping layers",
                metavar="DIR",
            ),
            "calibration_tokens": _flag(
                "number of training tokens to calibrate on; 0 fits the bare weights",
                16384,
                type=Number(_MAX_COUNT),
            ),
            "ridge_search": _switch(
                "try more regularisation strengths for a calibrated fit, which takes longer"
            ),
            "eval_windows": _flag(
                "number of validation windows to evaluate; 0 evaluates all, and the default is a "
                "sample",
                type=Number(_MAX_COUNT),
            ),
        },
    ),
    "analyze": Command(
        "Write figures of a model's weights, attention and stability.",
        {
            **_MODEL_FLAGS,
            "text_file": _flag(
                "the text to run the model on (default: validation text)", metavar="FILE"
            ),
            "encoding": _ENCODING,
            "output": _flag(
                "the folder to write (default: analysis/ in the run's folder)", metavar="DIR"
            ),
        },
    ),
    "study": Command(
        "Train every variant with every seed. --config.KEY overrides apply to every run.",
        {
            "config": _flag(
                "a study file or the name of a built-in study, optionally followed by :PRESETS",
                metavar="FILE[:PRESETS]",
            ),
            "workdir": _STUDY_WORKDIR,
            "dry_run": _switch("list the runs and exit"),
            "jobs": _flag(
                "number of runs to train at once, each on its own share of the cores",
                1,
                type=Number(_MAX_PROCESSES, least=1),
            ),
            "slurm": _switch("write and submit Slurm job arrays"),
            "cpus_per_task": _flag(
                "with --slurm, the number of cores for each run",
                type=Number(_MAX_PROCESSES, least=1),
            ),
            "task": _flag(
                "train only the run that --dry_run lists with this number", type=Number(_MAX_COUNT)
            ),
            "test": _switch("also evaluate finished runs on the test split, once"),
        },
    ),
    "report": Command(
        "Write tables, significance tests and figures for a study or a folder of runs.",
        {"workdir": _STUDY_WORKDIR},
    ),
}

# The flags that each command cannot run without.
REQUIRED_FLAGS = {
    "train": ("workdir",),
    "eval": ("workdir",),
    "score": ("text_file", "workdir"),
    "generate": ("workdir",),
    "chat": ("workdir",),
    "solve": ("input", "workdir"),
    "plan": ("target",),
    "export": ("output", "workdir"),
    "convert": ("output", "workdir"),
    "analyze": ("workdir",),
    "study": ("config", "workdir"),
    "report": ("workdir",),
}
