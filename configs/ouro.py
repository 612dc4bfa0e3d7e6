"""Ouro: a looped block with a gate that learns when each token may stop."""

from ml_collections import ConfigDict

from tidxflow import make_config


def get_config(presets: str = "") -> ConfigDict:
    return make_config("ouro", presets)
