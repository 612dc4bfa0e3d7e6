"""Injections: how a segment's input enters each of its loops. Each is a file here."""

from .base import INJECTIONS, Injection

__all__ = ["INJECTIONS", "Injection"]
