"""A Hub model whose shards are fetched as they are read, and dropped once they are not needed."""

import contextlib
import errno
import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import filelock
import huggingface_hub
from torch import Tensor

from saliq.checkpoint.draft_weights import Drafts
from saliq.checkpoint.hub.downloads import Download
from saliq.checkpoint.hub.errors import DENIALS, reason_for, status_of, within_rate_limit
from saliq.checkpoint.hub.resolving import model_folder
from saliq.checkpoint.hub.snapshot import HubOptions, Snapshot
from saliq.checkpoint.reader import TensorReader
from saliq.checkpoint.weight_files import TensorInfo, describe_tensors
from saliq.checkpoint.weights import Weights, read_by_file, read_places, tensors_by_place
from saliq.core.errors import ModelError, SaliqError, SettingsError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE, INDEX_FILE

Value = TypeVar("Value")

logger = logging.getLogger(__name__)

PAUSES = (1, 2, 5, 15, 30, 60)  # seconds before each further attempt
_HEADERS_AT_ONCE = 8
_SINGLE_FILE = "model.safetensors"


def _is_final(error: Exception) -> bool:
    return status_of(error) in DENIALS or huggingface_hub.is_offline_mode()


def _persistently(what: str, fetch: Callable[[], Value]) -> Value:
    pauses = list(PAUSES)
    while True:
        try:
            return within_rate_limit(fetch)
        except SaliqError:
            raise
        except Exception as error:  # The Hub client passes on its HTTP library's errors too.
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            if _is_final(error) or not pauses:
                raise ModelError(
                    f"{what} could not be fetched: {reason_for(error)} Finished blocks are kept."
                ) from error
            logger.warning("Fetching %s broke off: %s Trying again.", what, reason_for(error))
            time.sleep(pauses.pop(0))


@dataclass(frozen=True)
class _Shard:
    name: str
    size: int
    etag: str  # on the Hub, the SHA-256 of the content
    tensors: dict[str, TensorInfo]


def _cannot_stream(repository: str) -> SettingsError:
    return SettingsError(
        f"--stream-source needs safetensors at the top of {repository}, and it has none."
    )


def folder_to_stream(model: object, revision: str | None = None) -> Path:
    """The Hub cache's snapshot of `model`, with all but the weights."""
    if not isinstance(model, str) or Path(model).expanduser().exists():
        raise SettingsError("--stream-source is for a model that is given by its Hub name.")
    folder = model_folder(model, with_weights=False, revision=revision)
    if "llm_cfg" in read_json(folder / CONFIG_FILE):
        raise _cannot_stream(model)
    return folder


class RemoteCheckpoint(Weights):
    """`folder` is the model's snapshot in the Hub cache, with no need for any weights in it.

    The folder is named after its commit, from which all is fetched, wherever the branch moves.
    Shards go to `store`. Those that the cache holds are read there, and never removed.
    """

    def __init__(self, repository: str, folder: Path, store: Path) -> None:
        self.folder = folder
        self._repository = repository
        self._store = store
        self._reader = TensorReader()
        index = folder / INDEX_FILE
        places = read_places(index) if index.is_file() else {}
        if not places and not _persistently(repository, self._has_single_file):
            raise _cannot_stream(repository)
        with ThreadPoolExecutor(_HEADERS_AT_ONCE) as pool:
            shards = list(pool.map(self._describe, sorted(set(places.values())) or [_SINGLE_FILE]))
        self._shards = {self._path(shard.name): shard for shard in shards}
        self.tensors = tensors_by_place(places, {s.name: s.tensors for s in shards}, folder)
        self.etags = [shard.etag for shard in shards]  # of the shards that the index lists
        self.drafts = _persistently(repository, lambda: self._find_drafts(shards))
        for shard in map(self._describe, sorted(set(self.drafts.places.values()))):
            self._shards[self._path(shard.name)] = shard
            self.tensors |= {
                k: info for k, info in shard.tensors.items() if k in self.drafts.places
            }

    @property
    def remote(self) -> "RemoteCheckpoint":
        return self

    def size_of(self, files: Iterable[Path]) -> int:
        """What `files` would take in the store."""
        own = [file for file in set(files) if file.is_relative_to(self._store)]
        return sum(self._shards[file].size for file in own if file in self._shards)

    def _has_single_file(self) -> bool:
        return huggingface_hub.file_exists(
            self._repository, _SINGLE_FILE, revision=self.folder.name
        )

    def _find_drafts(self, shards: list[_Shard]) -> Drafts:
        snapshot = Snapshot(self._repository, CONFIG_FILE, HubOptions(revision=self.folder.name))
        snapshot.require_hub()
        download = Download(snapshot)
        drafts = download.drafts(self.tensors, [shard.name for shard in shards])
        download.require(drafts.whole_files)
        return drafts

    def _path(self, name: str) -> Path:
        return self.folder / name if (self.folder / name).is_file() else self._store / name

    def _describe(self, name: str) -> _Shard:
        repository, revision = self._repository, self.folder.name

        def fetch() -> tuple[huggingface_hub.HfFileMetadata, dict[str, tuple[list[int], str]]]:
            url = huggingface_hub.hf_hub_url(repository, name, revision=revision)
            facts = huggingface_hub.get_hf_file_metadata(url)
            found = huggingface_hub.parse_safetensors_file_metadata(
                repository, name, revision=revision
            )
            return facts, {key: (info.shape, info.dtype) for key, info in found.tensors.items()}

        facts, headers = _persistently(f"{name} of {repository}", fetch)
        tensors = describe_tensors(self._path(name), headers)
        size = facts.size or sum(info.bytes for info in tensors.values())
        return _Shard(name, size, facts.etag or revision, tensors)

    def _download(self, shard: _Shard, file: Path) -> None:
        # Under another name until it is checked, so that whatever is in the store is whole.
        arrivals = self._store / ".arriving"
        huggingface_hub.hf_hub_download(
            self._repository, shard.name, revision=self.folder.name, local_dir=arrivals
        )
        with (arrivals / shard.name).open("rb") as content:
            is_hash = re.fullmatch(r"[0-9a-f]{64}", shard.etag)
            is_whole = (
                not is_hash or hashlib.file_digest(content, "sha256").hexdigest() == shard.etag
            )
        if not is_whole:
            (arrivals / shard.name).unlink()
            raise OSError("its checksum is wrong.")
        file.parent.mkdir(parents=True, exist_ok=True)
        (arrivals / shard.name).replace(file)

    def _locked(self) -> filelock.BaseFileLock:
        """Against other threads, and the other ranks of a job."""
        self._store.mkdir(exist_ok=True)
        return filelock.FileLock(self._store / ".lock")

    def _read_file(self, file: Path, names: list[str]) -> dict[str, Tensor]:
        with self._locked():
            if not file.is_file():
                shard = self._shards[file]
                _persistently(shard.name, lambda: self._download(shard, file))
            return self._reader.read(file, names)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return read_by_file(self.tensors, names, self._read_file)

    def keep_only(self, files: Iterable[Path]) -> None:
        """Any other is fetched again, should it be read after all."""
        with self._locked():
            for file in self._shards.keys() - set(files):
                if file.is_relative_to(self._store):
                    with contextlib.suppress(PermissionError):  # Windows, while it is mapped.
                        file.unlink(missing_ok=True)
