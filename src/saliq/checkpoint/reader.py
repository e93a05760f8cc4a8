"""Reading a few of a file's tensors, in a time that does not grow with the number of others."""

import threading
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from saliq.checkpoint.weight_files import TensorInfo, is_pickle, list_tensors, unpickle
from saliq.core.errors import ModelError

# A mapped pickle holds the pages that were read, so it is dropped once so much has been read for
# each of its tensors. Unpickling it again then costs about as much as the reading did.
_PICKLE_BYTES_PER_TENSOR = 16 << 10


@dataclass(frozen=True)
class _Version:
    """Changes when a file is replaced or written to."""

    size: int
    inode: int
    times: tuple[int, int]

    @classmethod
    def of(cls, file: Path) -> "_Version":
        try:
            stat = file.stat()
        except OSError as error:
            raise ModelError(f"{file} cannot be read: {error.strerror}.") from error
        return cls(stat.st_size, stat.st_ino, (stat.st_mtime_ns, stat.st_ctime_ns))


@dataclass(frozen=True)
class _Header:
    version: _Version
    tensors: dict[str, TensorInfo]
    starts: dict[str, int]  # bytes into the file

    @classmethod
    def of(cls, file: Path, version: _Version) -> "_Header":
        tensors = list_tensors(file)
        # safetensors has checked that they follow one another without a gap, to the file's end.
        position = version.size - sum(info.bytes for info in tensors.values())
        starts = {}
        for name, info in tensors.items():
            starts[name] = position
            position += info.bytes
        return cls(version, tensors, starts)

    def view(self, content: torch.UntypedStorage, name: str) -> Tensor:
        info, start = self.tensors[name], self.starts[name]
        if not info.count:
            return torch.empty(info.shape, dtype=info.dtype, device="cpu")
        tensor = torch.empty(0, dtype=info.dtype, device="cpu")
        return tensor.set_(content[start : start + info.bytes]).view(info.shape)


@dataclass
class _Pickle:
    file: Path
    version: _Version
    tensors: dict[str, Tensor]
    is_mapped: bool  # One from before PyTorch 1.6 is not, and can only be read whole.
    bytes_read: int = 0

    @property
    def is_spent(self) -> bool:
        return self.is_mapped and self.bytes_read > len(self.tensors) * _PICKLE_BYTES_PER_TENSOR


def _changed(file: Path) -> ModelError:
    return ModelError(f"{file} changed while it was being read. Let its writer finish first.")


class TensorReader:
    """Keeps each safetensors file's header, and the last pickle, until that file changes.

    Every read maps a safetensors file afresh, so its pages go with the tensors. An open
    `safe_open` would keep them all resident.
    """

    def __init__(self) -> None:
        self._headers: dict[Path, _Header] = {}
        self._pickle: _Pickle | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["TensorReader"], tuple[()]]:
        """A copy, such as another rank's, starts empty."""
        return TensorReader, ()

    def read(self, file: Path, names: Collection[str]) -> dict[str, Tensor]:
        version = _Version.of(file)
        read = self._read_pickle if is_pickle(file) else self._read_safetensors
        tensors = read(file, version, names)
        if _Version.of(file) != version:
            raise _changed(file)
        return tensors

    def _read_safetensors(
        self, file: Path, version: _Version, names: Collection[str]
    ) -> dict[str, Tensor]:
        with self._lock:
            header = self._headers.get(file)
            if header is None or header.version != version:
                header = self._headers[file] = _Header.of(file, version)
        if _Version.of(file) != version or not all(name in header.tensors for name in names):
            raise _changed(file)
        content = torch.UntypedStorage.from_file(str(file), shared=False, nbytes=version.size)
        assert isinstance(content, torch.UntypedStorage)
        return {name: header.view(content, name) for name in names}

    def _read_pickle(
        self, file: Path, version: _Version, names: Collection[str]
    ) -> dict[str, Tensor]:
        with self._lock:
            kept, self._pickle = self._pickle, None
            if kept is None or (kept.file, kept.version) != (file, version):
                del kept  # Before the next is loaded.
                kept = _Pickle(file, version, unpickle(file), zipfile.is_zipfile(file))
            if not all(name in kept.tensors for name in names):
                raise _changed(file)
            kept.bytes_read += sum(kept.tensors[name].nbytes for name in names)
            self._pickle = None if kept.is_spent else kept
        # Copied, since pickled tensors may share their memory.
        return {
            name: kept.tensors[name].detach().clone(memory_format=torch.contiguous_format)
            for name in names
        }
