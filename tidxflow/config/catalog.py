"""The named models and presets, as plain settings. docs/models.md explains them."""

from ..aliases import Settings
from ..tasks import TASKS

_RECURRENT_DEPTH: Settings = {
    "sharing": "shared",
    "prelude": 1,
    "coda": 1,
    "initial_state": "random",
    "train.loop_sampling": "poisson",
}

# What each named model is, whatever its recipe. A key with no section is the model's.
MODELS: dict[str, Settings] = {
    "tis": {"sharing": "gated", "second_mixer": "ssm"},
    "tim": {"sharing": "gated", "mlp_ratio": 2.0},
    "node": {"sharing": "generated", "block": "parallel", "step": "euler"},
    "hyper_stack": {"sharing": "generated_per_layer"},
    "transformer": {},
    "albert": {"sharing": "shared", "head": "factorised"},
    "universal": {"sharing": "shared", "step": "halting"},
    "deq": {"sharing": "shared", "step": "fixed_point"},
    "recursive": {"sharing": "low_rank"},
    "looped": {"sharing": "shared", "inject": "add", "loop_norm": True},
    "huginn": {
        **_RECURRENT_DEPTH,
        "inject": "concat",
        "post_norm": "sum",
        "head": "tied",
        "scale_embedding": True,
        "train.backprop_loops": 8,
        "train.loop_spread": 0.5,
    },
    "parcae": {
        **_RECURRENT_DEPTH,
        "inject": "decay",
        "qk_norm": True,
        "train.backprop_loops": 4,
        "train.loops_by_row": True,
    },
    "ouro": {"sharing": "shared", "post_norm": "branch", "loop_norm": True, "exit_gate": True},
    "loopformer": {
        "sharing": "shared",
        "step_conditioning": True,
        "train.shortcut_weight": 0.1,
        "train.consistency_weight": 0.1,
    },
    "trm": {
        "sharing": "shared",
        "step": "latent",
        "inject": "add",
        "core_blocks": 2,
        "post_norm": "only",
        "activation": "swiglu",
        "mlp_ratio": 3.0,
        "conv": 0,
        "scale_embedding": True,
        "train.backprop_loops": 1,
    },
    "basis": {"sharing": "basis"},
    # The convolution mixes tokens too, and would hide how well these mixers do it.
    "linformer": {"first_mixer": "linformer", "conv": 0},
    "performer": {"first_mixer": "performer", "conv": 0},
    "fnet": {"first_mixer": "fnet", "conv": 0},
    "s4": {"first_mixer": "s4", "conv": 0},
    "s5": {"first_mixer": "s5", "conv": 0},
    "mamba": {"first_mixer": "mamba", "second_mixer": "none", "conv": 0},
}

# Only parts that GPT-NeoX has. These override the model's own settings.
STOCK: Settings = {"norm": "layer", "conv": 0, "activation": "gelu", "head": "plain"}

# Only parts that Llama has.
LLAMA: Settings = {
    "norm": "rms",
    "conv": 0,
    "activation": "swiglu",
    "head": "tied",
    "mlp_ratio": 8 / 3,  # Three matrices then have the size of a 4× MLP's two.
}
RECIPES = {"best": {}, "stock": STOCK, "llama": LLAMA}

_PUBLISHED: Settings = {
    "norm": "layer",
    "conv": 0,
    "positions": "none",
    "activation": "gelu_tanh",
    "mlp_bias": True,
    "time_features": "sinusoidal",
    "gate_hidden": 0,
    "generator_scale": 1.0,
}
_GATED = _PUBLISHED | {"gate_init": "random", "generated_norms": True}
# The `reference` recipe, which differs from one published model to another.
REFERENCE: dict[str, Settings] = {
    "tis": _GATED | {"ssm_kind": "published"},
    "tim": _GATED | {"mlp_ratio": 1.0},
    "node": _PUBLISHED | {"attention_bias": True},
    "hyper_stack": _PUBLISHED | {"attention_bias": True, "generated_norms": True},
}

ON_THE_HUB = ("c4", "openwebtext", "fineweb_edu")
CORPORA = (
    "python_code",
    "wikitext2",
    "wikitext2_raw",
    "wikitext103",
    "wikitext103_raw",
    "ptb",
    "tinyshakespeare",
    "lm1b",
    "enwik8",
    *ON_THE_HUB,
)


def _size(width: int, depth: int, heads: int) -> Settings:
    return {"model.width": width, "model.depth": depth, "model.heads": heads}


