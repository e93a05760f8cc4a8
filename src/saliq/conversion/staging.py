"""Assembling a result's files in a work folder, from which they are then moved in."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from saliq.checkpoint.side_files.kinds import is_card
from saliq.checkpoint.side_files.local_paths import holds_settings, without_paths
from saliq.checkpoint.weight_files import list_tensors
from saliq.conversion.card.source import cleaned_card
from saliq.conversion.shard_files import join, shard_limit, take_apart
from saliq.core.errors import ModelError
from saliq.core.files import (
    copy_file,
    create_like,
    read_json,
    read_json_value,
    sync,
    write_atomically,
    write_json,
)
from saliq.core.names import CARD_FILE, CONFIG_FILE, INDEX_FILE

# Tensors that stay in one file, with the name that sorts them among the others.
Unit = tuple[str, dict[str, Tensor]]

# Shards are joined from pieces, which are what is held in memory. A piece ends with a block once it
# has LEAST_BYTES, and anywhere rather than pass SHARD_BYTES.
LEAST_BYTES = 32 << 20
SHARD_BYTES = 2 << 30
_JOINED = "joined-{}.shard"


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    """Neither atomic nor flushed."""
    path.touch()
    mode = path.stat().st_mode
    save_file(dict(tensors), path, metadata=dict(metadata or {"format": "pt"}))
    path.chmod(mode)  # safetensors leaves its files readable by their owner alone.


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    write_atomically(path, lambda partial: save_tensors(partial, tensors, metadata))


def _block_of(name: str) -> str:
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else name


def _cleaned(name: str, file: Path) -> str | None:
    """The file without its local paths, if it has any."""
    if is_card(name.rpartition("/")[2]) and not name.endswith(".json"):
        return cleaned_card(file)
    if holds_settings(name):
        with contextlib.suppress(ModelError, RecursionError):  # Whatever loads it will say so.
            content = read_json_value(file)
            if (cleaned := without_paths(content)) != content:
                return json.dumps(cleaned, indent=2) + "\n"
    return None


def _filling_shards(pieces: Iterable[Path]) -> Iterator[list[Path]]:
    group: list[Path] = []
    room = limit = shard_limit()
    for piece in pieces:
        if (size := piece.stat().st_size) > room and group:
            yield group
            group, room = [], limit
        group.append(piece)
        room -= size
    if group:
        yield group


def restore_pieces(work: Path) -> None:
    """Of a `Staging` that is given up: the files that it was handed as `written`."""
    for shard in sorted(work.glob(_JOINED.format("*"))):
        take_apart(shard)


class Staging:
    """Every file is flushed, and waits under a name that no loader takes for a model's."""

    def __init__(self, work: Path) -> None:
        self.work = work
        self.files: dict[str, Path] = {}  # by their names in the result
        self.source_card: Path | None = None  # It is not copied: the result has its own.
        self.has_parts = False  # The weights are in a subfolder, as only one part of the model.
        self._numbers = itertools.count()
        self._written: Collection[Path] = ()

    def _new_path(self) -> Path:
        return self.work / f"staged-{next(self._numbers):05d}"

    def place(self, name: str) -> Path:
        """Where the file `name` is to be written."""
        self.files[name] = self._new_path()
        return self.files[name]

    def _write_pieces(self, units: Iterable[Unit]) -> Iterator[Path]:
        """As the tensors come, so that only one piece is ever in memory.

        They are not flushed, since most are gone before the system would write them.
        """
        held: dict[str, Tensor] = {}
        held_bytes, block = 0, None
        least, most = min(LEAST_BYTES, shard_limit()), min(SHARD_BYTES, shard_limit())

        def written() -> Path:
            save_tensors(path := self._new_path(), held)
            held.clear()
            return path

        for name, tensors in units:
            size = sum(tensor.nbytes for tensor in tensors.values())
            is_enough = held_bytes >= least and _block_of(name) != block
            if held and (is_enough or held_bytes + size > most):
                yield written()
                held_bytes = 0
            held.update(tensors)
            held_bytes, block = held_bytes + size, _block_of(name)
        if held:
            yield written()

    def _shard_of(self, pieces: Sequence[Path]) -> Path:
        if len(pieces) == 1:
            sync(pieces[0])
            return pieces[0]
        shard = self.work / _JOINED.format(f"{next(self._numbers):05d}")
        join(pieces, shard, restorable=self._written)
        return shard

    def add_weights(
        self, units: Iterable[Unit], written: Sequence[Path] = (), indexed: bool = False
    ) -> None:
        """The files that are `written` already, in the work folder, come first.

        They are used up, one shard's worth at a time. `restore_pieces` brings them back.
        A single shard has an index only if it is to be `indexed`.
        """
        pieces: Iterable[Path] = self._write_pieces(units)
        self._written = set(written)
        if written:  # Making the others may read these.
            pieces = [*written, *pieces]
        shards = [self._shard_of(group) for group in _filling_shards(pieces)]
        if len(shards) == 1 and not indexed:
            self.files["model.safetensors"] = shards[0]
            return
        places, total = {}, 0
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
            self.files[name] = shard
            for key, info in list_tensors(shard).items():
                places[key] = name
                total += info.bytes
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(places.items()))}
        self.add_json(INDEX_FILE, index)

    def add_tensors(
        self, name: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
    ) -> None:
        write_tensors(self.place(name), tensors, metadata)

    def add_json(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.place(name), without_paths(content) if holds_settings(name) else content)

    def add_text(self, name: str, text: str, like: Path | None = None) -> None:
        """No more people can read it than can read the file `like`."""

        def write(partial: Path) -> None:
            if like is not None:
                create_like(like, partial)
            partial.write_bytes(text.encode(errors="replace"))

        write_atomically(self.place(name), write)

    def add_copies(self, files: Mapping[str, Path]) -> None:
        for name, path in files.items():
            if name in self.files:  # What was just written is never a copy's to replace.
                continue
            if name.lower() == CARD_FILE.lower():  # Some file systems take these for one name.
                self.source_card = path
            elif cleaned := _cleaned(name, path):
                self.add_text(name, cleaned, like=path)
            else:
                write_atomically(self.place(name), functools.partial(copy_file, path))

    def move_into(self, folder: str) -> dict[str, Any]:
        """Make all so far a subfolder of the result. Returns its config."""
        config = read_json(self.files[CONFIG_FILE])
        self.files = {f"{folder}/{name}": path for name, path in self.files.items()}
        self.has_parts = True
        return config
