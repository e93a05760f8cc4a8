"""What a CUDA graph is to a GPU: a CPU's work, recorded once and replayed on the same memory.

Streaming a weight empties the caches, so the Python between two kernels runs from main memory.
A replay has only the calls that compute.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from saliq.core.context import setting
from saliq.core.torch_compat import tree_leaves, version_of

# A graph holds every intermediate result.
_MOST_BYTES = 1 << 26
_ALLOCATIONS = ("empty", "empty_like", "new_empty")
# Any other answer that is not a tensor may depend on values, and so may what the caller does next.
_DESCRIPTIONS = {
    *("__get__", "__len__", "dim", "ndimension", "numel", "size", "stride"),
    *("data_ptr", "element_size", "is_contiguous", "is_floating_point"),
}

_recording: ContextVar["CpuGraph | None"] = ContextVar("recording", default=None)


class DivergedError(Exception):
    """A result has another shape than it had when it was recorded."""


def call(function: Callable[..., Any], *arguments: Any) -> None:
    """Call a C kernel. It may be given addresses of tensors, but of no other temporary."""
    function(*arguments)
    if (graph := _recording.get()) is not None:
        graph.calls.append(partial(function, *arguments))


class CpuGraph(TorchFunctionMode):
    """Notes each C kernel and each PyTorch function that `work` calls."""

    def __init__(self, work: Callable[[], Tensor]) -> None:
        self.calls: list[Callable[[], Any]] = []
        self._made: list[Tensor] = []
        self._bytes, self._is_whole = 0, True
        with setting(_recording, self), self:
            self.result = work()

    def replay(self) -> Tensor:
        for operation in self.calls:
            operation()
        return self.result

    def is_faithful(self) -> bool:
        """Whether a replay gives the same bits, with nothing left of the first time."""
        if not self._is_whole:
            return False
        expected = self.result.clone()
        try:
            for tensor in filter(Tensor.is_floating_point, self._made):
                tensor.fill_(torch.nan)
            return self.replay().equal(expected)
        except (RuntimeError, IndexError, DivergedError):
            return False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _tensors_in((args, kwargs))
        versions, operation = _versions(given), partial(func, *args, **kwargs or {})
        result = operation()
        name = getattr(func, "__name__", "")
        if self._is_whole:
            self._note(name, operation, given, result, _versions(given) != versions)
        return result

    def _note(
        self,
        name: str,
        operation: Callable[[], Any],
        given: list[Tensor],
        result: Any,
        writes: bool,
    ) -> None:
        leaves = [one for one in tree_leaves(result) if one is not None]
        if not all(isinstance(one, Tensor) for one in leaves):
            self._is_whole = name in _DESCRIPTIONS
            return
        memories = {_memory(one) for one in given}
        made = [one for one in leaves if _memory(one) not in memories]
        self._made += made
        self._bytes += sum(one.nbytes for one in made)
        self._is_whole = self._bytes <= _MOST_BYTES
        if made and name not in _ALLOCATIONS:
            self.calls.append(partial(_repeat, operation, leaves))
        elif writes:
            self.calls.append(operation)
        elif any(one.ndim == 0 and not one.is_floating_point() for one in given[1:]):
            self._is_whole = False  # A view at a place that a tensor names.


def _tensors_in(values: Any) -> list[Tensor]:
    leaves = tree_leaves(values)
    leaves += [end for one in leaves if isinstance(one, slice) for end in (one.start, one.stop)]
    return [one for one in leaves if isinstance(one, Tensor)]


def _versions(tensors: list[Tensor]) -> list[int]:
    return [version_of(one) for one in tensors]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _repeat(operation: Callable[[], Any], targets: list[Tensor]) -> None:
    result = operation()
    found = [result] if isinstance(result, Tensor) else _tensors_in(result)
    for target, one in zip(targets, found, strict=True):
        if target.shape != one.shape:
            raise DivergedError
        target.copy_(one)
