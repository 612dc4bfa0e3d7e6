"""Formats that a model is written in or read from. Each is a file here."""

from .base import FORMATS, Compression, Format

__all__ = ["FORMATS", "Compression", "Format"]