# Sizes that are meant for a mesh of accelerators.
_LARGE: Settings = {
    "checkpoint.minutes": 10.0,
    "optimizer.base_width": 256,  # The default learning rates were tuned at this width.
}
_BIG: Settings = _LARGE | {"data.seq_len": 1024, "train.batch_size": 64}
# GPT-2's shape, with the batch and steps of llm.c's 10B-token run on FineWeb. The validation
# tokens are those that modded-nanogpt scores.
_GPT2: Settings = {
    **_size(768, 12, 12),
    **_LARGE,
    "model.head": "tied",
    "data.tokenizer": "openai-community/gpt2",
    "data.seq_len": 1024,
    "data.validation_tokens": 10_485_760,
    "train.batch_size": 512,
    "train.microbatches": 4,
    "train.steps": 19_560,
    "train.eval_every": 250,
    "train.eval_windows": 1024,
}

# For a converted model. McLeish et al. (2025) found Muon stable at this rate, where AdamW was not.
_HEAL: Settings = {
    "optimizer.name": "muon",
    "optimizer.learning_rate": 1e-3,
    "optimizer.adam_ratio": 0.1,
}

# The recipe with which the presets for tasks were tuned, and some of our studies were run.
_RELU2: Settings = {
    "model.activation": "relu2",
    "optimizer.beta1": 0.9,
    "optimizer.adam_ratio": 0.3,
}

PRESETS: dict[str, Settings] = {
    "reference": {
        "model.recipe": "reference",
        "optimizer.name": "adam",
        "optimizer.learning_rate": 3e-4,
        "optimizer.beta2": 0.999,
        "optimizer.clip": 0.0,
        "optimizer.warmup": 0.0,
        "optimizer.decay": 0.0,
    },
    "stock": {"model.recipe": "stock"},
    "llama": {"model.recipe": "llama"},
    "relu2": _RELU2,
    "elastic": {},  # All of its settings are in MODEL_PRESETS.
    "paper": {},  # So are this one's,
    "compact": {},  # and this one's.
    "finetune": {"optimizer.name": "adamw", "optimizer.learning_rate": 1e-4},
    "heal": _HEAL,
    "retrofit": {
        **_HEAL,
        "train.loop_sampling": "poisson",
        "train.loops_ramp": 0.25,
        "train.backprop_loops": 4,
    },
    "tiny": {
        **_size(32, 2, 2),
        "data.seq_len": 32,
        "train.steps": 40,
        "train.log_every": 5,
        "train.eval_every": 20,
        "train.eval_windows": 16,
        "train.sample_tokens": 16,
        "checkpoint.every": 20,
    },
    "small": _size(128, 4, 4),
    "medium": _size(256, 6, 4),
    "large": _size(512, 12, 8) | _LARGE,
    "124m": _GPT2,
    "xl": _size(768, 24, 12) | _BIG,
    "1b": _size(2048, 20, 16) | _BIG | {"mesh.data": 1, "mesh.fsdp": -1},
    **{name: {"data.name": name} for name in CORPORA},
    # A task's examples are short, so a batch takes more of them.
    **{name: {"data.name": name, "train.batch_size": 64} for name in TASKS.parts},
    # From 24 to 42 givens.
    "sudoku": {"data.name": "sudoku", "data.task_min_length": 39, "data.task_length": 57},
    "maze": {"data.name": "maze", "data.task_min_length": 4, "data.task_length": 20},
}

