"""The streams as they left a block, stored now and then so that resuming need not replay all."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from saliq.conversion.staging import save_tensors
from saliq.core.files import file_digest
from saliq.core.world import World
from saliq.quantization.resume.journal import intact_record, read_tensors, write_record

_RECORD_FILE = "streams.json"
_DISK_BYTES_PER_SECOND = 4e8


@dataclass
class CatchUp:
    """When to take a snapshot, so that resuming costs a small share of the finished work."""

    worked: float
    replay: float = 0.0  # seconds that a resumed run would spend repeating blocks

    def snapshot_is_due(self, size: int) -> bool:
        cost = size / _DISK_BYTES_PER_SECOND
        return self.replay > 5 * cost or self.replay > max(cost, self.worked / 4)


def can_snapshot(output: Any) -> bool:
    parts = output if type(output) in (tuple, list) else [output]
    return all(part is None or isinstance(part, Tensor) for part in parts)


class Snapshots:
    """A file for each batch, and a record that vouches for them. Only the latest is kept.

    Each rank writes its own batches. They are not flushed to the disk: should the power fail, the
    digests give that away, and the blocks are replayed.
    """

    def __init__(self, folder: Path, batch_tokens: int) -> None:
        self._folder = folder
        self._batch_tokens = batch_tokens
        self._digests: dict[str, str] = {}
        self._parts: int | None = None

    def _path(self, blocks: int, batch: int) -> Path:
        return self._folder / f"block-{blocks - 1:05d}-{batch:05d}.streams"

    def add(self, blocks: int, batch: int, outputs: list[Any]) -> None:
        """`outputs` are what each forward got from the last of the first `blocks` blocks."""
        self._parts = None if isinstance(outputs[0], Tensor) else len(outputs[0])
        rows = [[output] if self._parts is None else output for output in outputs]
        tensors = {
            f"{paused}.{place}": part.contiguous()
            for paused, parts in enumerate(rows)
            for place, part in enumerate(parts)
            if part is not None
        }
        save_tensors(path := self._path(blocks, batch), tensors)
        self._digests[path.name] = file_digest(path)

    def collect(self, world: World) -> None:
        """Hand what every rank has added to the leader, who will `commit` it."""
        everyone = world.gather((self._digests, self._parts))
        self._digests = {}
        for digests, parts in everyone if world.is_leader else ():
            self._digests |= digests
            self._parts = parts if digests else self._parts

    def commit(self, blocks: int) -> None:
        if not self._digests:
            return
        record = {"blocks": blocks, "batch_tokens": self._batch_tokens, "parts": self._parts}
        write_record(self._folder / _RECORD_FILE, record | {"digests": self._digests})
        for path in self._folder.glob("block-*.streams"):
            # Another rank may be writing the next snapshot already.
            if path.name not in self._digests and path < self._path(blocks + 1, 0):
                path.unlink()
        self._digests = {}

    def latest(self, batches: int) -> dict[str, Any] | None:
        """Its record, if it is whole and was taken of the same batches."""
        record = intact_record(self._folder / _RECORD_FILE)
        if record is None or record.get("batch_tokens") != self._batch_tokens:
            return None
        return record if len(record["digests"]) == batches else None

    def read(self, record: dict[str, Any], batch: int, forwards: int) -> list[Any]:
        tensors, parts = read_tensors(self._path(record["blocks"], batch)), record["parts"]
        if parts is None:
            return [tensors[f"{paused}.0"] for paused in range(forwards)]
        return [
            tuple(tensors.get(f"{paused}.{p}") for p in range(parts)) for paused in range(forwards)
        ]
