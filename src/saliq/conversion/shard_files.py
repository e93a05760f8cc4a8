"""Joining small safetensors files into one of the Hub's usual size, and taking that apart again.

Bytes are copied from file to file, so a shard of any size takes no memory.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import struct
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from accelerate.utils import convert_file_size_to_int

from saliq.checkpoint.side_files.kinds import is_inside
from saliq.core.errors import OutputError, SettingsError
from saliq.core.files import read_json, write_atomically, write_json

_SIZE_VARIABLE = "SALIQ_SHARD_SIZE"
_USUAL_SIZE = "5GB"  # huggingface_hub's
_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_CHUNK_BYTES = 1 << 22
_HEADERS_SUFFIX = ".headers"

# Where a tensor's bytes are: a file, a position in it, and their number.
_Span = tuple[Path, int, int]


def shard_limit() -> int:
    """The bytes that a result's shard may have, unless a single block has more."""
    text = os.environ.get(_SIZE_VARIABLE) or _USUAL_SIZE
    try:
        return convert_file_size_to_int(text)
    except (ValueError, OverflowError):
        raise SettingsError(f"{_SIZE_VARIABLE} takes a size such as 2GB, not {text!r}.") from None


def joining_bytes(weights: int) -> int:
    """The disk holds one shard twice, until its pieces are removed."""
    return min(weights, shard_limit())


def _header(path: Path) -> str:
    with path.open("rb") as file:
        (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        return file.read(min(length, path.stat().st_size)).decode()


def _entries(header: str) -> dict[str, Any]:
    """In the order of their bytes."""
    entries = {key: entry for key, entry in json.loads(header).items() if key != _METADATA}
    return dict(sorted(entries.items(), key=lambda item: item[1]["data_offsets"]))


def _spans(path: Path, header: str) -> dict[str, _Span]:
    base = _LENGTH.size + len(header.encode())
    offsets = {key: entry["data_offsets"] for key, entry in _entries(header).items()}
    return {key: (path, base + start, stop - start) for key, (start, stop) in offsets.items()}


def _write(path: Path, header: str, spans: Sequence[_Span]) -> None:
    with path.open("wb") as target:
        target.write(_LENGTH.pack(len(header.encode())) + header.encode())
        for file, own in itertools.groupby(spans, key=lambda span: span[0]):
            with file.open("rb") as source:
                for _, position, count in own:
                    source.seek(position)
                    _copy(source, target, count)


def _copy(source: BinaryIO, target: BinaryIO, count: int) -> None:
    while count:
        if not (chunk := source.read(min(count, _CHUNK_BYTES))):
            raise OutputError(f"{source.name} is cut short.")
        target.write(chunk)
        count -= len(chunk)


def _joined_header(entries: Mapping[str, Any], spans: Mapping[str, _Span]) -> str:
    content: dict[str, Any] = {_METADATA: {"format": "pt"}}
    position = 0
    for key, (_, _, count) in spans.items():
        content[key] = entries[key] | {"data_offsets": [position, position + count]}
        position += count
    text = json.dumps(content, separators=(",", ":"))
    return text + " " * (-len(text) % _LENGTH.size)


def join(pieces: Sequence[Path], shard: Path, restorable: Collection[Path]) -> None:
    """The `pieces`, which lie in or under the shard's folder, are removed once it is whole.

    The headers of the `restorable` are kept, so that `take_apart` can make those byte for byte.
    """
    headers = {piece: _header(piece) for piece in pieces}
    entries = {key: e for header in headers.values() for key, e in _entries(header).items()}
    spans = {key: s for piece, text in headers.items() for key, s in _spans(piece, text).items()}

    def width(key: str) -> int:
        return spans[key][2] // max(1, math.prod(entries[key]["shape"]))

    # The format allows no gaps, so only this order leaves every tensor aligned.
    ordered = {key: spans[key] for key in sorted(spans, key=width, reverse=True)}
    header = _joined_header(entries, ordered)
    folder = shard.parent.absolute()
    kept = {
        p.absolute().relative_to(folder).as_posix(): headers[p] for p in pieces if p in restorable
    }
    write_json(shard.with_suffix(_HEADERS_SUFFIX), kept, indent=None)
    write_atomically(shard, lambda partial: _write(partial, header, list(ordered.values())))
    for piece in pieces:
        piece.unlink()


def _restore(shard: Path, headers: Mapping[str, Any]) -> None:
    spans = _spans(shard, _header(shard))
    for name, header in headers.items():
        if is_inside(name) and not (piece := shard.parent / name).exists():
            own = [spans[key] for key in _entries(header)]
            write_atomically(piece, functools.partial(_write, header=header, spans=own))


def take_apart(shard: Path) -> None:
    """Undo `join`, wherever it or this was stopped. The pieces of a damaged shard may be wrong."""
    headers = shard.with_suffix(_HEADERS_SUFFIX)
    # Whoever needs the pieces checks them, and makes again what is wrong or missing.
    with contextlib.suppress(OutputError, ValueError, LookupError, TypeError, struct.error):
        _restore(shard, read_json(headers, OutputError))
    shard.unlink()
    headers.unlink(missing_ok=True)
