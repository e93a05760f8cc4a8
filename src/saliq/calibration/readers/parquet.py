"""Parquet files, a batch of rows at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from saliq.calibration import limits
from saliq.calibration.notes import Notes, read_in_part
from saliq.calibration.readers.decoding import DECOMPRESSORS, read_bytes
from saliq.core.errors import CalibrationError, first_line

_BATCH_ROWS = 64


def parquet_items(path: Path, limit: int, notes: Notes) -> Iterator[dict[str, Any]]:
    import pyarrow  # slow to import, and seldom needed
    import pyarrow.parquet

    bytes_read = 0
    try:
        source = pyarrow.BufferReader(_unpacked(path)) if _is_wrapped(path) else path
        # Buffered, or a whole row group is read for its first row.
        with pyarrow.parquet.ParquetFile(source, buffer_size=limits.MIB, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                if bytes_read > limit:
                    notes.add(read_in_part(path.name, limit))
                    return
                bytes_read += batch.nbytes
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CalibrationError(f"{path} cannot be read as parquet: {first_line(error)}") from error


def _is_wrapped(path: Path) -> bool:
    """A name like `x.parquet.gz` often only tells how the pages inside are compressed."""
    with path.open("rb") as file:
        return path.suffix.lower() in DECOMPRESSORS and file.read(4) != b"PAR1"


def _unpacked(path: Path) -> bytes:
    raw = read_bytes(path, limits.FILE_BYTES + 1)
    if len(raw) > limits.FILE_BYTES:
        raise CalibrationError(f"{path} is too large to unpack in memory; unpack it first.")
    return raw
