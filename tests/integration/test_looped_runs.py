"""Other loop counts at test time, and early exit, on trained runs."""

import numpy as np
import pytest
from helpers import FINAL_ONLY, finish, forward, launch, refuse, rows, succeed, tiny
from scipy.special import log_softmax

import tidxflow


@pytest.fixture(scope="module")
def looping(tmp_path_factory, corpus):
    workdir = tmp_path_factory.mktemp("looping")
    tidxflow.train(
        tiny("parcae", corpus, FINAL_ONLY | {"model.loops": 3, "train.log_every": 1}), workdir
    )
    return workdir


@pytest.mark.slow
def test_eval_score_and_generate_take_other_loops(looping, finished, tmp_path):
    assert len({row["train/loops"] for row in rows(looping)}) > 1
    own, at = succeed("eval", f"--workdir={looping}"), f"--workdir={looping}"
    found = succeed("eval", at, "--loops=1,3")["by_loops"]
    assert [row["loops"] for row in found] == [1, 3]
    assert found[0]["loss"] != found[1]["loss"] == own["loss"] and "perplexity" in found[0]
    (tmp_path / "a.txt").write_text("the otter")
    once, ids = tidxflow.load(looping, loops=1), np.array([list(b"the otter")])
    assert (once.config.model.loops, once.config.model.depth) == (1, 3)
    expected = log_softmax(forward(once.model)(ids)[0], -1)[range(8), ids[0, 1:]]
    scored = succeed("score", at, f"--text_file={tmp_path / 'a.txt'}", "--loops=1")
    np.testing.assert_allclose(scored["logprobs"][1:], expected, atol=1e-4)
    assert succeed("generate", at, "--loops=1", "--max_tokens=9")["text"] == once.generate(
        max_tokens=9
    )
    assert "not both" in refuse("eval", at, "--loops=2", "--depth=4")
    assert tidxflow.load(finished, loops=4).config.model.residual_scale == 1


@pytest.mark.slow
def test_an_exit_threshold_ranges_from_all_loops_to_one(looping):
    def generate(*words):
        return succeed(
            "generate", f"--workdir={looping}", "--max_tokens=9", "--temperature=0", *words
        )

    never, at_once = generate("--exit_threshold=1e-30"), generate("--exit_threshold=1e9")
    assert (never["text"], never["mean_loops"]) == (generate()["text"], 3)
    assert (at_once["text"], at_once["mean_loops"]) == (generate("--loops=1")["text"], 1)


@pytest.mark.slow
def test_short_words_teach_the_product_of_long_ones(tmp_path):
    env = {"XLA_FLAGS": ""}  # Optimised code, for a run of real length.
    summary, _ = finish(launch("--config=looped:group_product", f"--workdir={tmp_path}", env=env))
    longer = ("eval", f"--workdir={tmp_path}", "--config.data.task_length=16", "--split=test")
    result, _ = finish(launch(*longer, "--loops=6,24", env=env))
    few, many = (row["exact_match"] for row in result["by_loops"])
    assert summary["parameters"] <= 60_000 and few < 0.1 and many >= 0.9
