"""A tokenizer keeps its template, special tokens and context length wherever it goes."""

import hashlib
import json
import shutil
import time

import fake_hub
import huggingface_hub
import numpy as np
import pytest
import tokenizers
from chat_models import (
    BOS,
    EOS,
    PAD,
    SIMPLE_TEMPLATE,
    SOURCE_CONTEXT,
    TURN,
    save_model,
    save_tokenizer,
    say,
    write_records,
)
from helpers import data_config, forward, succeed, tiny

import tidxflow
from tidxflow import UserError
from tidxflow.data import prepare
from tidxflow.data.tokenization.huggingface import HuggingFace
from tidxflow.data.tokenization.vocabulary import fixed_tokenizer
from tidxflow.inference.continuation import Continuation
from tidxflow.inference.prefill import Prefill
from tidxflow.inference.sampling import Sampling
from tidxflow.migrations.tokenizer import upgrade_tokenizer

QUESTION = [say("user", "who mends the gate?")]
CHATS = [{"messages": [say("user", f"q{i}"), say("assistant", "the otter")]} for i in range(12)]


def export(workdir, output, kind):
    succeed("export", f"--workdir={workdir}", f"--output={output}", f"--format={kind}")
    return output


def greedy_answer(folder, messages, max_tokens):
    """The answer of `transformers`, with nothing but the folder to say where it stops."""
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a published `source`, a `run` fine-tuned from it, and the run's exports."""
    root = tmp_path_factory.mktemp("tuned")
    save_model(save_tokenizer(root / "source", padding_side="left"))
    settings = {"train.init_from": f"hf:{root / 'source'}", "train.steps": 60}
    settings |= {"train.eval_every": 60, "checkpoint.every": 60}
    tidxflow.train(tiny("transformer", write_records(root / "data", CHATS), settings), root / "run")
    (root / "source").rename(root / "moved")  # Nothing may depend on it any more.
    for kind in ("tidxflow", "hf"):
        export(root / "run", root / kind, kind)
    return root


@pytest.mark.slow
def test_an_export_is_a_drop_in_replacement(tuned):
    transformers = pytest.importorskip("transformers")
    source = transformers.AutoTokenizer.from_pretrained(tuned / "moved")
    exported = transformers.AutoTokenizer.from_pretrained(tuned / "hf")
    for name in ("chat_template", "special_tokens_map", "padding_side"):
        assert getattr(exported, name) == getattr(source, name)
    assert exported("the river").input_ids == source("the river").input_ids
    config = transformers.AutoConfig.from_pretrained(tuned / "hf")
    assert config.max_position_embeddings == exported.model_max_length == SOURCE_CONTEXT
    assert (config.bos_token_id, config.pad_token_id) == (BOS, PAD)


def test_both_libraries_stop_at_the_end_of_the_turn(tuned):
    trained = tidxflow.load(tuned / "tidxflow")
    messages = [say("user", "q3")]
    assert trained.generate(trained.chat_prompt(messages), temperature=0) == "the otter"
    assert greedy_answer(tuned / "hf", messages, 20) == "the otter<|turn|>"


def test_a_prompt_longer_than_the_training_length_is_read_whole(tuned):
    transformers = pytest.importorskip("transformers")
    scored = tidxflow.load(tuned / "run").score("the otter counts seven pears, " * 9)
    ids = pytest.importorskip("torch").tensor([scored["tokens"]])
    assert ids.shape[1] > 64
    logits = transformers.AutoModelForCausalLM.from_pretrained(tuned / "hf")(ids).logits.detach()
    expected = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    np.testing.assert_allclose(scored["logprobs"][1:], expected, atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "run",
        "run/tokenizer.json",
        "tidxflow",
        "hf",
        "hf/tokenizer.json",
        pytest.param("onnx", marks=pytest.mark.slow),
    ],
)
def test_a_second_stage_gets_the_whole_tokenizer(name, tuned):
    if name == "onnx":
        pytest.importorskip("onnxruntime")
        export(tuned / "run", tuned / name, name)
    first = prepare(data_config(path=tuned / "data", tokenizer=tuned / "moved"))
    second = prepare(data_config(path=tuned / "data", tokenizer=tuned / name))
    assert second.splits["train"].stats == first.splits["train"].stats
    tokenizer = second.tokenizer
    assert tokenizer.has_tokens_of(first.tokenizer)
    assert tokenizer.chat_template == first.tokenizer.chat_template
    assert (tokenizer.start_ids, tokenizer.stop_ids) == ((BOS,), (EOS, TURN))
    assert tokenizer.metadata.context_length == SOURCE_CONTEXT


@pytest.mark.slow
def test_only_a_descendant_of_the_source_claims_its_context(tuned, tmp_path):
    stages = {
        "continued": ({"train.init_from": f"hf:{tuned / 'hf'}"}, SOURCE_CONTEXT),
        "scratch": ({"data.tokenizer": tuned / "run", "model.width": 16}, 32),
    }
    for name, (settings, context) in stages.items():
        spec = "transformer:llama" if name == "scratch" else "transformer"
        tidxflow.train(tiny(spec, tuned / "data", settings), tmp_path / name)
        folder = export(tmp_path / name, tmp_path / f"{name}-hf", "hf")
        config = json.loads((folder / "config.json").read_text())
        assert config["max_position_embeddings"] == context
        assert (folder / "chat_template.jinja").read_text() == SIMPLE_TEMPLATE


