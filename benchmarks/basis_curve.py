"""GPT-2's perplexity with a shared basis, for docs/pretrained.md.

Each row is what `convert` gives with that `--keep`. Here they share one calibration.
"""

import json
import math

from tidxflow import process

process.skip_absent_accelerators()
process.hide_unused_cuda_plugin()
process.keep_freed_memory()

import tidxflow  # noqa: E402
from tidxflow.config import build_model  # noqa: E402
from tidxflow.config.resolve import with_other_data  # noqa: E402
from tidxflow.data import prepare  # noqa: E402
from tidxflow.inference.scoring import Scorer  # noqa: E402
from tidxflow.interop.convert import calibrate, keeping  # noqa: E402
from tidxflow.interop.tying import tie  # noqa: E402
from tidxflow.models import count_parameters, parameters  # noqa: E402

WINDOWS, CALIBRATION_TOKENS = 24, 32768


def main() -> None:
    source = tidxflow.load("hf:openai-community/gpt2")
    config = with_other_data(source.config, {"data.name": "wikitext2"}, "convert")
    dataset = prepare(config.data, source.tokenizer)
    grams = calibrate(source.model, config, dataset.split("train"), CALIBRATION_TOKENS)
    for keep in (None, 0.9, 0.8, 0.7, 0.6, 0.5):
        model, params = source.model, parameters(source.model)
        if keep:
            shared = keeping(keep, config, {"model.sharing": "basis"})
            model = build_model(shared.model, source.tokenizer.vocab_size)
            params = tie(source.model, model, grams, config.seed)
        scores = Scorer(model, config).evaluate(params, dataset.split("validation"), limit=WINDOWS)
        row = {"keep": keep, "parameters": count_parameters(model)}
        print(json.dumps(row | {"perplexity": math.exp(scores["loss"])}), flush=True)


if __name__ == "__main__":
    main()
