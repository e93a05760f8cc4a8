"""One commit of a Hub repository, whose files come into the Hub cache as they are asked for."""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import (
    OfflineModeIsEnabled,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
    SafetensorsParsingError,
)

from saliq.checkpoint.hub.errors import is_missing_file, reason_for, within_rate_limit
from saliq.checkpoint.weight_files import list_tensors
from saliq.core.errors import ModelError

logger = logging.getLogger(__name__)

_FILES_AT_ONCE = 8


@dataclass(frozen=True)
class HubOptions:
    """Arguments of the Hub client, under its names."""

    revision: str | None = None
    token: str | bool | None = None
    cache_dir: str | Path | None = None
    force_download: bool = False
    local_files_only: bool = False


class NoSuchFileError(ModelError):
    """The repository is there, but a file that is needed is not in it."""


class Snapshot:
    """Opening fetches the file `first`, which settles the commit for all that follow.

    `names` are the repository's files; or the cache's, if the Hub does not serve it; or `None`,
    if the Hub serves files but does not list them.
    """

    def __init__(self, repository: str, first: str, access: HubOptions) -> None:
        self.repository = repository
        self._access = access
        self._outage: Exception | None = None
        self.names: set[str] | None
        file = self._open(first)
        self.folder = file.parents[first.count("/")]
        self.names = self._list() if self._outage is None else self._list_cache()

    def _open(self, first: str) -> Path:
        access = self._access
        url = huggingface_hub.hf_hub_url(self.repository, first, revision=access.revision)
        try:
            if access.local_files_only:
                raise OfflineModeIsEnabled("local_files_only is set")
            # Unlike a download, this does not try again for half a minute before it fails.
            within_rate_limit(lambda: huggingface_hub.get_hf_file_metadata(url, access.token))
        except RevisionNotFoundError:
            raise
        except RemoteEntryNotFoundError as error:
            raise self._lacks(first) from error
        except Exception as error:  # The Hub client passes on its HTTP library's errors too.
            cached = huggingface_hub.try_to_load_from_cache(
                self.repository, first, access.cache_dir, access.revision
            )
            if not isinstance(cached, str) or access.force_download:
                raise
            self._outage = error
            return Path(cached)
        return self._download(first, access.revision)

    def _lacks(self, name: str) -> NoSuchFileError:
        return NoSuchFileError(f"{self.repository} on the Hugging Face Hub has no {name}")

    def _list(self) -> set[str] | None:
        try:
            info = within_rate_limit(
                lambda: huggingface_hub.model_info(
                    self.repository,
                    revision=self.folder.name,
                    timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT,
                    token=self._access.token,
                )
            )
        except Exception as error:  # Mirrors and proxies often serve files alone.
            logger.debug("%s could not be listed: %s", self.repository, reason_for(error))
            return None
        return {file.rfilename for file in info.siblings or ()} or None

    def _list_cache(self) -> set[str]:
        files = filter(Path.is_file, self.folder.rglob("*"))
        return {file.relative_to(self.folder).as_posix() for file in files}

    def _download(self, name: str, revision: str | None) -> Path:
        options = asdict(replace(self._access, revision=revision))
        path = within_rate_limit(
            lambda: huggingface_hub.hf_hub_download(self.repository, name, **options)
        )
        return Path(path)

    def _fetch(self, name: str) -> bool:
        if self.names is not None and name not in self.names:
            return False
        if self._outage is not None:
            return True
        try:
            self._download(name, self.folder.name)
        except Exception as error:
            if self.names is None and is_missing_file(error):
                return False
            raise
        return True

    def fetch(self, names: Iterable[str]) -> list[str]:
        """Returns those of `names` that the repository has."""
        names = sorted(set(names))
        pool = ThreadPoolExecutor(_FILES_AT_ONCE)
        try:
            found = list(pool.map(self._fetch, names))
        finally:
            pool.shutdown(cancel_futures=True)
        return [name for name, is_there in zip(names, found, strict=True) if is_there]

    def require(self, names: Iterable[str]) -> None:
        names = set(names)
        missing = names - (set(self.fetch(names)) if self.names is None else self.names)
        if missing:
            raise self._outage or ModelError(f"{self._lacks(min(missing))}.")
        self.fetch(names)

    def require_hub(self) -> None:
        """Raises why the Hub did not serve the repository, if only the cache is being read."""
        if self._outage is not None:
            raise self._outage

    def read_keys(self, name: str) -> list[str]:
        """Of a safetensors file, without fetching its tensors. Empty if there is no such file."""
        if (self.folder / name).is_file():
            return list(list_tensors(self.folder / name))
        try:
            header = within_rate_limit(
                lambda: huggingface_hub.parse_safetensors_file_metadata(
                    self.repository, name, revision=self.folder.name, token=self._access.token
                )
            )
        except SafetensorsParsingError as error:
            raise ModelError(f"{name} of {self.repository} is damaged.") from error
        except Exception as error:
            if is_missing_file(error):
                return []
            raise
        return list(header.tensors)
