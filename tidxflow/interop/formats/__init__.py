"""Formats that a model is written in or read from. Each is a file here."""

from .base import FORMATS, Compression, Format, foreign_source

__all__ = ["FORMATS", "Compression", "Format", "foreign_source"]
