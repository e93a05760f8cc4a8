"""Running a pass: as a CUDA graph or a CPU graph, one for each shape."""

import copy
import logging
import threading
import warnings
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from saliq.core import torch_compat
from saliq.core.capture import capturing, capturing_stream
from saliq.core.errors import first_line
from saliq.engine.runners.capabilities import logits_agree
from saliq.engine.runners.fused.checks import UnsuitedError
from saliq.engine.runners.fused.passes import Inputs, Shape
from saliq.hf.caches import STATES, states_of
from saliq.kernels.cpu.graph import CpuGraph, DivergedError
from saliq.kernels.spec import is_exact

logger = logging.getLogger(__name__)

# With more rows, Python is a small part of a pass.
_CPU_GRAPH_ROWS = 8
# Passes with prompts come in many shapes, and capturing one takes as long as several passes.
_PASSES_BEFORE_CAPTURE = 2
_FEWEST_NUMBERS = 1 << 17

# For each row, its recurrent states.
States = Sequence[Sequence[Tensor]]


class StateBuffers:
    """A cache for `rows` sequences, like the used `sample`, that keeps no keys or values.

    A model's own code updates its recurrent states in place, and a graph needs them at fixed
    addresses, so each pass copies them here and back.
    """

    def __init__(self, sample: Any, rows: int) -> None:
        self.cache = copy.copy(sample)
        self.cache.layers = [_emptied(layer, rows) for layer in sample.layers]
        self._states = states_of(self.cache.layers)
        self._rows = [[state[row, None] for state in self._states] for row in range(rows)]

    def load(self, states: States) -> None:
        for ours, theirs in self._pairs(states):
            torch_compat.foreach_copy(ours, theirs)

    def store(self, states: States) -> None:
        with torch.inference_mode():  # The states may have been made in it.
            for ours, theirs in self._pairs(states):
                torch_compat.foreach_copy(theirs, ours)

    def _pairs(self, states: States) -> list[tuple[list[Tensor], list[Tensor]]]:
        """By dtype, since only then are they copied in a few kernels."""
        pairs: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for row, own in zip(self._rows, states, strict=False):
            for ours, theirs in zip(row, own, strict=True):
                pairs[ours.dtype][0].append(ours)
                pairs[ours.dtype][1].append(theirs)
        return list(pairs.values())


def _emptied(layer: Any, rows: int) -> Any:
    layer = copy.copy(layer)
    layer.update = lambda keys, values, *_, **__: (keys, values)
    for name in filter(vars(layer).__contains__, STATES):
        held = getattr(layer, name).items()
        made = {at: s if s is None else s.new_zeros(rows, *s.shape[1:]) for at, s in held}
        setattr(layer, name, made)
    return layer


class Pending(NamedTuple):
    """The first `rows` of a pass have, in place of a token, its place among `tokens`."""

    tokens: Tensor
    rows: int


class Forward(Protocol):
    def __call__(
        self, inputs: Inputs, buffers: StateBuffers | None
    ) -> tuple[Tensor, Tensor | None]:
        """Logits `[rows or picks, vocabulary]`, and any last hidden states of all rows."""

    def state_buffers(self, rows: int) -> StateBuffers | None: ...

    def is_hooked(self) -> bool:
        """A CPU graph would skip a hook that was added while an engine runs."""


class _Slot:
    """The fixed places for passes of one shape. A pass that is `rehearsed` can be repeated."""

    def __init__(self, forward: Forward, shape: Shape, numbers: Tensor) -> None:
        with torch.inference_mode(False):  # They may be written to in either mode.
            self.inputs = Inputs.within(numbers, shape)
            self.buffers = forward.state_buffers(shape.rows)
        self._forward = forward
        self.hidden: Tensor | None = None  # of the last run
        self._recorded_hidden: Tensor | None = None
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None
        is_short_step = not shape.picks and shape.rows <= _CPU_GRAPH_ROWS
        self.has_cpu_graph = numbers.is_cpu and is_short_step and self.buffers is None
        self._is_hooked = forward.is_hooked
        self._cpu_graph: CpuGraph | None = None
        self._settings: tuple[int, bool] | None = None

    def forward(self) -> Tensor:
        logits, self.hidden = self._forward(self.inputs, self.buffers)
        return logits

    def run(self, states: States) -> Tensor:
        if (
            self.has_cpu_graph
            and not self._is_hooked()
            and (logits := self._replay_on_cpu()) is not None
        ):
            self.hidden = self._recorded_hidden
            return logits
        if self.buffers is not None:
            self.buffers.load(states)
        if self.captured is None:
            return self.forward()
        self.captured[0].replay()
        return self.captured[1]

    def _replay_on_cpu(self) -> Tensor | None:
        """A first pass may build kernels and fill caches, so it is the second that is recorded."""
        if self._settings != (settings := (torch.get_num_threads(), is_exact())):
            self._settings, self._cpu_graph = settings, None
            return None
        if self._cpu_graph is None:
            with torch.inference_mode(False), torch.no_grad(), self.inputs.rehearsed():
                cpu_graph = CpuGraph(self.forward)
                is_faithful = cpu_graph.is_faithful()
            if is_faithful:
                logger.debug("Recorded a CPU graph.")
                self._cpu_graph, self._recorded_hidden = cpu_graph, self.hidden
                return cpu_graph.result if self.inputs.rows.spans is None else cpu_graph.replay()
        else:
            try:
                logits = self._cpu_graph.replay()
                logger.debug("Replayed a CPU graph.")
                return logits
            except DivergedError:
                if self.inputs.rows.spans is not None:  # Some states have taken the pass already.
                    self.has_cpu_graph, self._cpu_graph = False, None
                    raise
        self.has_cpu_graph, self._cpu_graph = False, None
        return None


