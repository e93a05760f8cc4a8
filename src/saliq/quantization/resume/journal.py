"""The record of an unfinished run.

A block is finished once its record exists, and the record is written last. Every file that a
record names is checked against its digest on resuming; work after a damaged one is redone.
"""

import contextlib
import json
import struct
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import xxhash
from safetensors import safe_open
from torch import Tensor

from saliq.calibration import Calibration
from saliq.checkpoint.weight_files import list_tensors
from saliq.conversion.staging import write_tensors
from saliq.core.errors import OutputError, SaliqError
from saliq.core.files import file_digest, read_json, write_json
from saliq.quantization.output import JOURNAL_FILE
from saliq.quantization.scan import Scan

FORMAT_VERSION = 1
GUIDED_FOLDER = "guided"  # for the best effort's second set of blocks
TUNED_FOLDER = "tuned"  # for the set whose steps are tuned
_CALIBRATION_FILE = "calibration.json"
_CHECKSUM_KEY = "checksum"
_LEFTOVERS = ("*.partial", ".tmp*", "staged-*")


@dataclass(frozen=True)
class Header:
    identity: dict[str, Any]
    scan: Scan
    batch_tokens: int
    solver_bytes: int
    environment: dict[str, Any]


def read_tensors(path: Path) -> dict[str, Tensor]:
    # Copies are aligned like any fresh tensor, and BLAS results can depend on alignment.
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.offset_keys()}


def _checksum(content: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def write_record(path: Path, content: Mapping[str, Any], indent: int | None = 2) -> None:
    """With a checksum, since damaged JSON may still parse."""
    write_json(path, {**content, _CHECKSUM_KEY: _checksum(content)}, indent)


def _checked(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """The first release wrote no checksums."""
    if _CHECKSUM_KEY in content and content.pop(_CHECKSUM_KEY) != _checksum(content):
        raise OutputError(f"{path} is damaged.")
    return content


def intact_record(path: Path) -> dict[str, Any] | None:
    """Its content, if every file that it names has its digest."""
    try:
        content = _checked(path, read_json(path, OutputError))
        digests = content["digests"].items()
        whole = all(file_digest(path.parent / name) == digest for name, digest in digests)
    except (OutputError, FileNotFoundError, KeyError, AttributeError, ValueError):
        return None
    return content if whole else None


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.embeddings_path = folder / "embeddings.shard"
        self.tower_path = folder / "tower.shard"

    def header(self) -> Header | None:
        if not (self.folder / JOURNAL_FILE).exists():
            return None
        stored = read_json(self.folder / JOURNAL_FILE, OutputError)
        if (version := stored.get("format_version")) != FORMAT_VERSION:
            raise OutputError(
                f"{self.folder} has format version {version}, and this saliq reads version "
                f"{FORMAT_VERSION}. Upgrade saliq to finish that run."
            )
        try:
            del _checked(self.folder / JOURNAL_FILE, stored)["format_version"]
            return Header(scan=Scan(**stored.pop("scan")), **stored)
        except (KeyError, TypeError) as error:
            raise OutputError(f"{self.folder / JOURNAL_FILE} is damaged.") from error

    def start(self, header: Header, calibration: Calibration) -> None:
        # The rows are kept so that a run outlives changes to the embedded corpus.
        write_record(self.folder / _CALIBRATION_FILE, calibration.to_json(), indent=None)
        write_record(
            self.folder / JOURNAL_FILE, {"format_version": FORMAT_VERSION} | asdict(header)
        )

    def calibration(self) -> Calibration:
        path = self.folder / _CALIBRATION_FILE
        try:
            calibration = Calibration.from_json(_checked(path, read_json(path, OutputError)))
            _ = calibration.fingerprint  # Fails unless the rows are token ids.
        except (TypeError, AttributeError, struct.error) as error:
            raise OutputError(f"{path} is damaged.") from error
        return calibration

    def _path(self, block: int, part: str) -> Path:
        return self.folder / f"block-{block:05d}.{part}"

    def shard_path(self, block: int) -> Path:
        return self._path(block, "shard")

    def block_files(self) -> list[Path]:
        return list(self.folder.glob("block-*"))

    def long_work(self) -> list[Path]:
        """The files of every round."""
        return [*self.block_files(), *self.folder.glob("*/block-*"), *self.folder.glob("*/found-*")]

    def stored_keys(self) -> Iterator[str]:
        """Of the tensors in those shards that can be read."""
        for path in self.folder.glob("block-*.shard"):
            with contextlib.suppress(SaliqError):
                yield from list_tensors(path)

    def count_finished(self) -> int:
        return len(list(self.folder.glob("block-*.json")))

    def commit_block(
        self,
        block: int,
        record: Mapping[str, Any],
        shard: Mapping[str, Tensor],
        replay: Mapping[str, Tensor],
    ) -> None:
        files = {self.shard_path(block): shard, self._path(block, "replay"): replay}
        for path, tensors in files.items():
            write_tensors(path, tensors)
        digests = {path.name: file_digest(path) for path in files}
        write_record(self._path(block, "json"), {**record, "digests": digests})

    def recover(self) -> list[dict[str, Any]]:
        """The records of the finished blocks. Whatever follows a gap is removed."""
        records: list[dict[str, Any]] = []
        while record := intact_record(self._path(len(records), "json")):
            records.append(record)
        for path in self.block_files():
            if int(path.stem[6:11]) >= len(records):
                path.unlink()
        for path in [p for left in _LEFTOVERS for p in self.folder.glob(left)]:
            path.unlink(missing_ok=True)
        return records

    def read_block(self, block: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return read_tensors(self.shard_path(block)), self.read_replay(block)

    def read_replay(self, block: int) -> dict[str, Tensor]:
        return read_tensors(self._path(block, "replay"))
