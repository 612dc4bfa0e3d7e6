"""What the state-space mixers share."""

import math
from typing import Any, ClassVar

import numpy as np

from ...options import option
from ..tensors import Shape
from .base import Mixer

# States per unit of width: as many as keep `tis` within 715,840 parameters.
_STATE_RATIO = 11 / 16


def inverse_softplus(x: np.ndarray) -> np.ndarray:
    return np.log(np.expm1(x))


def log_step(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    return rng.uniform(np.log(1e-3), np.log(1e-1), shape)


class StateSpace(Mixer):
    class Options(Mixer.Options):
        ssm_state: int = option(
            64, "SSM states: in all for `ssm` and `s5`, per channel for `s4` and `mamba`.", least=1
        )

    config: Options
    cuts_at_examples = True
    states_per_channel: ClassVar[int | None] = None  # Their usual number, if it has such.

    @classmethod
    def config_defaults(cls, model: Any) -> dict[str, int]:
        if cls.states_per_channel:
            return {"ssm_state": cls.states_per_channel}
        in_all = 2 * math.ceil(model.width * _STATE_RATIO / 2)
        return {} if model.recipe == "reference" else {"ssm_state": in_all}


class PerChannelStates(StateSpace):
    states_per_channel: ClassVar[int | None] = 16
    default_precedence = 1  # The other kind's number, for each channel, would be far too many.
