"""One commit on the Hub, so that a repository never holds half a model."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.hf_api import RepoFile

from saliq.checkpoint.hub.errors import DENIALS, reason_for, status_of, within_rate_limit
from saliq.checkpoint.side_files import kinds
from saliq.checkpoint.side_files.left_behind import listed
from saliq.conversion.inventory import is_of_the_weights
from saliq.core.errors import OutputError, SaliqError
from saliq.core.names import PAGE_FILE

Files = Mapping[str, Path | bytes]  # the report or record first


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except SaliqError:
        raise
    except OfflineModeIsEnabled as error:
        raise OutputError(f"{repo} cannot be reached while HF_HUB_OFFLINE is set.") from error
    except Exception as error:  # The Hub client passes on its HTTP library's errors too.
        if (status := status_of(error)) in DENIALS:
            cure = "The token must be allowed to write there."
        elif status == HTTPStatus.BAD_REQUEST:
            cure = " ".join(str(error).split())  # It lists what is wrong with the card.
        else:
            cure = "The same command goes on, and does not send again what has arrived."
        raise OutputError(f"{repo} could not be written: {reason_for(error)} {cure}") from error


def _is_same(remote: RepoFile | None, file: Path | bytes) -> bool:
    content = file if isinstance(file, bytes) else file.read_bytes()
    if remote is not None and remote.lfs is not None:
        return remote.lfs.sha256 == hashlib.sha256(content).hexdigest()
    as_git = hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False)
    return remote is not None and remote.blob_id == as_git.hexdigest()


def _would_mislead(name: str) -> bool:
    """Whether a loader or a reader would take another model's file for the new one's."""
    inner = kinds.within_part(name)
    if "/" not in inner and not inner.endswith(".gguf") and is_of_the_weights(inner):
        return True
    return kinds.matches(inner, (*kinds.LOADED_BY_NAME, PAGE_FILE))


def _stale_files(repo: str, there: dict[str, RepoFile], files: Files, overwrite: bool) -> list[str]:
    account = next(iter(files))
    if _is_same(there.get(account), files[account]):  # It has the digests of all the others.
        return []
    stale = sorted(name for name in there.keys() - files.keys() if _would_mislead(name))
    if (in_the_way := sorted({*stale, *(there.keys() & files.keys())})) and not overwrite:
        raise OutputError(
            f"{repo} holds files that are not of this result: {listed(in_the_way)}. "
            "Choose another name, or pass --overwrite to replace them."
        )
    return stale


def upload(repo: str, files: Files, public: bool, overwrite: bool) -> tuple[str, list[str]]:
    """Returns the repository's address, and the files that were removed from it."""
    hub = HfApi()
    with _explained(repo):
        url = within_rate_limit(lambda: hub.create_repo(repo, private=not public, exist_ok=True))
        info = within_rate_limit(lambda: hub.model_info(repo))
        if not (info.private or public):
            raise OutputError(
                f"{repo} exists and is public. Pass --public to upload there, or choose another "
                "name."
            )
        tree = within_rate_limit(
            lambda: list(hub.list_repo_tree(repo, recursive=True, revision=info.sha))
        )
        there = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
        stale = _stale_files(repo, there, files, overwrite)
        others = sorted(there.keys() - {*files, ".gitattributes"})
        if public and info.private and others:
            raise OutputError(
                f"{repo} is private and holds more than this result: {listed(others)}. Push "
                "without --public, and then make it public in its settings."
            )
        changes: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *map(CommitOperationDelete, stale),
        ]
        within_rate_limit(
            lambda: hub.create_commit(
                repo, changes, commit_message="Upload with saliq", parent_commit=info.sha
            )
        )
        if public and info.private:
            within_rate_limit(lambda: hub.update_repo_settings(repo, private=False))
    return str(url), stale
