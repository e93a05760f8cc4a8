"""Products of float activations with packed weights, on CPUs and GPUs."""

from saliq.kernels.operation import grouped_linear, kernel_name, linear
from saliq.kernels.spec import chained, exact
from saliq.kernels.weight import KernelWeight, WeightStack, join, prepare, stack

__all__ = [
    "KernelWeight",
    "WeightStack",
    "chained",
    "exact",
    "grouped_linear",
    "join",
    "kernel_name",
    "linear",
    "prepare",
    "stack",
]
