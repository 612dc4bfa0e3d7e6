"""Huginn: a prelude, a core with a drawn number of loops, and a coda."""

from ml_collections import ConfigDict

from tidxflow import make_config


def get_config(presets: str = "") -> ConfigDict:
    return make_config("huginn", presets)
