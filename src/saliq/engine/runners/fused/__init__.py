"""The fast path: passes through a rewired copy of the model, with fused ops and CUDA graphs."""

from saliq.engine.runners.fused.building import fast_path, obstacle_to_speed
from saliq.engine.runners.fused.path import FastPath

__all__ = ["FastPath", "fast_path", "obstacle_to_speed"]
