"""One file of tensors, safetensors or pickled: what it holds, and whether it is sound."""

import math
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from saliq.core.errors import ModelError, first_line

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")
# Other files with such suffixes that trainers and saliq leave in a model's folder.
_NOT_WEIGHTS = ("saliq-", "training_args", "optimizer", "scheduler", "rng_state", "adapter_", ".")
# What failed downloads leave behind, by their first bytes.
_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer, not the file itself. Run `git annex get`",
    b"<!doctype html": "a web page, not the file itself. Download it again",
    b"<html": "a web page, not the file itself. Download it again",
}


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype
    file: Path

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize


def refuse_stand_in(file: Path) -> None:
    """For a file that would not parse: say so if it is not the real thing at all."""
    try:
        with file.open("rb") as stream:
            start = stream.read(64).lstrip().lower()
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror}.") from error
    for sign, explanation in _STAND_INS.items():
        if start.startswith(sign):
            raise ModelError(f"{file} is {explanation}.")


def may_be_weights(name: str) -> bool:
    return name.endswith(WEIGHT_SUFFIXES) and not name.startswith(_NOT_WEIGHTS)


def is_pickle(file: Path) -> bool:
    return file.suffix in (".bin", ".pt", ".pth")


def _load_pickle(file: Path) -> object:
    if not zipfile.is_zipfile(file):
        return torch.load(file, "cpu", weights_only=True)
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    # Mapped, compressed bytes would be taken for weights.
    if any(
        m.compress_type != zipfile.ZIP_STORED or m.file_size != m.compress_size for m in members
    ):
        raise ModelError(f"{file} is compressed, which torch.save never does. Save it again.")
    return torch.load(file, "cpu", weights_only=True, mmap=True)


def unpickle(file: Path) -> dict[str, Tensor]:
    try:
        content = _load_pickle(file)
    except ModelError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        refuse_stand_in(file)
        if isinstance(error, pickle.UnpicklingError):
            raise ModelError(
                f"{file} is damaged, or holds more than tensors. Code in a pickle is never run."
            ) from error
        raise ModelError(
            f"{file} is cut short or damaged ({type(error).__name__}). Download or copy it again."
        ) from error
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
    ):
        raise ModelError(f"{file} is not a dictionary of tensors.")
    return content


def _list_pickle(file: Path) -> dict[str, TensorInfo]:
    content, size = unpickle(file), file.stat().st_size
    for name, tensor in content.items():
        if tensor.is_meta:
            raise ModelError(f"{name} in {file} was saved from the meta device, without values.")
        if tensor.layout != torch.strided or tensor.dtype not in _DTYPES.values():
            raise ModelError(f"{name} in {file} is not an ordinary dense tensor.")
        if tensor.nbytes > size:
            raise ModelError(f"{name} in {file} claims to be larger than the file.")
    return {name: TensorInfo(tuple(t.shape), t.dtype, file) for name, t in content.items()}


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(file, "pt") as shard:
            yield shard
    except (safetensors.SafetensorError, OSError) as error:
        refuse_stand_in(file)
        raise ModelError(
            f"{file} is cut short or damaged ({first_line(error)[:200]}). "
            "Download or copy it again."
        ) from error


def list_tensors(file: Path) -> dict[str, TensorInfo]:
    """Those of a safetensors file are in the order of their bytes."""
    if is_pickle(file):
        return _list_pickle(file)
    with _opened(file) as shard:
        views = {name: shard.get_slice(name) for name in shard.offset_keys()}
        headers = {name: (v.get_shape(), v.get_dtype()) for name, v in views.items()}
    return describe_tensors(file, headers)


def describe_tensors(
    file: Path, headers: Mapping[str, tuple[list[int], str]]
) -> dict[str, TensorInfo]:
    """`headers` are the shapes and types as safetensors spells them."""
    for name, (_, dtype) in headers.items():
        if dtype not in _DTYPES:
            raise ModelError(f"{name} in {file} has the type {dtype}, which cannot be read.")
    return {
        name: TensorInfo(tuple(shape), _DTYPES[dtype], file)
        for name, (shape, dtype) in headers.items()
    }
