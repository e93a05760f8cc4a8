"""Choosing the fastest chunking that fits a budget."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from saliq.core.errors import ResourceError
from saliq.quantization.memory.budget import Budget, Memory
from saliq.quantization.memory.chunking import LEAST_SOLVER_BYTES, Chunking
from saliq.quantization.memory.footprint import Footprint

# Left unplanned, for the prediction's error and for fragments.
_RESERVE = 0.06
# The process differs a little from start to start, and a quoted size must work the next time.
_JITTER = 24 << 20
_ROOMY = 1.5  # times the peak, which leaves room for a heap's fragments


def _halves(start: int, least: int) -> Iterator[int]:
    yield start
    while start > least:
        yield (start := max(start // 2, least))


def _slowdown(chunking: Chunking, first: Chunking, footprint: Footprint) -> float:
    """Roughly, as a share of the time that `first` takes."""
    return (
        (0 if chunking.waits_in_block else 0.4)
        + (0 if chunking.overlaps_io else 0.25)
        + 0.08 * (first.batch_tokens / chunking.batch_tokens - 1)
        + 0.04 * footprint.most_chunks(chunking)
    )


def _candidates(footprint: Footprint, first: Chunking, keeps_result: bool) -> list[Chunking]:
    """The fastest first."""
    options = itertools.product(
        _halves(first.batch_tokens, footprint.tokens.longest_row),
        _halves(first.solver_bytes, LEAST_SOLVER_BYTES),
        (True,) if footprint.must_wait_in_block else (True, False),
        (True, False),
    )

    def rank(chunking: Chunking) -> tuple[bool, float]:
        sizes = chunking.batch_tokens, chunking.solver_bytes
        changes = sizes != (first.batch_tokens, first.solver_bytes)
        return keeps_result and changes, _slowdown(chunking, first, footprint)

    return sorted((Chunking(*option, keeps_routed=option[2]) for option in options), key=rank)


def _with_reserve(memory: Memory) -> Memory:
    return Memory(int(memory.device / (1 - _RESERVE)), int(memory.host / (1 - _RESERVE)))


def _with_rooms(chunking: Chunking, footprint: Footprint, limit: Memory) -> Chunking:
    """What is left over holds the hidden states."""
    peak = footprint.peak(chunking)
    on_device = max(0, int(limit.device * (1 - _RESERVE)) - peak.device)
    on_host = max(0, int(limit.host * (1 - _RESERVE)) - peak.host)
    if footprint.device.type == "cpu":
        on_device, on_host = on_host * 3 // 4, 0
    streams, (pinned, idle) = footprint.stream_bytes, footprint.pinned_stream_bytes(chunking)
    if chunking.waits_in_block:
        keeps_heap = footprint.device.type == "cpu" and _ROOMY * peak.host <= limit.host
        # The room is only used should memory run out all the same.
        return replace(
            chunking,
            keeps_heap=keeps_heap,
            shelf_room=footprint.shelf_room(chunking),
            host_room=min(on_host, pinned),
        )
    keeps_routed = on_device >= footprint.routed_bytes
    device_room = min(on_device - (footprint.routed_bytes if keeps_routed else 0), streams)
    host_room = min(on_host, pinned - device_room)
    return replace(
        chunking,
        keeps_routed=keeps_routed,
        device_room=device_room,
        host_room=host_room,
        idle_room=min(on_host - host_room, idle),
    )


def _least(footprint: Footprint, candidates: list[Chunking]) -> tuple[Chunking, Memory]:
    peaks = [(chunking, footprint.peak(chunking)) for chunking in candidates]
    chunking, peak = min(peaks, key=lambda found: (found[1].device, found[1].host))
    return chunking, _with_reserve(peak)


def smallest_budget(footprint: Footprint) -> Memory:
    """In whole MiB."""
    footprint = footprint.in_one_pass()
    candidates = _candidates(footprint, Chunking.fastest(footprint.device), keeps_result=False)
    least = _least(footprint, candidates)[1]
    device, host = ((size + _JITTER) >> 20 << 20 for size in (least.device, least.host))
    return Memory(device if least.device else 0, host)


def can_fit(footprint: Footprint, limit: Memory) -> bool:
    candidates = _candidates(footprint, Chunking.fastest(footprint.device), keeps_result=False)
    return any(_with_reserve(footprint.peak(c)).fits(limit) for c in candidates)


def check(footprint: Footprint, budget: Budget) -> None:
    if can_fit(footprint.in_one_pass(), budget.allowed):
        return
    least, allowed, limits = smallest_budget(footprint), budget.allowed, budget.limits
    if least.device > allowed.device:
        place, size, is_set = "GPU", allowed.device, limits.device is not None
    else:
        place, size, is_set = "host", allowed.host, limits.host is not None
    works = f"{least.host >> 20}MiB"
    if least.device:
        works = f"gpu={least.device >> 20}MiB,cpu={works}"
    raise ResourceError(
        f"This model cannot be quantized in the {size >> 20} MiB of {place} memory that "
        f"{'--max-memory allows' if is_set else 'is free'}. The smallest budget that works is "
        f"--max-memory {works}."
    )


def fit(footprint: Footprint, budget: Budget, first: Chunking, is_resuming: bool) -> Chunking:
    """Never larger than `first`. A run that resumes keeps its sizes if at all it can."""
    candidates = _candidates(footprint, first, keeps_result=is_resuming)
    for chunking in candidates:
        if _with_reserve(footprint.peak(chunking)).fits(budget.planned):
            return _with_rooms(chunking, footprint, budget.planned)
    return _least(footprint, candidates)[0]
