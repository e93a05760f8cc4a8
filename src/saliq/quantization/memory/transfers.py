"""Reading the next block and writing the last one while the present one is computed."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from saliq.core.capture import between_captures
from saliq.core.torch_compat import tree_leaves, tree_map_only
from saliq.hf.skeleton import Block
from saliq.source.model import Source

Item = TypeVar("Item")

_COPYING_THREADS = 4
_WRITES_IN_FLIGHT = 2


def copied(tensors: Any, device: torch.device | None = None) -> Any:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(device or tensor.device, copy=True, memory_format=torch.contiguous_format)

    return tree_map_only(Tensor, copy, tensors)


class Transfers:
    """On a GPU, copies go through a stream of their own and do not queue behind the solver.

    Without `overlap`, all is done at once and in turn, which takes less memory.
    """

    def __init__(self, device: torch.device, overlap: bool) -> None:
        self._device = device
        self._overlap = overlap
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and overlap else None
        self._reader = ThreadPoolExecutor(1, "saliq-read")
        self._copiers = ThreadPoolExecutor(_COPYING_THREADS if self._stream else 1, "saliq-copy")
        self._writer = ThreadPoolExecutor(1, "saliq-write")
        self._writes: deque[Future[None]] = deque()
        self._failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # Even after an error or Ctrl-C, blocks that are solved get written.
        for pool in (self._writer, self._reader, self._copiers):
            pool.shutdown()
        if failure is None:
            self.flush()

    def _upload(self, tensor: Tensor) -> Tensor:
        if self._stream is None:
            return copied(tensor, self._device)
        pinned = tensor.pin_memory()
        with torch.cuda.stream(self._stream), between_captures:
            return pinned.to(self._device, non_blocking=True)

    def uploaded(self, tensors: Any) -> Any:
        copies = self._copiers.map(self._upload, tree_leaves(tensors))
        tensors = tree_map_only(Tensor, lambda _: next(copies), tensors)
        if self._stream is not None:
            self._stream.synchronize()
        return tensors

    def block(self, source: Source, block: Block) -> dict[str, Tensor]:
        """Its weights, on the device."""
        if self._overlap:
            return self.uploaded(source.read_block(block))
        names = source.block_names(block)
        return {name: self.uploaded(source.read([path])[path]) for name, path in names.items()}

    def _claimed(self, tensors: Any) -> Any:
        if self._stream is not None:
            for tensor in tree_leaves(tensors):
                tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensors

    def prefetched(self, read: Callable[[Item], Any], items: Sequence[Item]) -> Iterator[Any]:
        """What `read` has `uploaded` for each item. No reference to it is kept here."""
        if not self._overlap:
            yield from map(read, items)
            return
        ahead = deque(self._reader.submit(read, item) for item in items[:1])
        for index in range(len(items)):
            ahead[0].result()
            ahead.extend(self._reader.submit(read, item) for item in items[index + 1 : index + 2])
            yield self._claimed(ahead.popleft().result())

    def write(
        self,
        store: Callable[[Any], None],
        tensors: Any = (),
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Have `store` called with host copies of `tensors`, after every earlier write.

        `check` may refuse them once they are copied: until then, they may be mapped from a file.
        """
        if not self._overlap:
            held = copied(tensors, torch.device("cpu"))
            check()
            store(held)
            return
        while self._writes and (self._writes[0].done() or len(self._writes) >= _WRITES_IN_FLIGHT):
            self._writes.popleft().result()
        held = copied(tensors)  # Now, as the model may go on to change them in place.
        check()
        ready = torch.cuda.current_stream(self._device).record_event() if self._stream else None
        self._writes.append(self._writer.submit(self._store, store, held, ready))

    def _store(self, store: Callable[[Any], None], tensors: Any, ready: Any) -> None:
        if self._failed:
            return  # Nothing may be committed after a gap.
        self._failed = True
        if self._stream is not None:
            ready.synchronize()
            with torch.cuda.stream(self._stream):
                # Into pinned memory: a plain copy would hold up the solver's kernel launches.
                tensors = tree_map_only(Tensor, lambda t: t.to("cpu", non_blocking=True), tensors)
                self._stream.record_event().synchronize()
        store(tensors)
        self._failed = False

    def flush(self) -> None:
        while self._writes:
            self._writes.popleft().result()
