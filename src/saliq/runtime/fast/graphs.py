"""Running a pass: on a GPU as a CUDA graph, and on a CPU from a tape, one for each shape."""

import functools
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from saliq.core.capture import capturing, side_stream
from saliq.core.errors import first_line
from saliq.kernels.problem import is_exact
from saliq.kernels.tape import DivergedError, Tape
from saliq.runtime.abilities import logits_agree
from saliq.runtime.fast.checks import UnsuitedError
from saliq.runtime.fast.states import Workbench
from saliq.runtime.room import Room

logger = logging.getLogger(__name__)

# With more rows, Python is a small part of a pass.
_TAPED_ROWS = 8


class Entry(NamedTuple):
    """One token of a pass. The first four are a column of `Rows.table`."""

    address: int
    capacity: int
    first: int
    column: int
    token: int
    position: int


class Shape(NamedTuple):
    """Logits are for `picks` rows. With none, they are for all, and no two share a sequence."""

    rows: int
    picks: int
    splits: int


class Forward(Protocol):
    def __call__(self, inputs: Tensor, shape: Shape, bench: Workbench | None) -> Tensor:
        """From all that `flattened` lists to logits `[rows or picks, vocabulary]`."""

    def workbench(self, rows: int) -> Workbench | None: ...

    def is_hooked(self) -> bool:
        """A tape would skip a hook that was added while an engine runs."""


FILLER = Entry(0, 0, 0, -1, 0, 0)


def flattened(entries: Sequence[Entry], picks: Sequence[int], shape: Shape) -> list[int]:
    """Each field of the entries in turn, and then the picks."""
    fields = zip(*entries, *[FILLER] * (shape.rows - len(entries)), strict=True)
    return [*(one for field in fields for one in field), *picks, *[0] * (shape.picks - len(picks))]


class _Slot:
    """The fixed places for passes of one shape. A pass can be repeated, after another `load`."""

    def __init__(self, forward: Forward, shape: Shape, size: int, device: torch.device) -> None:
        with torch.inference_mode(False):  # They may be written to in either mode.
            self.inputs = torch.empty(size, dtype=torch.long, device=device)
            self.bench = forward.workbench(shape.rows)
        self.forward = functools.partial(forward, self.inputs, shape, self.bench)
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        is_short_step = not shape.picks and shape.rows <= _TAPED_ROWS
        self.is_taped = device.type == "cpu" and is_short_step and self.bench is None
        self._is_hooked = forward.is_hooked
        self._tape: Tape | None = None
        self._settings: tuple[int, bool] | None = None

    def run(self, rooms: Sequence[Room]) -> Tensor:
        if self.is_taped and not self._is_hooked() and (logits := self._from_tape()) is not None:
            return logits
        if self.bench is not None:
            self.bench.load(rooms)
        if self.captured is None:
            return self.forward()
        self.captured[0].replay()
        return self.captured[1]

    def _from_tape(self) -> Tensor | None:
        """A first pass may build kernels and fill caches, so it is the second that is recorded."""
        if self._settings != (settings := (torch.get_num_threads(), is_exact())):
            self._settings, self._tape = settings, None
            return None
        if self._tape is None:
            with torch.inference_mode(False), torch.no_grad():
                tape = Tape(self.forward)
                if tape.is_faithful():
                    self._tape = tape
                    return tape.result
        else:
            with suppress(DivergedError):
                return self._tape.replay()
        self.is_taped, self._tape = False, None
        return None


class Runner:
    """Threads take turns, since a graph has one place for its inputs and one for its logits."""

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self.has_graphs = device.type == "cuda"
        self._forward, self._device = forward, device
        self._slots: dict[Shape, _Slot] = {}
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None

    def run(
        self,
        numbers: list[int],
        shape: Shape,
        count: int,
        rooms: Sequence[Room],
        known: Mapping[str, Tensor],
    ) -> Tensor:
        """The first `count` logits, in float32. `known` has fields that are on the device."""
        with self._lock, torch.no_grad(), self._in_order():
            if shape not in self._slots:
                kept = self._slots.items()
                self._slots = {key: one for key, one in kept if one.captured or one.is_taped}
                self._slots[shape] = _Slot(self._forward, shape, len(numbers), self._device)
            slot = self._slots[shape]
            source = torch.tensor(numbers, device="cpu", pin_memory=self._device.type == "cuda")
            slot.inputs.copy_(source, non_blocking=True)
            for field, values in known.items():
                slot.inputs.narrow(0, Entry._fields.index(field) * shape.rows, count).copy_(values)
            if self.has_graphs and slot.captured is None:
                self._try_capture(slot, rooms)
            logits = slot.run(rooms)[:count].to(torch.float32, copy=True)
            if slot.bench is not None:
                slot.bench.store(rooms)
            return logits

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        if self._device.type != "cuda":
            yield
            return
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
            yield

    def _try_capture(self, slot: _Slot, rooms: Sequence[Room]) -> None:
        expected = slot.run(rooms)[0]
        try:
            slot.captured = self._capture(slot)
            found = slot.run(rooms)[0].float()
            has_overflowed = not (expected < torch.inf).all()
            if not (has_overflowed or logits_agree(found, expected.float(), expected.dtype)):
                raise UnsuitedError("a graph gave other logits")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, UnsuitedError) as error:
            self.has_graphs, slot.captured = False, None
            logger.warning("This model runs without CUDA graphs: %s.", first_line(error))

    def _capture(self, slot: _Slot) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, side = torch.cuda.CUDAGraph(), side_stream(self._device, "capturing")
        pool = next((one.captured[0].pool() for one in self._slots.values() if one.captured), None)
        side.wait_stream(torch.cuda.current_stream())
        # Capturing makes tensors for the random generator, which is used in either mode.
        with torch.cuda.stream(side), torch.inference_mode(False), torch.no_grad():
            # A capture that fails can leave PyTorch unusable, so its usual cause is ruled out.
            with _never_waiting():
                slot.forward()
            side.synchronize()
            with capturing(graph, pool):
                return graph, slot.forward()


@contextmanager
def _never_waiting() -> Iterator[None]:
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        torch.cuda.current_stream().synchronize()
        raise UnsuitedError("its forward pass waits for the GPU")
