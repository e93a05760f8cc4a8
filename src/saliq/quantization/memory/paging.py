"""Moving hidden states off the device while their batch is idle.

The model's own `forward` holds those tensors, so they cannot be replaced. Their storage is emptied
instead, and filled again when an operation is about to touch it.
"""

import contextlib
import ctypes
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from saliq.quantization.memory.chunking import Chunking

_FACTS = ("shape", "device", "dtype", "ndim")
_READS_NO_VALUES = {Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in _FACTS)}


def _tensors(structure: Any) -> Iterator[Tensor]:
    """Called for every operation, and several times as fast as a pytree."""
    if isinstance(structure, Tensor):
        yield structure
    elif isinstance(structure, tuple | list | dict):
        for part in structure.values() if isinstance(structure, dict) else structure:
            yield from _tensors(part)


def _storages(structure: Any) -> dict[int, UntypedStorage]:
    found = (t.untyped_storage() for t in _tensors(structure) if t.layout == torch.strided)
    return {id(storage): storage for storage in found}


def pinned_bytes(size: int) -> int:
    """As PyTorch allocates it."""
    return 1 << (size - 1).bit_length()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass
class _Room:
    free: int

    def take(self, size: int) -> bool:
        if fits := size <= self.free:
            self.free -= size
        return fits


@dataclass(eq=False)
class _Page:
    storage: "weakref.ref[UntypedStorage]"
    size: int
    is_out: bool = False
    copy: Tensor | int | None = None  # on the host, or an offset in the file
    rent: tuple[_Room, int] | None = None
    arrival: torch.cuda.Event | None = None  # while it is being fetched ahead

    def await_arrival(self) -> None:
        if self.arrival is not None:
            self.arrival.wait()
            self.arrival = None


class _Watch(TorchFunctionMode):
    def __init__(self, call: Callable[..., Any]) -> None:
        super().__init__()
        self._call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_NO_VALUES:
            return func(*args, **kwargs or {})
        return self._call(func, args, kwargs or {})


class Pager:
    """Keeps pages on the device while there is room, then on the host, then in a file."""

    def __init__(self, chunking: Chunking, device: torch.device, folder: Path) -> None:
        self._is_needed = not chunking.waits_in_block
        self._device = device
        self._folder = folder
        has_stream = self._is_needed and device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if has_stream else None
        self._on_device = _Room(chunking.device_room)
        self._on_host = _Room(chunking.host_room)
        self._idle = _Room(chunking.idle_room)
        self._pages: dict[int, _Page] = {}
        self._owned: dict[object, list[_Page]] = defaultdict(list)
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._gaps: dict[int, list[int]] = defaultdict(list)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        if self._file is not None:
            self._file.close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Within this, paged tensors can be read. Outside, touching one is a crash."""
        with self.writing(None, 0):
            yield

    def writing(self, owner: object, least_bytes: int) -> contextlib.AbstractContextManager[Any]:
        """As `reading`, but pages may change, and new tensors of this size become `owner`'s."""

        def call(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            given = _storages((args, kwargs))
            for storage in given.values():
                if page := self._page_of(storage):
                    self._bring_in(page, storage, may_change=owner is not None)
            result = func(*args, **kwargs)
            for key, storage in _storages(result).items() if owner is not None else ():
                is_new = key not in given and storage.device == self._device
                if is_new and storage.nbytes() >= least_bytes and storage.resizable():
                    self._adopt(owner, storage)
            return result

        return _Watch(call) if self._is_needed else contextlib.nullcontext()

    def _adopt(self, owner: object, storage: UntypedStorage) -> None:
        if self._page_of(storage) is None:
            self._pages[id(storage)] = page = _Page(weakref.ref(storage), storage.nbytes())
            self._owned[owner].append(page)

    def settle(self, owner: object, wanted: Iterable[Any]) -> None:
        """`owner` falls idle. The tensors in `wanted` are needed next, the rest perhaps never."""
        pages = self._owned.pop(owner, [])
        alive = [(page, storage) for page in pages if (storage := page.storage()) is not None]
        for page in set(pages) - {page for page, _ in alive}:
            self._release(page)
        self._pages = {key: page for key, page in self._pages.items() if page.storage() is not None}
        hot = _storages(list(wanted)) if alive else {}
        # The idle ones first, as they may give up room on the device.
        for page, storage in sorted(alive, key=lambda found: id(found[1]) in hot):
            if not page.is_out:
                self._put_away(page, storage, id(storage) in hot)
            self._owned[owner].append(page)

    def fetch_ahead(self, wanted: Iterable[Any]) -> None:
        """Copy these from the host while the GPU does what it is given next."""
        for storage in _storages(list(wanted)).values() if self._stream else ():
            page = self._page_of(storage)
            if self._stream and page and page.is_out and isinstance(page.copy, Tensor):
                storage.resize_(page.size)
                page.is_out = False
                # The memory is free only in the order of the main stream.
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    _as_bytes(storage).copy_(page.copy, non_blocking=True)
                page.arrival = self._stream.record_event()

    def _page_of(self, storage: UntypedStorage) -> _Page | None:
        page = self._pages.get(id(storage))
        return page if page and page.storage() is storage else None

    def _release(self, page: _Page) -> None:
        if page.rent is not None:
            page.rent[0].free += page.rent[1]
        if isinstance(page.copy, int):
            self._gaps[page.size].append(page.copy)
        page.copy = page.rent = None

    def _put_away(self, page: _Page, storage: UntypedStorage, is_hot: bool) -> None:
        page.await_arrival()
        if page.copy is None:
            self._release(page)
            if is_hot and self._on_device.take(page.size):
                page.rent = self._on_device, page.size
                return
            room = self._on_host if is_hot else self._idle
            if room.take(pinned_bytes(page.size)):
                page.rent = room, pinned_bytes(page.size)
                page.copy = torch.empty(page.size, dtype=torch.uint8, pin_memory=storage.is_cuda)
                page.copy.copy_(_as_bytes(storage), non_blocking=True)
            else:
                page.copy = self._write(_as_bytes(storage).cpu())
        storage.resize_(0)
        page.is_out = True

    def _bring_in(self, page: _Page, storage: UntypedStorage, may_change: bool) -> None:
        page.await_arrival()
        if page.is_out:
            storage.resize_(page.size)
            page.is_out = False
            if isinstance(page.copy, Tensor):
                _as_bytes(storage).copy_(page.copy, non_blocking=True)
            elif page.copy is not None:
                self._read(page.copy, _as_bytes(storage))
        if may_change and page.copy is not None:
            self._release(page)

    def _write(self, values: Tensor) -> int:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        if gaps := self._gaps[len(values)]:
            offset = gaps.pop()
        else:
            offset, self._file_size = self._file_size, self._file_size + len(values)
        self._file.seek(offset)
        self._file.write(_buffer(values))
        return offset

    def _read(self, offset: int, values: Tensor) -> None:
        assert self._file is not None
        on_host = values if values.is_cpu else torch.empty_like(values, device="cpu")
        self._file.seek(offset)
        self._file.readinto(_buffer(on_host))  # type: ignore[attr-defined]
        values.copy_(on_host)


def _buffer(values: Tensor) -> Any:
    """Not through NumPy, which would fix the storage's size for good."""
    return (ctypes.c_char * len(values)).from_address(values.data_ptr())
