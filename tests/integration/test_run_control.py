"""Skipped steps, milestones, the z-loss, quantisation noise and late looping, in whole runs."""

import dataclasses
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import FINAL_ONLY, assert_same_run, call, flags, forward, rows, succeed, tiny

import tidxflow
from tidxflow.config import build_model
from tidxflow.data import prepare
from tidxflow.data.batching.batches import TrainingBatches
from tidxflow.models import initial_values, with_parameters
from tidxflow.training import program
from tidxflow.training.objectives import cross_entropy
from tidxflow.workdir import Workdir

POISON = 255  # No UTF-8 text has this byte.


@dataclasses.dataclass(frozen=True)
class NanOnPoison:
    def __call__(self, model, batch, context, inputs):
        losses = cross_entropy(model, batch, context, inputs)
        factor = jnp.where(batch.inputs[0, 0] == POISON, jnp.nan, 1)
        return losses._replace(objective=factor * losses.objective)


@pytest.fixture
def poisoned_steps(monkeypatch):
    """The steps in this set get a NaN gradient."""
    steps = set()
    read = TrainingBatches.read

    def read_poisoned(self, step, rows=None):
        batch = read(self, step, rows)
        if step in steps:
            batch.inputs[0, 0] = POISON
        return batch

    monkeypatch.setattr(TrainingBatches, "read", read_poisoned)
    monkeypatch.setattr(program, "build_objective", lambda *_: NanOnPoison())
    return steps


def checkpoints(workdir):
    return Workdir(workdir).checkpoints.steps()


def drop_checkpoint(workdir, step):
    shutil.rmtree(workdir / "checkpoints" / str(step))
    (workdir / "summary.json").unlink()


@pytest.mark.slow
def test_bad_steps_are_skipped_and_counted_across_a_resume(poisoned_steps, corpus, tmp_path):
    poisoned_steps |= {3, 5, 6, 11}
    summary = succeed(*flags(corpus), f"--workdir={tmp_path / 'run'}")
    logged = rows(tmp_path / "run")
    assert summary["skipped_steps"] == 4 and summary["loss"] < logged[0]["train/loss"] - 0.5
    assert [row["train/skipped_steps"] for row in logged] == [0, 1, 3, 3, 3, 4]
    assert logged[1]["train/weight_norm"] == logged[2]["train/weight_norm"]

    resumed = shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    drop_checkpoint(resumed, 12)
    assert succeed(f"--workdir={resumed}")["skipped_steps"] == 4
    assert_same_run(resumed, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize(("first", "limit", "kept"), [(5, 3, [4]), (5, 0, [4]), (1, 100, [])])
def test_bad_steps_that_persist_end_the_run(first, limit, kept, poisoned_steps, corpus, tmp_path):
    poisoned_steps.update(range(first, first + limit + 1))
    settings = {"train.max_nonfinite_steps": limit, "checkpoint.every": 1, "checkpoint.keep": 1}
    status, log = call(*flags(corpus, settings), f"--workdir={tmp_path}")
    assert status == 1 and f"NaN or infinite at step {first}." in log
    assert checkpoints(tmp_path) == kept


def test_milestones_outlive_the_setting_and_need_no_other_save(corpus, tmp_path):
    settings = {"checkpoint.keep_every": 5, "checkpoint.keep": 1, "checkpoint.minutes": 60}
    tidxflow.train(tiny("tis", corpus, settings), tmp_path)
    assert checkpoints(tmp_path) == [5, 10, 12]
    drop_checkpoint(tmp_path, 12)
    succeed(f"--workdir={tmp_path}", "--config.checkpoint.keep_every=0")
    assert checkpoints(tmp_path) == [5, 10, 12]


@pytest.mark.slow
def test_the_z_loss_lowers_the_normaliser(corpus, tmp_path):
    def last_z_loss(weight):
        workdir = tmp_path / str(weight)
        settings = {"train.z_loss": weight, "mesh.data": 2, "mesh.fsdp": 2}
        tidxflow.train(tiny("transformer", corpus, FINAL_ONLY | settings), workdir)
        return rows(workdir)[-1]["train/z_loss"]

    assert last_z_loss(1.0) < 0.8 * last_z_loss(1e-9)


@pytest.mark.slow
def test_quantization_noise_is_in_the_gradient_alone_on_any_mesh(corpus, tmp_path):
    def train(name, settings):
        settings = FINAL_ONLY | {"train.log_every": 1} | settings
        summary = tidxflow.train(tiny("looped", corpus, settings), tmp_path / name)
        return summary["loss"], [row["train/loss"] for row in rows(tmp_path / name)]

    noise = {"train.quantization_noise": "int4"}
    still = {"optimizer.learning_rate": 1e-12}
    clean_score, clean_losses = train("clean", still)
    noisy_score, noisy_losses = train("noisy", still | noise)
    assert noisy_score == pytest.approx(clean_score, abs=1e-6)
    assert np.abs(np.subtract(noisy_losses, clean_losses)).mean() > 1e-3

    _, sharded_losses = train("sharded", still | noise | {"mesh.data": 2, "mesh.fsdp": 2})
    assert sharded_losses == pytest.approx(noisy_losses, abs=1e-5)


@pytest.mark.slow
def test_late_looping_begins_as_a_one_pass_model_and_compiles_once(corpus, tmp_path, monkeypatch):
    lowered = []
    trace = program.Program.trace
    monkeypatch.setattr(program.Program, "trace", lambda *a: lowered.append(a) or trace(*a))
    settings = {"model.loops": 3, "train.loops_from": 0.5, "train.log_every": 1}
    late = tiny("looped", corpus, FINAL_ONLY | settings)
    summary = tidxflow.train(late, tmp_path / "late")
    assert len(lowered) == 1
    logged = rows(tmp_path / "late")
    assert [row["train/loops"] for row in logged] == [1] * 6 + [3] * 6
    # A ramp of no steps has the same counts, and runs them as sampled ones.
    ramp = tiny("looped", corpus, FINAL_ONLY | settings | {"train.loops_ramp": 1e-9})
    assert tidxflow.train(ramp, tmp_path / "ramp")["loss"] == pytest.approx(
        summary["loss"], abs=1e-3
    )

    values = dict(initial_values(build_model(late.model, 256), late.seed))
    one_pass = with_parameters(build_model(late.model.replace(loops=1), 256), values)
    batch = TrainingBatches(prepare(late.data).split("train"), late).read(1)
    log_probs = jax.nn.log_softmax(forward(one_pass)(batch.inputs))
    expected = -np.take_along_axis(log_probs, batch.targets[..., None], -1).mean()
    assert logged[0]["train/loss"] == pytest.approx(float(expected), abs=1e-5)