@pytest.mark.slow
def test_a_model_trained_in_the_plain_layout_exports_that_layout(tmp_path):
    transformers = pytest.importorskip("transformers")
    settings = {"data.tokenizer": save_tokenizer(tmp_path / "t"), "data.chat_template": "plain"}
    config = tiny("transformer:llama", write_records(tmp_path / "data", CHATS), settings)
    tidxflow.train(config, tmp_path / "run")
    folder = export(tmp_path / "run", tmp_path / "hf", "hf")
    split = prepare(config.data).splits["validation"]
    exported = transformers.AutoTokenizer.from_pretrained(folder)
    expected = exported.apply_chat_template(CHATS[0]["messages"])["input_ids"]
    assert split.tokens[: split.examples[0, 2]].tolist() == expected


def test_the_start_token_comes_exactly_once(tuned):
    trained = tidxflow.load(tuned / "run")
    assert trained.score("<s>user: hi") == trained.score("user: hi")
    for prompt in ("<s>user: hi", "user: hi", "<s>", "", trained.chat_prompt(QUESTION)):
        ids = Continuation(trained.tokenizer, prompt, Sampling()).prompt
        assert (ids[0], ids.count(BOS)) == (BOS, 1)


def test_a_prompt_that_is_cut_keeps_its_start_token(tuned, monkeypatch):
    trained = tidxflow.load(tuned / "run")
    prompt = "the otter counts seven pears, " * 60
    ids = trained.tokenizer.encode(prompt)
    assert len(ids) > SOURCE_CONTEXT
    read = []
    prefill = Prefill.__call__

    def recording(self, params, prompts, *arguments, **keywords):
        read.extend(prompts)
        return prefill(self, params, prompts, *arguments, **keywords)

    monkeypatch.setattr(Prefill, "__call__", recording)
    row = trained._begin(prompt, Sampling(max_tokens=1, temperature=0))
    trained._finish([row])
    context = [BOS, *ids[1 - SOURCE_CONTEXT :]]
    assert read == [context[:-1]]  # The last token is the decoding loop's first.
    assert row.tokens == [forward(trained.model)(np.array([context]))[0, -1].argmax()]


def test_a_template_without_a_start_token_gets_none(tmp_path):
    source = SIMPLE_TEMPLATE.replace("{{ bos_token }}", "")
    tokenizer = fixed_tokenizer(str(save_tokenizer(tmp_path, source)))
    prompt = tokenizer.chat_template.render(QUESTION, {}, add_generation_prompt=True)
    assert Continuation(tokenizer, prompt, Sampling()).prompt == tokenizer.encode(prompt)


def test_a_turn_that_ends_in_ordinary_text_stops_only_a_chat(tmp_path):
    source = SIMPLE_TEMPLATE.replace("<|turn|>", "### End")
    tokenizer = fixed_tokenizer(str(save_tokenizer(tmp_path, source)))
    chat = tokenizer.chat_template.render(QUESTION, {}, add_generation_prompt=True)
    for prompt, expected in ((chat, "the otter"), ("Notes:", "the otter### End more")):
        ids = tokenizer.encode("the otter### End more")
        row = Continuation(tokenizer, prompt, Sampling(len(ids)))
        while not row.is_done:
            row.append(ids.pop(0))
        assert row.text == expected


def test_named_templates_and_tokens_that_only_the_settings_have(tmp_path):
    transformers = pytest.importorskip("transformers")
    named = [{"name": "default", "template": SIMPLE_TEMPLATE}]
    named += [{"name": "tool_use", "template": "{{ tools | tojson }}<|new|>" + SIMPLE_TEMPLATE}]
    save_tokenizer(tmp_path, None, chat_template=named, additional_special_tokens=["<|new|>"])
    tokenizer = fixed_tokenizer(str(tmp_path))
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.vocab_size == len(oracle)
    for tools in (None, [{"name": "add"}]):
        text = tokenizer.chat_template.render(QUESTION, {"tools": tools})
        assert tokenizer.encode(text) == oracle.apply_chat_template(QUESTION, tools)["input_ids"]