class GraphRunner:
    """Threads take turns, since a graph has one place for its inputs and one for its logits.

    If it `is_eager`, passes have their usual shapes, but none is captured.
    """

    def __init__(self, forward: Forward, device: torch.device, is_eager: bool = False) -> None:
        self.has_graphs = device.type == "cuda"
        self._forward, self._device, self._is_eager = forward, device, is_eager
        self._slots: dict[Shape, _Slot] = {}
        self._sightings: Counter[Shape] = Counter()
        self._numbers = torch.empty(0)
        self._lock = threading.Lock()
        self._stream: torch.cuda.Stream | None = None

    def run(
        self,
        numbers: "array[int]",
        shape: Shape,
        count: int,
        states: States,
        pending: Pending | None,
        may_capture: bool = True,
        is_expected: bool = False,
        on_hidden: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """The first `count` logits, in float32. A shape that `is_expected` is captured at once.

        `on_hidden` gets a copy of the last hidden states, `[rows, width]`.
        """
        with self._lock, torch.no_grad(), self._in_order():
            self._upload(numbers)
            if shape not in self._slots:
                kept = self._slots.items()
                self._slots = {key: one for key, one in kept if one.captured or one.has_cpu_graph}
                self._slots[shape] = _Slot(self._forward, shape, self._numbers)
            slot = self._slots[shape]
            if pending is not None:
                places = slot.inputs.tokens[: pending.rows]
                places.copy_(pending.tokens[places])
            if self._is_eager:
                slot.has_cpu_graph = False
            elif self.has_graphs and may_capture and slot.captured is None:
                self._sightings[shape] += 1
                if (
                    is_expected
                    or not shape.picks
                    or self._sightings[shape] > _PASSES_BEFORE_CAPTURE
                ):
                    with slot.inputs.rehearsed():
                        self._try_capture(slot, states)
            logits = slot.run(states)[:count].to(torch.float32, copy=True)
            if slot.buffers is not None:
                slot.buffers.store(states)
            if on_hidden is not None and slot.hidden is not None:
                on_hidden(slot.hidden.flatten(0, -2).clone())
            return logits

    def _upload(self, numbers: "array[int]") -> None:
        """All graphs read one buffer. If that has to grow, they are captured anew."""
        if len(numbers) > len(self._numbers):
            if self._slots and self._device.type == "cuda":
                torch.cuda.current_stream().synchronize()
            self._slots = {}
            with torch.inference_mode(False):
                size = max(2 * len(numbers), _FEWEST_NUMBERS)
                self._numbers = torch.zeros(size, dtype=torch.long, device=self._device)
        source = torch.frombuffer(numbers, dtype=torch.long)
        source = source.pin_memory() if self._device.type == "cuda" else source
        self._numbers[: len(numbers)].copy_(source, non_blocking=True)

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

    def _try_capture(self, slot: _Slot, states: States) -> None:
        side = capturing_stream(self._device, 0)
        side.wait_stream(torch.cuda.current_stream())
        # Capturing makes tensors for the random generator, which is used in either mode.
        with torch.cuda.stream(side), torch.inference_mode(False), torch.no_grad():
            expected, has_waited = _watched(slot, states)
            if has_waited:  # A first pass may, as it fills caches.
                expected, has_waited = _watched(slot, states)
        side.synchronize()
        try:
            # A capture that fails can leave PyTorch unusable, so its usual cause is ruled out.
            if has_waited:
                raise UnsuitedError("its forward pass waits for the GPU")
            slot.captured = self._capture(slot)
            found = slot.run(states)[0].float()
            has_overflowed = not (expected < torch.inf).all()
            if not (has_overflowed or logits_agree(found, expected.float(), expected.dtype)):
                raise UnsuitedError("a graph gave other logits")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, UnsuitedError) as error:
            self.has_graphs, slot.captured = False, None
            logger.warning("This model runs without CUDA graphs: %s.", first_line(error))

    def _capture(self, slot: _Slot) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, side = torch.cuda.CUDAGraph(), capturing_stream(self._device, 0)
        pool = next((one.captured[0].pool() for one in self._slots.values() if one.captured), None)
        with (
            torch.cuda.stream(side),
            torch.inference_mode(False),
            torch.no_grad(),
            capturing(graph, pool),
        ):
            return graph, slot.forward()


def _watched(slot: _Slot, states: States) -> tuple[Tensor, bool]:
    """The first logits of a pass, and whether it waited for the GPU."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            logits = slot.run(states)[0]
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    return logits, any("called a synchronizing" in str(warning.message) for warning in caught)
