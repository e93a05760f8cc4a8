"""A GGUF file's keys and its list of tensors, checked against the file's size.

The gguf library's reader takes many seconds over a vocabulary, and believes any stated length.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from saliq.checkpoint.weight_files import refuse_stand_in
from saliq.conversion.llama_cpp.finding import part_names
from saliq.core.errors import ModelError

MOST_HEADER_BYTES = 100 << 20
_MOST_ITEMS, _MOST_ENTRIES, _MOST_AXES = 1 << 21, 1 << 16, 4
_STRING, _ARRAY, _FLOAT32 = 8, 9, 6
_NUMBERS = dict(zip((*range(8), 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]  # with the inputs last, as in PyTorch
    kind: Kind
    file: Path
    offset: int

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.kind)

    @property
    def bytes(self) -> int:
        return math.prod(self.byte_shape)

    def read(self, index: int | None = None) -> Tensor:
        """The bytes of its rows, or of those of one matrix in a stack."""
        shape = self.byte_shape if index is None else self.byte_shape[1:]
        count = math.prod(shape)
        try:
            stored = np.fromfile(
                self.file, np.uint8, count, offset=self.offset + count * (index or 0)
            )
        except OSError as error:
            raise ModelError(f"{self.file} cannot be read: {error.strerror}.") from error
        if len(stored) < count:
            raise ModelError(f"{self.file} is cut short. Download it again.")
        return torch.from_numpy(stored).view(shape)


@dataclass(frozen=True)
class Header:
    keys: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def under(self, prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in self.keys.items() if k.startswith(prefix)}


class _Parser:
    def __init__(self, content: mmap.mmap) -> None:
        self._content, self.at = content, 0

    def _bytes(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        if self.at > min(len(self._content), MOST_HEADER_BYTES):
            raise ValueError(f"its header is cut short, or is past {MOST_HEADER_BYTES >> 20} MiB")
        return self._content[start : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._bytes(struct.calcsize(f"<{code}")))[0]

    def count(self, most: int, code: str = "Q") -> int:
        if (count := self.number(code)) > most:
            raise ValueError(f"it states a count of {count:,}, where the limit is {most:,}")
        return count

    def string(self) -> str:
        return self._bytes(self.number("Q")).decode(errors="replace")

    def value(self) -> Any:
        if (kind := self.number("I")) == _ARRAY:
            kind, count = self.number("I"), self.count(_MOST_ITEMS)
            if kind == _STRING:
                return [self.string() for _ in range(count)]
            dtype = np.dtype(f"<{self._code(kind)}")
            return np.frombuffer(self._bytes(count * dtype.itemsize), dtype).tolist()
        if kind == _STRING:
            return self.string()
        value = self.number(self._code(kind))
        return float(str(np.float32(value))) if kind == _FLOAT32 else value  # 1e-05, as written

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"a key has the unknown type {kind}")
        return _NUMBERS[kind]


def _tensors(parser: _Parser, count: int) -> Iterator[tuple[str, tuple[int, ...], Kind, int]]:
    for _ in range(count):
        name = parser.string()
        shape = tuple(parser.number("Q") for _ in range(parser.count(_MOST_AXES, "I")))[::-1]
        if (kind := parser.number("I")) not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"{name[:80]} has the type {kind}, which the gguf library lacks")
        if not (shape and all(shape)) or shape[-1] % gguf.GGML_QUANT_SIZES[Kind(kind)][0]:
            raise ValueError(f"{name[:80]} cannot have the shape {list(shape)}")
        yield name, shape, Kind(kind), parser.number("Q")


def _parse(file: Path, content: mmap.mmap) -> Header:
    parser = _Parser(content)
    if parser.number("4s") != b"GGUF":
        refuse_stand_in(file)
        raise ValueError("it does not begin as one")
    if (version := parser.number("I")) not in (2, 3):
        raise ValueError(f"it has the version {version}, and not 2 or 3 in little-endian order")
    tensor_count, key_count = parser.count(_MOST_ENTRIES), parser.count(_MOST_ENTRIES)
    keys = {parser.string(): parser.value() for _ in range(key_count)}
    listed = list(_tensors(parser, tensor_count))
    if type(alignment := keys.get("general.alignment", 32)) is not int or alignment < 1:
        raise ValueError("its alignment is no positive number")
    base = end = parser.at + -parser.at % alignment
    tensors = {}
    for name, shape, kind, offset in sorted(listed, key=lambda entry: entry[-1]):
        if name in tensors or base + offset != end + -end % alignment:
            raise ValueError(f"{name[:80]} is not where the tensor before it ends")
        tensors[name] = StoredTensor(shape, kind, file, base + offset)
        end = base + offset + tensors[name].bytes
    if tensors and end > len(content):
        raise ValueError(f"it is cut short, at {len(content):,} of {end:,} bytes")
    return Header(keys, tensors)


def _read_part(file: Path) -> Header:
    try:
        with (
            file.open("rb") as stream,
            mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            return _parse(file, content)
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise ModelError(f"{file} is no sound GGUF file: {error}.") from error


def read_header(file: Path) -> Header:
    first, *others = (_read_part(file.with_name(name)) for name in part_names(file.name))
    for other in others:
        first.tensors.update(other.tensors)
    return first
