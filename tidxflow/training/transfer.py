"""`train.init_from`: starts a run from the weights of another, or of a published model."""

import dataclasses
import logging
import shlex
from collections.abc import Iterator

import jax
import numpy as np

from ..aliases import Settings
from ..config import Config, ModelConfig, at_depth, at_length, at_loops
from ..config.rules import has_factors
from ..config.schema import FIELDS
from ..data import Tokenizer
from ..errors import UserError
from ..inference.stored import Published, Stored, open_at_step
from ..inference.trained import load
from ..models import LanguageModel, declared, initial_values, parameters
from ..options import about

log = logging.getLogger(__name__)


def _architecture(model: ModelConfig) -> Settings:
    values = {
        f"model.{field.name}": getattr(model, field.name) for field in dataclasses.fields(model)
    }
    declarations = {key: about(FIELDS[key]) for key in values}
    return {k: values[k] for k, a in declarations.items() if a.inherited and not a.may_change}


def _brings_its_architecture(source: Stored) -> bool:
    """A published or converted model is no named model that the user could have chosen."""
    return not source.has_corpus or bool((source.record().export or {}).get("converted"))


def _adopted(config: Config, theirs: Config, is_published: bool) -> Settings:
    source, m, given = config.train.init_from, theirs.model, config.given
    if is_published and (
        config.model.name != m.name or config.model.recipe not in ("best", m.recipe)
    ):
        raise UserError(f"{source} is a plain transformer: use --config=transformer.")
    if "model.loops" in given and not is_published:
        m = at_loops(m, config.model.loops)
    elif "model.depth" in given and not is_published:
        m = at_depth(m, config.model.depth)
    settings, ours = _architecture(at_length(m, config.data.seq_len)), _architecture(config.model)
    given |= {"model.depth"} if "model.loops" in given and is_published else set()
    for key in (key for key in settings if key in given and ours[key] != settings[key]):
        raise UserError(
            f"{source} has {key}={settings[key]}, not {ours[key]}. Drop that key; `convert` makes "
            "a shared model from it."
        )
    log.info("The architecture is that of %s.", source)
    settings |= {"model.name": m.name, "model.recipe": m.recipe}
    if "optimizer.factors_as_matrices" not in given and has_factors(m):
        settings["optimizer.factors_as_matrices"] = True
    if config.data.tokenizer == "byte" and not config.data.is_task:
        settings |= {
            "data.tokenizer": theirs.data.tokenizer,
            "data.vocab_size": theirs.data.vocab_size,
        }
    return settings


def inherited_settings(config: Config, trust_code: bool = False) -> Settings:
    """The keys that the source decides. A workdir's other model keys must match already."""
    source = config.train.init_from
    if not source:
        return {}
    folder, step = open_at_step(source)
    record = folder.trusted_record(trust_code, "model.")
    folder.check_step(step)
    if _brings_its_architecture(folder):
        return _adopted(config, record.config, isinstance(folder, Published))

    theirs = record.config.model
    moved = at_length(at_depth(theirs, config.model.depth), config.data.seq_len)
    wanted, ours = _architecture(moved), _architecture(config.model)
    if theirs.lora_rank:
        wanted["model.lora_rank"] = theirs.lora_rank
        ours["model.lora_rank"] = config.model.lora_rank
    # These follow from the source, and from how the depth has changed, unless the user sets them.
    following = {"model.residual_scale"} - config.given | {"model.max_positions"}
    ignored = following | {"model.residual_scale"}
    if flags := [
        shlex.quote(f"--config.{k}={v}")
        for k, v in wanted.items()
        if v != ours[k] and k not in ignored
    ]:
        raise UserError(
            f"train.init_from={source} is a {theirs.name} of another architecture. To match it, "
            f"use its config and presets, or add:\n  {' '.join(flags)}"
        )
    return {key: wanted[key] for key in sorted(following)}


def _match_rows(table: np.ndarray, old: Tokenizer, new: Tokenizer) -> np.ndarray:
    """A token that both vocabularies have keeps its row; a new one starts at the mean row."""
    if old.has_tokens_of(new) and new.vocab_size <= len(table):
        return table[: new.vocab_size]
    index = {token: i for i, token in enumerate(old.token_bytes)}
    rows = np.array([index.get(token, -1) for token in new.token_bytes])
    log.info(
        "%d of %d tokens keep their rows; the others start at the mean.",
        (rows >= 0).sum(),
        len(rows),
    )
    return np.concatenate([table, table.mean(0, keepdims=True)])[rows]


def starting_values(
    config: Config, model: LanguageModel, tokenizer: Tokenizer, trust_code: bool = False
) -> Iterator[tuple[str, np.ndarray]]:
    """Each parameter's name and first value."""
    source, params, old = config.train.init_from, dict[str, np.ndarray](), None
    if source:
        trained = load(*open_at_step(source), trust_code=trust_code)
        params, old = jax.device_get(parameters(trained.model)), trained.tokenizer
    tensors = declared(model)
    for name, fresh in initial_values(model, config.seed):
        if old is None or (name not in params and ".adapters." in name):
            yield name, fresh
        elif tensors[name].role == "table":
            yield name, _match_rows(params[name], old, tokenizer)
        else:
            yield name, params[name]
