"""Basis Sharing: neighbouring layers share each matrix's basis."""

from ml_collections import ConfigDict

from tidxflow import make_config


def get_config(presets: str = "") -> ConfigDict:
    return make_config("basis", presets)
