"""The published "Standard" model's weights."""

from ..tensors import Group
from .base import SOURCES, WeightSource
from .generated import Generated
from .none import Independent


@SOURCES.register
class GeneratedPerLayer(Independent):
    """A separate generator for each layer."""

    has_generators = True

    class Options(Generated.Options, Independent.Options):
        pass

    @classmethod
    def for_group(cls, group: Group, config: Options, slot: str) -> WeightSource:
        return cls.for_own_source(lambda: Generated.for_group(group, config, slot), config)

    @classmethod
    def for_norm(cls, group: Group, config: Options, slot: str) -> WeightSource:
        return cls.for_own_source(lambda: Generated.for_norm(group, config, slot), config)
