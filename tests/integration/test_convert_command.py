"""What the `convert` command carries over from its source."""

import json

import pytest
from helpers import succeed, tiny

import tidxflow

BASIS = ("--config.model.sharing=basis", "--config.model.rank=4")
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A tiny Llama of `transformers`, with a chat template and a context of 512 tokens."""
    transformers = pytest.importorskip("transformers")
    from tidxflow.data.tokenization.builtin import Bytes

    folder = tmp_path_factory.mktemp("published")
    config = transformers.LlamaConfig(
        vocab_size=258,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=512,
        bos_token_id=None,
        eos_token_id=256,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Bytes().to_huggingface())
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("fine_tuned", [False, True])
def test_a_published_models_tokenizer_and_context_survive(published, fine_tuned, corpus, tmp_path):
    transformers = pytest.importorskip("transformers")
    source = f"hf:{published}"
    if fine_tuned:
        settings = [f"train.init_from={source}", f"data.path={corpus}", "data.seq_len=32"]
        settings += ["train.steps=1", "train.sample_tokens=0", "mesh.data=1"]
        source = tmp_path / "tuned"
        flags = [f"--config.{setting}" for setting in settings]
        succeed("--config=transformer", f"--workdir={source}", *flags)
    data = (f"--config.data.path={corpus}", "--config.data.seq_len=32", "--calibration_tokens=256")
    succeed("convert", f"--workdir={source}", f"--output={tmp_path / 'tied'}", *BASIS, *data)
    succeed(
        "export", f"--workdir={tmp_path / 'tied'}", f"--output={tmp_path / 'hf'}", "--format=hf"
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert tokenizer.chat_template == TEMPLATE
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("<end>", "<pad>")
    assert json.loads((tmp_path / "hf/config.json").read_text())["max_position_embeddings"] == 512
    assert tidxflow.load(tmp_path / "tied").context_length == 512
    assert str(published.parent) not in (tmp_path / "tied/README.md").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    workdir = tmp_path_factory.mktemp("run")
    tidxflow.train(tiny("transformer", corpus, {"train.steps": 2}), workdir)
    return workdir


@pytest.mark.slow
def test_a_data_key_alone_keeps_the_runs_corpus(run, tmp_path):
    flags = (f"--workdir={run}", f"--output={tmp_path}", *BASIS, "--calibration_tokens=0")
    result = succeed("convert", *flags, "--config.data.max_tokens=5000")

    stored = json.loads((run / "config.json").read_text())["corpus"]
    assert result["corpus"] == stored["name"]
    assert result["loss_before"] == succeed("eval", f"--workdir={run}")["loss"]
    assert json.loads((tmp_path / "config.json").read_text())["corpus"] == stored
    assert succeed("eval", f"--workdir={tmp_path}")["loss"] == result["loss"]


@pytest.mark.slow
def test_a_generated_task_is_calibrated_on_its_own_examples(tmp_path):
    settings = ["train.steps=20", "train.sample_tokens=0", "mesh.data=1"]
    flags = [f"--config.{setting}" for setting in settings]
    succeed("--config=transformer:tiny,parity", f"--workdir={tmp_path / 'run'}", *flags)
    flags = (f"--workdir={tmp_path / 'run'}", f"--output={tmp_path / 'tied'}", "--eval_windows=16")
    full_rank = ("--config.model.sharing=basis", "--config.model.rank=1000")
    result = succeed("convert", *flags, *full_rank, "--calibration_tokens=256")
    assert result["corpus"] == "parity"
    assert result["loss"] == pytest.approx(result["loss_before"], abs=1e-4)
