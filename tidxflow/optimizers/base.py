"""What every optimiser must provide."""

from typing import Any, ClassVar, TypeAlias

import optax

from ..aliases import Settings
from ..kernels.execution import ExecutionPlan
from ..parts.options import option
from ..parts.registry import Part, PartConfig, Registry

Transformation: TypeAlias = optax.GradientTransformation


class UpdateRule(Part):
    """Turns gradients into directions: one way for block matrices, and one for the rest."""

    class Options(Part.Options):
        beta1: float = option(
            0.9,
            "Decay rate of the momentum, the moving average of the gradients (β₁). With Muon, "
            "the default is 0.8.",
            least=0,
            below=1,
        )
        beta2: float = option(
            0.99,
            "Decay rate of Adam's second moment, or of the momentum that Lion stores (β₂).",
            least=0,
            below=1,
        )
        factors_as_matrices: bool = option(
            True,
            "Give low-rank factors, including LoRA's, the update rule and weight decay of block "
            "matrices.",
        )
        base_width: int = option(
            0,
            "The `model.width` at which `optimizer.learning_rate` was tuned. At any other width, "
            "each tensor's learning rate is scaled as in μP, so that the same value stays the "
            "best. 0 turns the scaling off.",
            least=0,
            limit=65_536,
        )

    learning_rate: ClassVar[float]
    orthogonalises: ClassVar[bool] = False  # `for_matrices` gives updates of a fixed spectral norm.

    def __init__(self, config: PartConfig, plan: ExecutionPlan) -> None:
        self.config = config
        self.plan = plan

    def for_matrices(self) -> Transformation:
        """The rule for block matrices."""
        return self.for_the_rest()

    def for_the_rest(self) -> Transformation:
        """The rule for all other tensors, such as embeddings, norms and gates."""
        raise NotImplementedError

    @classmethod
    def config_defaults(cls, section: Any) -> Settings:
        return {"learning_rate": cls.learning_rate}


class DecayingRule(UpdateRule):
    """A rule with decoupled weight decay on block matrices."""

    class Options(UpdateRule.Options):
        weight_decay: float = option(
            0.0, "Decoupled weight decay of the block matrices. 0 turns it off.", least=0
        )
        decay_generators: bool = option(
            False,
            "Also apply weight decay to the networks that generate matrices from the time index t, "
            "such as those of `node`.",
        )

    def decayed(self, rule: Transformation) -> Transformation:
        """`rule`, followed by weight decay."""
        decay = self.config.weight_decay
        return optax.chain(rule, optax.add_decayed_weights(decay)) if decay else rule

    def for_matrices(self) -> Transformation:
        return self.decayed(self.for_the_rest())

    @classmethod
    def config_defaults(cls, section: Any) -> Settings:
        return super().config_defaults(section) | {"weight_decay": 0.1}


OPTIMIZERS = Registry(UpdateRule, __package__, "optimizer.name={}")
