"""Products of float activations with packed weights, on CPUs and GPUs."""

from saliq.kernels.operation import fused_product, grouped_linear, kernel_name, linear
from saliq.kernels.spec import Fusion, exact
from saliq.kernels.weight import KernelWeight, WeightStack, join, prepare, stack

__all__ = [
    "Fusion",
    "KernelWeight",
    "WeightStack",
    "exact",
    "fused_product",
    "grouped_linear",
    "join",
    "kernel_name",
    "linear",
    "prepare",
    "stack",
]
