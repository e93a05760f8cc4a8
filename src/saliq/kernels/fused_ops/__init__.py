"""What a block does between its products, a kernel for each: norms, gates and attention."""

import torch

from saliq.kernels.fused_ops.settings import (
    ACTIVATIONS,
    LAG,
    PAGE,
    TILE,
    AttentionSpec,
    DeltaSpec,
    DeltaWeights,
    FusedOps,
    MixtureOps,
    Norm,
    Rotation,
    Rows,
)

__all__ = [
    "ACTIVATIONS",
    "LAG",
    "PAGE",
    "TILE",
    "AttentionSpec",
    "DeltaSpec",
    "DeltaWeights",
    "FusedOps",
    "MixtureOps",
    "Norm",
    "Rotation",
    "Rows",
    "fused_ops_for",
]


def fused_ops_for(device: torch.device, dtype: torch.dtype) -> FusedOps | None:
    """`None` if there is no C compiler, which has had its notice. Triton fails at first use."""
    if device.type == "cuda":
        from saliq.kernels.fused_ops.gpu import TritonOps

        return TritonOps(device)
    from saliq.kernels.fused_ops.cpu import native_ops

    return native_ops(dtype) if device.type == "cpu" else None
