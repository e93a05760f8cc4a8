"""Rounding many equal sets of outputs on a GPU, for the price of launching one.

A turn is hundreds of small kernels, which take longer to launch than to run. Each fills a small
part of the GPU, so the turns of several weights can also run side by side.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from saliq.core.capture import between_captures, capturing, capturing_stream
from saliq.schemes.weight import QuantizedWeight

Rounding = Callable[[Tensor], QuantizedWeight]
Result = TypeVar("Result")
# Work that pauses whenever it has given the GPU something to do.
Job = Generator[None, None, Result]

LANES = 4
# Rows of this many floats suit the fastest matrix products.
_ALIGNMENT = 16
# What has been launched in this process, and so has its kernels compiled and its caches filled.
_launched: set[Hashable] = set()


@functools.cache
def _readied_stream(device: torch.device, lane: int) -> torch.cuda.Stream:
    """With cuBLAS's workspace made already, as it would keep the first graph's memory alive."""
    with torch.cuda.stream(stream := capturing_stream(device, lane)):
        square = torch.ones(_ALIGNMENT, _ALIGNMENT, device=device)
        torch.mm(square, square)
    return stream


class _Replayed:
    def __init__(self, rounded: Rounding, weight: Tensor, kind: Hashable) -> None:
        self._rounded, self._weight = rounded, weight
        self._kind = kind, weight.shape, weight.device
        self._stream = torch.cuda.current_stream(weight.device)
        self._has_tried = False
        self._pool: torch.cuda.MemPool | None = None
        self._captured: tuple[torch.cuda.CUDAGraph, QuantizedWeight] | None = None

    def __call__(self, weight: Tensor) -> QuantizedWeight:
        outputs = slice(weight.shape[1])
        self._weight[:, outputs] = weight
        if self._kind in _launched and not self._has_tried:
            self._has_tried = True
            self._capture()
        if self._captured is None:
            result = self._rounded(self._weight)
            _launched.add(self._kind)
            return result.rows(outputs)
        graph, result = self._captured
        graph.replay()
        return result.rows(outputs).mapped(Tensor.clone)

    def _capture(self) -> None:
        graph, self._pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
        device = self._weight.device
        is_lane = self._stream in [capturing_stream(device, lane) for lane in range(LANES)]
        stream = self._stream if is_lane else _readied_stream(device, 0)
        # A capture cannot draw on cached memory. Launching gives the same bits, only later.
        with (
            contextlib.suppress(torch.OutOfMemoryError),
            torch.cuda.stream(stream),
            capturing(graph, self._pool.id),
        ):
            self._captured = graph, self._rounded(self._weight)
        del graph
        if self._captured is None:
            self.close()

    def close(self) -> None:
        """A pool that goes after its graph gives its memory back at once."""
        self._stream.synchronize()
        with between_captures:
            self._captured = None
            self._pool = None


@contextlib.contextmanager
def repeated(
    rounded: Rounding, like: Tensor, most_outputs: int, kind: Hashable
) -> Iterator[Rounding]:
    """`rounded`, for weights `[in, out]` with the inputs of `like`. Outputs must be independent.

    Functions of one `kind` launch the same kernels.
    """
    if not like.is_cuda:
        yield rounded
        return
    padded = like.new_zeros(len(like), -(-most_outputs // _ALIGNMENT) * _ALIGNMENT)
    with contextlib.closing(_Replayed(rounded, padded, kind)) as replayed:
        yield replayed


def finished(job: Job[Result]) -> Result:
    try:
        while True:
            next(job)
    except StopIteration as end:
        return end.value


def side_by_side(jobs: Sequence[Job[Result]], device: torch.device) -> list[Result]:
    """The same as each `finished`. What they share, they must only read."""
    if device.type != "cuda" or len(jobs) == 1:
        return [*map(finished, jobs)]
    main = torch.cuda.current_stream(device)
    results: dict[int, Result] = {}
    lanes = [_readied_stream(device, lane) for lane in range(min(len(jobs), LANES))]
    with contextlib.ExitStack() as stack:
        for lane in lanes:
            lane.wait_stream(main)
            # Memory that either stream frees is reused at once, so neither may run ahead.
            stack.callback(lane.synchronize)
        for job in jobs:
            stack.callback(job.close)
        while len(results) < len(jobs):
            for (index, job), lane in zip(enumerate(jobs), itertools.cycle(lanes)):
                try:
                    with torch.cuda.stream(lane):
                        if index not in results:
                            next(job)
                except StopIteration as end:
                    results[index] = end.value
    return [results[index] for index in range(len(jobs))]
