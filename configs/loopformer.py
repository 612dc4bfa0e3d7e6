"""LoopFormer: a looped block that is told each step's start and size."""

from ml_collections import ConfigDict

from tidxflow import make_config


def get_config(presets: str = "") -> ConfigDict:
    return make_config("loopformer", presets)
