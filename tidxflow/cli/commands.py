"""One function per command. Each imports what it needs, so that mistakes are refused quickly."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..aliases import JsonObject
from ..config import Config, get_config
from ..config.schema import FIELDS
from ..errors import UserError
from ..parts.options import about
from ..runtime import process
from .output import as_unicode, printable

if TYPE_CHECKING:
    from ..inference.sampling import Sampling

Result = JsonObject | None
_DEFAULT_CONFIG = "tis"


def _config(args: Namespace) -> Config:
    """With no --config, `train` takes the settings of the run in its workdir, if there is one."""
    # Before the slow imports, so that a mistyped model or preset is refused without them.
    editable = None if args.config is None else get_config(args.config or _DEFAULT_CONFIG)
    from ..training.settings import run_config
    from ..workdir import Workdir

    trust_code = getattr(args, "trust_code", False)
    folder = None
    if args.command in ("train", "print_config") and getattr(args, "workdir", None):
        folder = Workdir(args.workdir)
    if args.config is None and folder and folder.has_record():
        is_same_run = all(about(FIELDS[key]).may_change for key in args.overrides)
        if folder.is_resumable() or is_same_run:
            return run_config(None, args.overrides, folder, trust_code)
    if args.config is None:  # A branch takes its trunk's settings.
        editable = {} if args.overrides.get("train.branch_from") else get_config(_DEFAULT_CONFIG)
    return run_config(editable, args.overrides, folder, trust_code)


def _start_jax(args: Namespace) -> None:
    process.keep_freed_memory()
    process.cache_compiled_programs()
    if args.command != "train":
        process.take_little_gpu_memory(all_devices=args.command in ("eval", "score"))
    elif (args.coordinator, args.num_processes, args.process_id) != (None,) * 3:
        process.join_processes(args.coordinator or "", args.num_processes, args.process_id)


def _read_text_file(args: Namespace) -> str:
    from ..data.text import decode_file

    return "".join(decode_file(Path(args.text_file).expanduser(), args.encoding, "--encoding"))


def print_config(args: Namespace) -> Result:
    """Returns the config with which `train` would run."""
    return _config(args).to_dict()


def train(args: Namespace) -> Result:
    """Trains a model, or resumes the run in the workdir."""
    config = _config(args)
    _start_jax(args)
    from ..training import job

    with process.native_output_to_stderr():
        folder = job.open_workdir(args.workdir)
        return job.run(config, folder, profile=args.profile, trust_code=args.trust_code)


def eval(args: Namespace) -> Result:
    """Scores a checkpoint on a split, or with --watch each checkpoint of a live run."""
    if args.watch and args.step != "latest":
        raise UserError("--watch scores every checkpoint: drop --step.")
    _start_jax(args)
    from ..evaluation.evaluate import Request, evaluate
    from ..evaluation.watch import watch

    loops = args.loops or ()
    request = Request(args.split, args.stride, args.depth, loops, args.overrides, args.quantize)
    if args.watch:
        return watch(args.workdir, request, args.trust_code)
    return evaluate(args.workdir, args.step, request, args.trust_code)


def score(args: Namespace) -> Result:
    """Scores a text file."""
    text = _read_text_file(args)
    _start_jax(args)
    from ..inference.trained import load

    trained = load(
        args.workdir, args.step, loops=args.loops, trust_code=args.trust_code, all_devices=True
    )
    return trained.score(text)


def _sampling(args: Namespace) -> "Sampling":
    from ..inference.sampling import Sampling

    return Sampling(
        args.max_tokens,
        args.temperature,
        args.top_k,
        args.top_p,
        args.seed,
        tuple(args.stop or ()),
        args.exit_threshold,
    )


def generate(args: Namespace) -> Result:
    """Continues a prompt. On a terminal, the text is printed as it is generated."""
    _start_jax(args)
    from ..inference.trained import load

    sampling = _sampling(args)
    trained = load(args.workdir, args.step, loops=args.loops, trust_code=args.trust_code)
    stream = trained._stream(trained._begin(args.prompt, sampling))
    prompt = as_unicode(args.prompt)

    result: JsonObject = {}
    if sys.stdout.isatty():
        print(prompt, end="", flush=True)
        for piece in stream:
            print(printable(piece), end="", flush=True)
        print()
    else:
        result = {"prompt": prompt, "text": "".join(stream)}
    if args.exit_threshold:
        result["mean_loops"] = trained.mean_loops
    return result or None


def chat(args: Namespace) -> Result:
    """Holds a conversation, or answers one question."""
    _start_jax(args)
    from .chat import chat

    return chat(args, _sampling(args)) or None


def solve(args: Namespace) -> Result:
    """Runs a task's model on the user's inputs."""
    _start_jax(args)
    from .solve import solve

    return solve(args)


def _share_of_the_work(args: Namespace) -> tuple[int, int]:
    """The --process_id and --num_processes of `prepare`."""
    if args.process_id is None and args.num_processes is None:
        return 0, 1
    if args.process_id is None or args.num_processes is None or not args.output:
        raise UserError("To divide the work, give --output, --num_processes and --process_id.")
    if args.process_id >= args.num_processes:
        raise UserError(f"--process_id counts from 0, so it must be below {args.num_processes}.")
    return args.process_id, args.num_processes


def prepare(args: Namespace) -> Result:
    """Tokenizes a corpus into the cache or into shards, and describes its splits."""
    process_id, num_processes = _share_of_the_work(args)
    config = _config(args)
    from .. import data
    from ..data.shard_output import write_shards
    from ..training.transfer import source_tokenizer

    tokenizer = source_tokenizer(config)
    result: JsonObject = {}
    if args.output is None:
        dataset = data.prepare_new_run(config, tokenizer)
        dataset.show()
        dataset.check_every_id()
    else:
        written = write_shards(config.data, tokenizer, args.output, process_id, num_processes)
        result = {"output": args.output, "complete": written is not None}
        if written is None:
            return result
        dataset = written
        dataset.show()
    dataset.check_length(config.data.seq_len)
    description = dataset.describe()
    return result | {
        "corpus": description["name"],
        "fingerprint": description["fingerprint"],
        "tokenizer": dataset.tokenizer.kind if dataset.task else config.data.tokenizer,
        "vocabulary": description["vocabulary"],
        **dataset.summarise_splits(),
    }


def plan(args: Namespace) -> Result:
    """Compiles the training step for hardware that need not be present."""
    from ..devices import targets

    return targets.plan(_config(args), args.target)


def doctor(args: Namespace) -> Result:
    """Checks the devices and kernels of this machine."""
    process.keep_freed_memory()
    from ..devices.doctor import doctor

    with process.native_output_to_stderr():
        return doctor(args.expect, args.only)


def bench(args: Namespace) -> Result:
    """Times the kernels and the training step."""
    config = _config(args)
    process.keep_freed_memory()  # No compilation cache, so that compile times are real.
    from ..devices.bench import bench

    return bench(config, args.lengths, args.only, args.repeats)


def export(args: Namespace) -> Result:
    """Writes a checkpoint as a standalone model."""
    _start_jax(args)
    from ..interop.export import export

    return export(
        args.workdir,
        args.output,
        args.step,
        args.format,
        args.quantize,
        args.prune,
        args.trust_code,
    )


def convert(args: Namespace) -> Result:
    """Fits a weight-sharing model to a trained one."""
    _start_jax(args)
    from ..interop.convert import convert

    return convert(
        args.workdir,
        args.output,
        args.overrides,
        step=args.step,
        keep=args.keep,
        layers=args.layers,
        control=args.control,
        calibration_tokens=args.calibration_tokens,
        ridge_search=args.ridge_search,
        eval_windows=args.eval_windows,
        trust_code=args.trust_code,
    )


def analyze(args: Namespace) -> Result:
    """Measures and plots how a model changes over depth."""
    text = _read_text_file(args) if args.text_file else None
    _start_jax(args)
    from ..analysis.job import analyze

    return analyze(args.workdir, args.step, text, args.trust_code, args.output)


def study(args: Namespace) -> Result:
    """Runs or continues a study."""
    from ..studies.definition import continued, load_study
    from ..studies.runner import run_study

    spec = continued(args.config, args.workdir)
    return run_study(
        load_study(spec, args.overrides, args.workdir),
        args.workdir,
        dry_run=args.dry_run,
        jobs=args.jobs,
        slurm=args.slurm,
        task=args.task,
        test=args.test,
        cpus_per_task=args.cpus_per_task,
    )


def report(args: Namespace) -> Result:
    """Writes the tables and figures of a study."""
    from ..studies.report import report

    return report(args.workdir)
