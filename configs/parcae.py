"""Parcae: a looped core whose state decays as its input enters."""

from ml_collections import ConfigDict

from tidxflow import make_config


def get_config(presets: str = "") -> ConfigDict:
    return make_config("parcae", presets)
