"""`train.ema`: what is averaged, and who uses the average."""

import shutil

import numpy as np
import pytest
from helpers import assert_same_run, losses, succeed, tiny

import tidxflow
from tidxflow.models import parameters
from tidxflow.training.memory import program_memory
from tidxflow.training.mesh import make_mesh
from tidxflow.training.program import Program

DECAY = 0.4  # The warm-up reaches it at step 7.
AVERAGED = {"train.ema": DECAY, "train.eval_windows": 1000}


def weights(workdir, step="latest"):
    return parameters(tidxflow.load(workdir, step).model)


@pytest.fixture(scope="module")
def averaged(tmp_path_factory, corpus):
    workdir = tmp_path_factory.mktemp("averaged") / "run"
    tidxflow.train(tiny("tis", corpus, AVERAGED), workdir)
    return workdir


@pytest.mark.slow
def test_the_model_is_the_average_of_the_same_run_without_one(averaged, corpus, tmp_path):
    tidxflow.train(tiny("tis", corpus, {"checkpoint.every": 1, "checkpoint.keep": 12}), tmp_path)
    expected = {name: np.float64(x) for name, x in weights(tmp_path, 1).items()}
    for step in range(2, 13):
        decay = min(DECAY, (step - 1) / (step + 8))
        for name, value in weights(tmp_path, step).items():
            expected[name] = decay * expected[name] + (1 - decay) * np.float64(value)
    for name, value in weights(averaged).items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5)


def test_evaluation_in_training_and_export_use_the_average(averaged, finished, tmp_path):
    loss = succeed("eval", f"--workdir={averaged}")["loss"]
    assert losses(averaged)[-1][2] == pytest.approx(loss, abs=1e-6)
    assert succeed(f"--workdir={averaged}")["loss"] == pytest.approx(loss, abs=1e-6)
    assert abs(succeed(f"--workdir={finished}")["loss"] - loss) > 1e-4
    succeed("export", f"--workdir={averaged}", f"--output={tmp_path / 'export'}")
    exported = weights(tmp_path / "export")
    assert all(np.array_equal(exported[name], x) for name, x in weights(averaged).items())


def test_a_resume_is_bit_identical(averaged, tmp_path):
    workdir = shutil.copytree(averaged, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "12")
    (workdir / "summary.json").unlink()
    succeed(f"--workdir={workdir}")
    assert_same_run(workdir, averaged)


def test_the_average_counts_as_memory(corpus):
    def state_bytes(settings):
        config = tiny("tis", corpus, settings)
        return program_memory(Program(config, 256, make_mesh(config))).state

    config = tiny("tis", corpus)
    model = Program(config, 256, make_mesh(config)).model
    weight_bytes = sum(4 * x.size for x in parameters(model).values())
    assert state_bytes(AVERAGED) - state_bytes({}) == weight_bytes
