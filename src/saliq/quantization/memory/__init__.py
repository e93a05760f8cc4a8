"""Fitting a run to its memory and its disk."""
