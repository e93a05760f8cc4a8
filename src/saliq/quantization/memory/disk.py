"""Predicting the disk space that a job needs, and recognizing when memory or disk has run out."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from saliq.conversion.shard_files import joining_bytes
from saliq.core.errors import OutputError, ResourceError, first_line
from saliq.core.exhaustion import is_out_of_disk, is_out_of_memory
from saliq.core.files import format_bytes
from saliq.quantization.memory.chunking import Chunking
from saliq.quantization.memory.footprint import Footprint
from saliq.quantization.plan import widths
from saliq.quantization.plan.forecast import draft_layers, replaced_keys
from saliq.quantization.plan.layers import Plan
from saliq.source.model import Source

_DISK_MARGIN = 4 << 20
_KEPT = "Finished blocks are kept: the same command goes on from the last one."


@dataclass(frozen=True)
class Needs:
    """Bytes on the disk."""

    output: int
    scratch: int


def _fetched_bytes(source: Source) -> int:
    """The shards of two blocks at a time, and throughout those that hold anything else."""
    if (remote := source.checkpoint.remote) is None:
        return 0
    stored = source.checkpoint.tensors
    keys = [source.stored_keys(source.block_names(block).values()) for block in source.blocks]
    outer = {stored[key].file for key in set(stored).difference(*keys)}
    files = [{stored[key].file for key in block} for block in keys]
    return max(
        remote.size_of(outer | (set().union(*files[: now + 2]) & set().union(*files[now:])))
        for now in range(len(files))
    )


def _paged_bytes(footprint: Footprint, chunking: Chunking) -> int:
    if chunking.waits_in_block:
        return 0
    rooms = chunking.device_room + chunking.host_room + chunking.idle_room
    routed = 0 if chunking.keeps_routed else footprint.routed_bytes
    return max(0, 2 * footprint.stream_bytes - rooms) + routed


def weights_bytes(source: Source, plan: Plan) -> int:
    """Of the result's tensors."""
    gone = replaced_keys(source, plan)
    if not plan.head:  # Some store a tied table twice.
        ties = source.model.all_tied_weights_keys
        gone |= source.stored_keys(ties) - source.stored_keys(ties.values())
    floats = (info for key, info in source.checkpoint.tensors.items() if key not in gone)
    # GGUF has its vectors in float32.
    size = sum(4 * i.count if plan.mix and len(i.shape) == 1 else i.bytes for i in floats)
    size += sum(plan.layout.stored_bytes(*t.shape, plan.scheme_of(t.name)) for t in plan.outer)
    size += sum(plan.layout.stored_bytes(*s, own) for _, s, own in draft_layers(source, plan))
    if plan.target_bits is not None:
        return size + widths.target_bytes(plan)
    return size + sum(
        plan.layout.stored_bytes(*s, plan.scheme_of(n)) for n, s in plan.packed.items()
    )


def estimate(
    source: Source, plan: Plan, footprint: Footprint, chunking: Chunking, ranks: int = 1
) -> Needs:
    output = weights_bytes(source, plan)
    output += sum(path.stat().st_size for path in source.side_files.values())
    # The old snapshot stays until the new one is whole.
    streams = ranks * (2 * footprint.stream_bytes + _paged_bytes(footprint, chunking))
    rounds = 1 + (plan.effort.baseline is not None) + plan.effort.tunes_steps
    scratch = rounds * (streams + output // 50) + (rounds - 1) * output + joining_bytes(output)
    return Needs(output, scratch + footprint.gradients.disk_bytes + _fetched_bytes(source))


def with_rewriting(needs: Needs, dense: bool, bits: int = 4) -> Needs:
    """The packed checkpoint is then scratch too. Float weights take 16 bits in place of `bits`."""
    return Needs(needs.output * 16 // bits if dense else needs.output, needs.scratch + needs.output)


def check_disk(folder: Path, needs: Needs, reclaimed: int) -> None:
    """`reclaimed` bytes are written already, or are about to be freed."""
    wanted = needs.output + needs.scratch + _DISK_MARGIN - reclaimed
    if (free := shutil.disk_usage(folder).free) < wanted:
        raise ResourceError(
            f"Not enough disk space for {folder}: {format_bytes(wanted)} is needed, and "
            f"{format_bytes(free)} is free."
        )


@contextlib.contextmanager
def explaining_exhaustion(folder: Path) -> Iterator[None]:
    """Libraries report a lack of memory or disk in many ways; say it in one."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise ResourceError(
                f"Memory ran out. {_KEPT} A lower --max-memory makes it work in smaller pieces."
            ) from error
        if is_out_of_disk(error):
            raise ResourceError(f"The disk is full. Free space for {folder}. {_KEPT}") from error
        if isinstance(error, OSError | SafetensorError):
            raise OutputError(
                f"A file could not be read or written: {first_line(error)}"
            ) from error
        raise
