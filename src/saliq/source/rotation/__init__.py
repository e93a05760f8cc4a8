"""Rotating the source's residual stream."""
