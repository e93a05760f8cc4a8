"""A folder's weight files, checked up front and read a few tensors at a time."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from torch import Tensor

from saliq.checkpoint.draft_weights import Drafts, find_drafts
from saliq.checkpoint.reader import TensorReader
from saliq.checkpoint.weight_files import TensorInfo, list_tensors
from saliq.core.errors import ModelError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE, INDEX_FILE

if TYPE_CHECKING:
    from saliq.checkpoint.hub.remote import RemoteCheckpoint

# In the order in which transformers looks for them.
ENTRY_FILES = (
    "model.safetensors",
    INDEX_FILE,
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Weights(ABC):
    """Tensors by key, known by their headers until they are read."""

    folder: Path
    tensors: dict[str, TensorInfo]
    drafts = Drafts()  # The tensors in its `places` are among `tensors`.

    @property
    def files(self) -> list[Path]:
        """All that the tensors' values depend on."""
        return sorted({info.file for info in self.tensors.values()})

    @property
    def remote(self) -> "RemoteCheckpoint | None":
        """Where the files come from, if they are fetched as they are read."""
        return None

    @abstractmethod
    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Tensors on the CPU. They give their memory back when dropped."""


class View(Weights):
    """Other weights, changed as they are read. A subclass edits `tensors` to match."""

    def __init__(self, base: Weights) -> None:
        self.base = base
        self.folder = base.folder
        self.tensors = dict(base.tensors)
        self.drafts = base.drafts

    @property
    def files(self) -> list[Path]:
        return self.base.files

    @property
    def remote(self) -> "RemoteCheckpoint | None":
        return self.base.remote


def read_places(index: Path) -> dict[str, str]:
    """The name of each tensor's shard."""
    places = read_json(index).get("weight_map")
    if not (isinstance(places, dict) and places and all(type(v) is str for v in places.values())):
        raise ModelError(f"{index} has no `weight_map` from tensor names to file names.")
    for name in set(places.values()):
        # Judged by name, not by resolving: the Hub's cache links every file to another folder.
        for path in (PurePosixPath(name), PureWindowsPath(name)):
            if path.anchor or ".." in path.parts:
                raise ModelError(f"{index} points outside its folder, to {name!r}.")
    return places


def _shard_path(index: Path, name: str) -> Path:
    with suppress(OSError):  # The name may be too long for any file.
        if (index.parent / name).is_file():
            return index.parent / name
    raise ModelError(f"The shard {name[:255]!r}, which {index} lists, is missing.")


def tensors_by_place(
    places: Mapping[str, str], contents: Mapping[str, Mapping[str, TensorInfo]], folder: Path
) -> dict[str, TensorInfo]:
    # transformers also loads what a shard holds beyond the index.
    tensors = {name: info for content in contents.values() for name, info in content.items()}
    for name, shard in places.items():
        if name not in tensors:
            raise ModelError(f"The tensor {name} is missing from {folder / shard}.")
        tensors[name] = contents[shard].get(name, tensors[name])
    return tensors


def _list_sharded(index: Path) -> dict[str, TensorInfo]:
    places = read_places(index)
    files = {name: _shard_path(index, name) for name in sorted(set(places.values()))}
    contents = {name: list_tensors(file) for name, file in files.items()}
    return tensors_by_place(places, contents, index.parent)


def read_by_file(
    stored: Mapping[str, TensorInfo],
    names: Iterable[str],
    read: Callable[[Path, list[str]], dict[str, Tensor]],
) -> dict[str, Tensor]:
    by_file = defaultdict(list)
    for name in names:
        by_file[stored[name].file].append(name)
    return {name: t for file, wanted in by_file.items() for name, t in read(file, wanted).items()}


def _entry_file(folder: Path, names: Sequence[str]) -> Path:
    for name in names:
        if (folder / name).is_file():
            return folder / name
        if (folder / name).is_symlink():
            raise ModelError(f"{folder / name} is a link to a file that is missing.")
    if shard := min(folder.glob("*model-*-of-*.*"), default=None):
        raise ModelError(f"{folder} has shards, such as {shard.name}, but their index is missing.")
    raise ModelError(f"{folder} has no weights: none of {', '.join(names)}.")


class Checkpoint(Weights):
    """Opening reads headers only. The first of `entry_files` that exists is the way in."""

    def __init__(self, folder: Path, entry_files: Sequence[str] = ENTRY_FILES) -> None:
        entry = _entry_file(folder, entry_files)
        self.folder = folder
        self.tensors = _list_sharded(entry) if entry.suffix == ".json" else list_tensors(entry)
        self._reader = TensorReader()

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return read_by_file(self.tensors, names, self._reader.read)


class CheckpointWithDrafts(Checkpoint):
    """A model's usual weight files, and those for speculative decoding that lie beside them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        own = set(self.files)
        others = [file.name for file in folder.glob("*.safetensors") if file not in own]
        content = functools.cache(lambda name: list_tensors(folder / name))
        self.drafts = find_drafts(read_json(folder / CONFIG_FILE), self.tensors, others, content)
        self.tensors |= {key: content(name)[key] for key, name in self.drafts.places.items()}
