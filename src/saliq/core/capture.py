"""Recording a GPU's work as a CUDA graph."""

import functools
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# During a capture PyTorch cannot free cached memory. A thread that may need it to takes this.
between_captures = threading.RLock()


@functools.cache
def capturing_stream(device: torch.device, lane: int, /) -> torch.cuda.Stream:
    """Always the same, as cuBLAS keeps a workspace for every stream that it has met.

    A graph uses that of its capture, so graphs that are to run at once each need a `lane`.

    PyTorch hands out 32 streams of each priority in a circle. One of the usual priority would
    sooner or later be that of a thread that copies, whose work would then be captured.
    """
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """On the current stream, which must be a `capturing_stream`. Other threads may go on."""
    with between_captures, _without_collection():
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing another graph would spoil a capture."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