def test_metadata_is_no_part_of_the_fingerprint(tmp_path):
    tokenizer = fixed_tokenizer(str(save_tokenizer(tmp_path)))
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    definition["declared"] = {"start_ids": [BOS]}
    identity = json.dumps({"kind": "huggingface", "definition": definition}, sort_keys=True)
    assert tokenizer.fingerprint == hashlib.sha256(identity.encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer_config.json", "[" * 100_000),
        ("tokenizer.json", "[" * 100_000),
        ("tokenizer_config.json", '{"chat_template": [3]}'),
        ("tokenizer_config.json", '{"chat_template": 3}'),
        ("generation_config.json", '{"eos_token_id": "two"}'),
    ],
    ids=lambda value: value[:24],
)
def test_damaged_settings_are_a_clear_error(name, content, tmp_path):
    save_tokenizer(tmp_path, template=None)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=name):
        fixed_tokenizer(str(tmp_path))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of the repository `owner/model` on loopback, and the requests made for them."""
    folder = save_tokenizer(tmp_path / "published")
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    requests = []
    constants = huggingface_hub.constants
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The client waits between retries.
    with fake_hub.serve({"owner/model": files}, requests) as url:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield files, requests


@pytest.mark.parametrize("status", [429, 503])
def test_a_failed_download_never_passes_for_an_absent_template(status, hub):
    files, _ = hub
    template = files["chat_template.jinja"]
    files["chat_template.jinja"] = status
    with pytest.raises(UserError, match=rf"chat_template.jinja \(HTTP {status}\)"):
        fixed_tokenizer("owner/model")
    files["chat_template.jinja"] = 404
    assert fixed_tokenizer("owner/model").chat_template is None
    files["chat_template.jinja"] = template
    assert fixed_tokenizer("owner/model").chat_template.sources == {"default": SIMPLE_TEMPLATE}


def test_an_old_tokenizer_recovers_its_metadata_without_an_unasked_request(hub, tmp_path):
    _, requests = hub
    current = fixed_tokenizer(str(tmp_path / "published"))
    old = HuggingFace(current.definition)
    assert upgrade_tokenizer(old, str(tmp_path / "published"), False).to_json() == current.to_json()
    assert upgrade_tokenizer(old, "owner/model", False).chat_template is None
    assert not requests
    assert upgrade_tokenizer(old, "owner/model", True).to_json() == current.to_json()
    requests.clear()
    assert upgrade_tokenizer(old, "owner/model", False).to_json() == current.to_json()
    assert not requests
    add_padding_token(tmp_path / "published")  # The source has other tokens now.
    assert upgrade_tokenizer(old, str(tmp_path / "published"), False).chat_template is None


def add_padding_token(folder):
    built = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    built.add_special_tokens(["[PAD]"])
    built.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return built.token_to_id("[PAD]")


def test_a_token_without_a_row_leaves_the_published_model_unchanged(tmp_path):
    oracle = save_model(save_tokenizer(tmp_path, None), "GPT2")
    add_padding_token(tmp_path)
    trained = tidxflow.load(f"hf:{tmp_path}")
    scored = trained.score("the otter mends the gate")
    ids = pytest.importorskip("torch").tensor([scored["tokens"]])
    expected = oracle(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    np.testing.assert_allclose(scored["logprobs"][1:], expected, atol=1e-4)
    written = oracle.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    answer = trained.generate("the otter mends the gate", max_tokens=8, temperature=0)
    assert answer == trained.tokenizer.decode(written.tolist())
    with pytest.raises(UserError, match=r"\[PAD\].*no embedding row"):
        trained.score("a [PAD]")


@pytest.mark.slow
def test_fine_tuning_adds_the_missing_row(corpus, tmp_path):
    transformers = pytest.importorskip("transformers")
    source = save_tokenizer(tmp_path / "source", None)
    save_model(source, "GPT2")
    padding_id = add_padding_token(source)
    before = succeed("eval", f"--workdir=hf:{source}", f"--config.data.path={corpus}")["loss"]
    config = tiny("transformer", corpus, {"train.init_from": f"hf:{source}"})
    assert tidxflow.train(config, tmp_path / "run")["loss"] < before - 0.5
    shutil.rmtree(source)

    tokenizer = tidxflow.load(tmp_path / "run").tokenizer
    allowed = Continuation(tokenizer, "the", Sampling()).allowed_tokens()
    assert np.flatnonzero(~allowed).tolist() == [padding_id]
    folder = export(tmp_path / "run", tmp_path / "hf", "hf")
    exported = transformers.AutoTokenizer.from_pretrained(folder)
    batch = exported(["a", "the old miller"], padding=True, return_tensors="pt")
    assert padding_id in batch["input_ids"]
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(**batch).logits
    assert logits.shape[-1] == padding_id + 1


@pytest.mark.slow
def test_a_fine_tuned_smollm2_answers_alike_in_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        fixed_tokenizer(name)
    except UserError as error:
        pytest.skip(str(error))
    settings = {"train.init_from": f"hf:{name}", "data.seq_len": 96, "train.steps": 1}
    settings |= {"train.batch_size": 1, "train.eval_windows": 1}
    data = write_records(tmp_path / "data", CHATS[:2])
    tidxflow.train(tiny("transformer:finetune", data, settings), tmp_path / "run")
    folder = export(tmp_path / "run", tmp_path / "hf", "hf")
    assert json.loads((folder / "config.json").read_text())["max_position_embeddings"] == 8192
    trained = tidxflow.load(tmp_path / "run")
    answer = trained.generate(trained.chat_prompt(QUESTION), max_tokens=12, temperature=0)
    assert answer
    assert answer == greedy_answer(folder, QUESTION, 12).removesuffix("<|im_end|>")
