"""Huge pages for weights and caches on a CPU. Every token reads them all; small pages are slow."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 1 << 21


def concatenate(parts: Sequence[Tensor]) -> Tensor:
    """A contiguous `torch.cat(parts)`, in huge pages where the system has them."""
    first = parts[0]
    flat = _mapped(sum(part.numel() for part in parts), first.dtype, first.device)
    if flat is None:
        return torch.cat(tuple(parts)).contiguous()
    return torch.cat(tuple(parts), out=flat.view(-1, *first.shape[1:]))


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    flat = _mapped(math.prod(shape), dtype, device)
    return torch.zeros(shape, dtype=dtype, device=device) if flat is None else flat.view(shape)


def _mapped(count: int, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Zeros. If the system refuses, PyTorch's own allocator is left to say why."""
    size = count * dtype.itemsize
    if not (device.type == "cpu" and size >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")):
        return None
    try:
        # Linux aligns a mapping whose length is a multiple of the huge page.
        memory = mmap.mmap(-1, size + -size % HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    except OSError:
        return None
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size - size % HUGE_PAGE_BYTES)
    return torch.frombuffer(memory, dtype=dtype, count=count)