_ELASTIC: Settings = {
    "model.inject": "add",
    "model.loop_norm": True,
    "train.loop_sampling": "uniform",
    "train.min_loops": 2,
    "train.max_loops": 8,
}
# The best trials of the study `compact_search`, whose steps come to just under 15 TFLOP.
_COMPACT: Settings = {
    "model.depth": 4,
    "train.log_every": 50,
    "train.eval_every": 1000,
    "checkpoint.every": 1000,
}
_COMPACT_TIS: Settings = _COMPACT | {
    "model.width": 96,
    "model.prelude": 1,
    "model.coda": 1,
    "model.first_mixer": "ssm",
    "model.second_mixer": "mlp",
    "model.inject": "add",
    "model.loop_norm": True,
    "train.steps": 5168,
    "optimizer.learning_rate": 0.01,
}
_COMPACT_TRANSFORMER: Settings = _COMPACT | {
    "model.width": 80,
    "model.heads": 2,
    "model.qk_norm": True,
    "train.steps": 5885,
    "optimizer.learning_rate": 0.014,
    "optimizer.decay": 0.9,
}
# Length generalisation needs the convolution, no position encoding, and loops that follow the size.
_ON_A_TASK: Settings = {
    **_size(64, 6, 4),
    **_RELU2,
    "model.positions": "none",
    "train.loop_sampling": "length",
    "train.min_loops": 4,
    "train.extra_loops": 4,
    "train.steps": 3000,
    "train.eval_every": 500,
    "checkpoint.every": 500,
    "optimizer.learning_rate": 0.01,
    "data.task_curriculum": 0.2,
}
# For a puzzle on a grid, with or without shared weights.
_ON_A_GRID: Settings = {
    **_size(64, 4, 4),
    **_RELU2,
    "model.bidirectional": True,
    "model.positions": "coordinates",
    "model.conv": 0,
    "model.qk_norm": True,
    "model.attention_scale": 2.0,
    "train.deep_supervision": True,
    "data.task_pool": 4000,
    "train.batch_size": 32,
    "train.steps": 2000,
    "train.log_every": 50,
    "train.eval_windows": 64,
    "train.eval_every": 500,
    "checkpoint.every": 500,
    "optimizer.weight_decay": 0.05,
    "optimizer.adam_ratio": 0.5,
    "optimizer.warmup": 0.02,
}
# Four loops in each of up to six steps, so that training sees 24 loops for the price of four.
_REASONER: Settings = _ON_A_GRID | {
    "model.inject": "add",
    "model.loop_norm": True,
    "model.halting_head": True,
    "train.carry_steps": 6,
    "train.halting_weight": 0.2,
}
# A path is found cell by cell, so each mixer first looks at a cell's neighbours.
_IN_A_MAZE: Settings = _size(32, 4, 2) | {
    "model.conv": 3,
    "model.grid_conv": True,
    "data.task_pool": 5000,
    "train.steps": 2000,
    "train.eval_every": 250,
    "checkpoint.every": 250,
}
# What TRM has besides its recursion, which needs a task whose whole input is visible.
_TRM: Settings = {
    "model.bidirectional": True,
    "model.prefix_positions": 16,
    "model.halting_head": True,
    "model.stablemax": True,
    "train.carry_steps": 16,
    "train.halt_on": "head",
}
_TRM_SUDOKU: Settings = _TRM | {"model.first_mixer": "position_mlp"}
_LAPTOP_TRM: Settings = _size(64, 6, 4) | {
    "train.batch_size": 32,
    "train.steps": 3000,
    "train.eval_windows": 32,
    "train.eval_every": 500,
    "checkpoint.every": 500,
}
# The settings of its paper for Sudoku-Extreme: 50,000 epochs of 1,000 puzzles.
_PAPER_TRM: Settings = {
    **_TRM_SUDOKU,
    **_size(512, 6, 8),
    "data.name": "sudoku",
    "data.task_min_length": 53,
    "data.task_length": 57,
    "train.batch_size": 768,
    "train.steps": 65_104,
    "train.ema": 0.999,
    "train.eval_every": 1000,
    "train.eval_windows": 768,
    "checkpoint.minutes": 10.0,
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 1e-4,
    "optimizer.beta2": 0.95,
    "optimizer.weight_decay": 1.0,
    "optimizer.clip": 0.0,
    "optimizer.warmup": 2000 / 65_104,
    "optimizer.decay": 0.0,
}
# What a preset means for one model. Every preset's own settings come after these.
MODEL_PRESETS: dict[tuple[str, str], Settings] = {
    ("tis", "elastic"): _ELASTIC,
    ("tim", "elastic"): _ELASTIC,
    ("tis", "compact"): _COMPACT_TIS,
    ("transformer", "compact"): _COMPACT_TRANSFORMER,
    **{("looped", task): _ON_A_TASK for task in TASKS.parts},
    ("looped", "sudoku"): _REASONER,
    ("tim", "sudoku"): _REASONER | {"model.mlp_ratio": 4.0},
    ("tis", "sudoku"): _REASONER | {"model.second_mixer": "mlp"},  # An SSM is causal.
    ("transformer", "sudoku"): _ON_A_GRID,
    ("looped", "maze"): _REASONER | _IN_A_MAZE,
    ("transformer", "maze"): _ON_A_GRID | _IN_A_MAZE,
    ("trm", "sudoku"): _TRM_SUDOKU | _LAPTOP_TRM | {"model.position_hidden": 128},
    ("trm", "maze"): _TRM | _LAPTOP_TRM,
    ("trm", "paper"): _PAPER_TRM,
    ("trm", "tiny"): {"model.latent_steps": 2},
}


def dotted(settings: Settings) -> Settings:
    """Gives each key that has no section the section `model`."""
    return {key if "." in key else f"model.{key}": value for key, value in settings.items()}
