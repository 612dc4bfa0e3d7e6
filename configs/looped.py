"""A looped transformer: one block, with the input added at every loop."""

from ml_collections import ConfigDict

from tidxflow import make_config


def get_config(presets: str = "") -> ConfigDict:
    return make_config("looped", presets)
