"""The `train` section of the config."""

from dataclasses import dataclass

from ..parts.options import option as key


@dataclass(frozen=True)
class TrainConfig:
    """The `train` section: the length and size of a run, its starting point and its loss."""

    steps: int = key(
        1000,
        "Number of optimiser steps. Raise it to extend a finished run.",
        least=1,
        below=2**31,
        may_change=True,
    )
    batch_size: int = key(
        8,
        "Global batch size: sequences per optimiser step, over all devices.",
        least=1,
        limit=2**24,
    )
    microbatches: int = key(
        1,
        "Gradient accumulation: the number of equal parts into which each batch is split, to save "
        "memory. It must divide `train.batch_size`.",
        least=1,
        limit=2**24,
        may_change=True,
    )
    log_every: int = key(
        10, "Steps between logged rows of training metrics.", least=1, may_change=True
    )
    eval_every: int = key(
        100,
        "Steps between evaluations on a subset of the validation split.",
        least=1,
        may_change=True,
    )
    eval_windows: int = key(
        64,
        "Size of the validation subset that is scored during training, in evenly spaced windows "
        "of `data.seq_len` tokens. The final score uses the whole split.",
        least=1,
        limit=10**7,
    )
    sample_tokens: int = key(
        64,
        "Length in tokens of the text sample that is generated for TensorBoard at each "
        "evaluation. 0 turns samples off.",
        least=0,
        limit=10**6,
        may_change=True,
    )
    trackers: str = key(
        "",
        "Experiment trackers that also get the metrics, the config and the text samples: `wandb`, "
        "`mlflow`, or both with a comma between.",
        may_change=True,
    )
    steps_per_dispatch: int = key(
        0,
        "The most optimiser steps that run in one call to the device, which saves Python overhead. "
        "If they would take over 3 seconds, steps run one at a time. 0 means up to 10 for a small "
        "model on a GPU or TPU, and otherwise 1.",
        least=0,
        limit=1000,
        may_change=True,
    )
    deterministic: bool = key(
        False,
        "On a GPU, use only kernels whose results repeat bit for bit. On any device, take one "
        "step per dispatch. Training is slower.",
        may_change=True,
    )
    ema: float = key(
        0.0,
        "Decay of an exponential moving average of the weights, such as 0.999. Evaluation, export "
        "and every other command then use the average. 0 keeps none.",
        least=0,
        below=1,
    )
    z_loss: float = key(
        0.0,
        "Weight of the z-loss, the squared logarithm of the softmax's normaliser, which keeps the "
        "logits from drifting. 1e-4 is usual. 0 leaves it out.",
        least=0,
    )
    quantization_noise: str = key(
        "none",
        "Train on weights with noise as large as the rounding of an export of this type, so that "
        "the rounding costs less. Evaluation and checkpoints have no noise.",
        ("none", "int8", "int4"),
    )
    max_nonfinite_steps: int = key(
        10,
        "A step whose gradient is NaN or infinite is skipped. The run fails if more than this many "
        "come in a row. With 0 it fails at the first.",
        least=0,
        limit=10**6,
        may_change=True,
    )
    init_from: str = key(
        "",
        "A model whose weights to start from: a workdir, an export, `hf:NAME` or "
        "`pretrained:NAME`. `DIR@best` or `DIR@500` picks a checkpoint. If empty, the weights "
        "start at random.",
        may_change=True,
    )
    branch_from: str = key(
        "",
        "A checkpoint to continue in a new workdir, as `RUN@STEP`, with its settings, weights, "
        "optimiser state, step and position in the data. The learning rate, the schedule, the "
        "steps, the batch size and the corpus may then differ.",
    )
    distill_from: str = key(
        "",
        "A teacher for knowledge distillation, named as in `train.init_from`. The KL divergence "
        "between its predictions and the model's is added to the loss. If empty, there is no "
        "teacher.",
    )
    distill_weight: float = key(
        1.0,
        "Weight of the distillation loss (the KL divergence from the teacher). The cross-entropy "
        "has weight 1.",
        above=0,
    )

    loop_sampling: str = key(
        "fixed",
        "How each training step's loop count is chosen. `fixed` always runs `model.loops`; "
        "`uniform` samples from `train.min_loops` to `train.max_loops`; `poisson` samples with a "
        "mean of `model.loops`; `length` follows the problem size of a generated task's batch.",
        ("fixed", "uniform", "poisson", "length"),
    )
    min_loops: int = key(
        1, "Smallest sampled loop count. Lower samples are raised to it.", least=1, limit=10_000
    )
    max_loops: int = key(
        0,
        "Largest sampled loop count. 0 means `model.loops` for `uniform` sampling, and 4 × "
        "`model.loops` + 8 for `poisson`.",
        least=0,
        limit=10_000,
    )
    loop_spread: float = key(
        0.0,
        "With `poisson` loop sampling, the σ of a log-normal distribution from which the Poisson "
        "rate is sampled, as in Huginn. 0 gives a plain Poisson distribution.",
        least=0,
        most=4,
    )
    extra_loops: int = key(
        2,
        "With `length` loop sampling, a step's loop count is the problem size plus a uniform "
        "sample from 0 to this number.",
        least=0,
        limit=10_000,
    )
    loops_by_row: bool = key(
        False, "Sample a separate loop count for each sequence, instead of one for the whole batch."
    )
    loops_from: float = key(
        0.0,
        "Late looping: the fraction of the steps, at the start of the run, that make only one pass "
        "through the core.",
        least=0,
        below=1,
    )
    loops_ramp: float = key(
        0.0,
        "Fraction of the steps, after `train.loops_from`, over which the loop count rises linearly "
        "from 1 to its fixed or sampled value. 0 adds all loops at once.",
        least=0,
        most=1,
    )
    loop_schedule_steps: int = key(
        0,
        "The number of steps of which `train.loops_from` and `train.loops_ramp` are fractions. 0 "
        "means `train.steps`. A run that is extended or branched keeps its value.",
        least=0,
        below=2**31,
    )
    backprop_loops: int = key(
        0,
        "Truncated backpropagation: gradients flow through only this many of the last loops. 0 "
        "backpropagates through all of them.",
        least=0,
        limit=10_000,
    )
    shortcut_weight: float = key(
        0.0,
        "Weight of the loss of a second forward pass that covers the same depth in fewer, uneven "
        "loops (LoopFormer's shortcut). 0 skips that pass.",
        least=0,
    )
    consistency_weight: float = key(
        0.0,
        "Weight of the squared distance between the final features of the shortcut pass (see "
        "`train.shortcut_weight`) and those of the full pass. 0 leaves it out.",
        least=0,
    )
    exit_entropy: float = key(
        0.05,
        "With `model.exit_gate`, the weight of an entropy bonus on the distribution over exit "
        "loops, which keeps it from collapsing onto one loop.",
        least=0,
    )
    deep_supervision: bool = key(
        False,
        "Average the loss over the outputs after every loop, or every layer of an unshared model, "
        "instead of using only the last.",
    )
    carry_steps: int = key(
        1,
        "Most optimiser steps that a row of the batch spends on one example of a task. Until it "
        "halts, it keeps the example and the core's state, without gradients. 1 carries nothing.",
        least=1,
        limit=10_000,
    )
    halt_on: str = key(
        "solved",
        "What makes a row take a new example before `train.carry_steps`: its whole answer being "
        "right, or the halting head giving that a probability above one half.",
        ("solved", "head"),
    )
    halt_exploration: float = key(
        0.1,
        "With `train.halt_on=head`, the probability that in a step a row may halt only if it has "
        "had a random number of steps, from 2 to `train.carry_steps`.",
        least=0,
        most=1,
    )
    halting_weight: float = key(
        0.5,
        "Weight of the halting head's loss: the binary cross-entropy of whether the whole answer "
        "is right.",
        above=0,
        limit=10**6,
    )

    @property
    def tracker_names(self) -> list[str]:
        """Each of `trackers`, once."""
        return list(dict.fromkeys(self.trackers.replace(",", " ").split()))
