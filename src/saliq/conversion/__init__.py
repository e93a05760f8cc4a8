"""Whole checkpoints: reading any format, rewriting it as another, and checking it."""

from saliq.conversion.api import convert

__all__ = ["convert"]
