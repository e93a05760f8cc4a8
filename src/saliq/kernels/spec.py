"""A product to be done, and a kernel that can do it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from saliq.core.context import setting
from saliq.kernels import input_rounding, layouts, records
from saliq.kernels.weight import KernelWeight, bits_of
from saliq.schemes.inputs import InputScheme

# Takes `[..., in]`, the weight, and the bias or the experts' routes. The result is never a view,
# which autograd would forbid LoRA layers to change in place.
Multiply = Callable[[Any, KernelWeight, Tensor | None], Tensor]
# Gives the dense `[out, in]`.
Expand = Callable[[KernelWeight, torch.dtype], Tensor]

_exact = ContextVar("exact", default=os.environ.get("SALIQ_EXACT", "") not in ("", "0"))
_is_chained = ContextVar("is_chained", default=False)


@contextmanager
def chained() -> Iterator[None]:
    """In this thread, products get the tiles that suit starting while the kernel before runs."""
    with setting(_is_chained, True):
        yield


@contextmanager
def exact() -> Iterator[None]:
    """In this thread, keep CPU kernels from rounding activations to 8 bits."""
    with setting(_exact, True):
        yield


def is_exact() -> bool:
    return _exact.get()


class Kernel(NamedTuple):
    name: str
    multiply: Multiply
    expand: Expand | None = None
    takes_experts: bool = False
    rounds_inputs: bool = False
    takes_bytes: bool = False  # `ByteRows`, in place of its inputs


class Candidate(NamedTuple):
    toolchain: str
    build: Callable[[], Kernel]


class Fusion(NamedTuple):
    """What a CUDA kernel does beyond the product. Rows that no expert gets are left unwritten."""

    # The place in `ACTIVATIONS` of what the first half of the outputs gates the second with.
    activation: int | None = None
    # Unless it is 0, the routes are each row's expert, as int64, and so many rows share an input.
    repeats: int = 0
    # An earlier product has read these routes, so weights can be fetched while that one runs.
    routes_are_settled: bool = False
    # Unless it is 0, a result is the weighted sum of so many rows, routed as with `repeats`.
    summands: int = 0


class MatmulSpec(NamedTuple):
    """All that the choice of a kernel depends on."""

    device: torch.device
    step_dtype: torch.dtype
    layout: str
    out_features: int
    in_features: int
    group_width: int
    rows: int
    dtype: torch.dtype
    experts: int = 0  # none for an ordinary product
    exact: bool = False
    inputs: InputScheme | None = None
    fusion: Fusion | None = None
    is_chained: bool = False

    @classmethod
    def of(
        cls, weight: KernelWeight, rows: int, dtype: torch.dtype, experts: int = 0
    ) -> "MatmulSpec":
        described = weight.tensors[0].device, weight.step_dtype, *weight.description
        inputs = weight.inputs if weight.inputs and input_rounding.is_on() else None
        return cls(*described, rows, dtype, experts, _exact.get(), inputs, None, _is_chained.get())

    @property
    def bits(self) -> int:
        return bits_of(self.layout)

    @property
    def repeats(self) -> int:
        return self.fusion.repeats if self.fusion else 0

    @property
    def summands(self) -> int:
        return self.fusion.summands if self.fusion else 0

    @property
    def is_by_choices(self) -> bool:
        """Whether each row names its expert. Otherwise experts' rows are sorted."""
        return bool(self.repeats or self.summands)

    @property
    def panels(self) -> int:
        return -(-self.out_features // layouts.PANEL)

    @property
    def chunks(self) -> int:
        return -(-self.in_features // records.CHUNK)

    @property
    def span(self) -> int:
        return records.span(self.group_width, self.in_features)

    @property
    def typical_rows(self) -> int:
        """The rows that one weight meets: an expert's share, if they were spread evenly."""
        return 1 if self.is_by_choices else -(-self.rows // max(self.experts, 1))

    def row_tiles(self, height: int) -> int:
        """Enough tiles of `height` rows, however the rows fall among the experts."""
        return min(self.rows, -(-self.rows // height) + max(self.experts - 1, 0))
