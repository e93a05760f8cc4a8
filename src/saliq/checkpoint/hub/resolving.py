"""Finding a model's folder, on this machine or on the Hugging Face Hub."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from saliq.checkpoint.hub.downloads import Download
from saliq.checkpoint.hub.errors import reason_for
from saliq.checkpoint.hub.snapshot import HubOptions, NoSuchFileError, Snapshot
from saliq.checkpoint.side_files.selection import ADAPTER_CONFIG_FILE
from saliq.core.errors import ModelError, SaliqError, SettingsError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE, UNFINISHED_FOLDER

_IN_CACHE = re.compile(r"/models--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})(/|$)")


@contextmanager
def fetching(name: str, revision: str | None = None) -> Iterator[None]:
    """Whatever goes wrong within this is told as a failure to fetch the repository `name`."""
    try:
        yield
    except SaliqError:
        raise
    except Exception as error:  # The Hub client passes on its HTTP library's errors too.
        at = "" if revision is None else f" at the revision {revision!r}"
        raise ModelError(
            f"{name!r} is not a folder, and could not be fetched from the Hugging Face Hub{at}: "
            f"{reason_for(error)}"
        ) from error


def _refuse_adapter(name: str | os.PathLike[str], folder: Path) -> ModelError:
    base = read_json(folder / ADAPTER_CONFIG_FILE).get("base_model_name_or_path")
    return ModelError(
        f"{name} is an adapter, not a model. Give the model that it was trained on"
        f"{f' ({base})' if base else ''}, and pass this one as --adapter."
    )


def download_model(
    name: str, access: HubOptions, subfolder: str = "", with_weights: bool = True, file: str = ""
) -> Path:
    """What the model needs, in the Hub cache. A `file` of weights is fetched besides."""
    with fetching(name, access.revision):
        try:
            snapshot = Snapshot(name, posixpath.join(subfolder, CONFIG_FILE), access)
        except NoSuchFileError as error:
            with suppress(NoSuchFileError):
                adapter = Snapshot(name, ADAPTER_CONFIG_FILE, access)
                raise _refuse_adapter(name, adapter.folder) from error
            raise ModelError(f"{error}, so it is not a transformers model.") from error
        download = Download(snapshot, subfolder)
        download.model(with_weights)
        if file:
            snapshot.fetch(posixpath.join(subfolder, part, file) for part in ("", "llm"))
        return download.folder


def _download_adapter(name: str) -> Path:
    with fetching(name):
        try:
            snapshot = Snapshot(name, ADAPTER_CONFIG_FILE, HubOptions())
        except NoSuchFileError as error:
            raise ModelError(f"{error}, so it is no peft adapter.") from error
        Download(snapshot).adapter()
        return snapshot.folder


def _could_be_hub_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _local_or_fetched(
    name_or_path: str | os.PathLike[str], config_file: str, download: Callable[[str], Path]
) -> Path:
    if not os.fspath(name_or_path):
        raise ModelError(f"An empty name was given for the folder that has {config_file}.")
    folder = Path(name_or_path).expanduser()
    if folder.is_file():
        raise ModelError(f"{folder} is a file. Give the folder that has {config_file}.")
    if folder.is_dir():
        return folder
    if not isinstance(name_or_path, str) or not _could_be_hub_name(name_or_path):
        raise ModelError(f"No such folder: {folder}")
    return download(name_or_path)


def check_revision(name_or_path: str | os.PathLike[str], revision: str | None) -> None:
    if revision is None:
        return
    if not isinstance(revision, str) or not revision.strip():
        raise SettingsError(f"--revision takes a branch, a tag or a commit, not {revision!r}.")
    if os.fspath(name_or_path) and Path(name_or_path).expanduser().exists():
        raise SettingsError(
            f"--revision is for a model that is given by its Hub name, but {name_or_path} is on "
            "this machine. Leave it out."
        )


def model_folder(
    name_or_path: str | os.PathLike[str], with_weights: bool = True, revision: str | None = None
) -> Path:
    """A local folder as it is, or the cached download of a Hub name."""
    check_revision(name_or_path, revision)
    folder = _local_or_fetched(
        name_or_path,
        CONFIG_FILE,
        lambda name: download_model(name, HubOptions(revision), with_weights=with_weights),
    )
    if (folder / CONFIG_FILE).is_file():
        return folder
    if (folder / UNFINISHED_FOLDER).is_dir():
        raise ModelError(
            f"{folder} is an unfinished run, not a model. "
            "Repeat its `saliq quantize` command to finish it."
        )
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        raise _refuse_adapter(name_or_path, folder)
    raise ModelError(f"{folder} has no {CONFIG_FILE}, so it is not a transformers model.")


def adapter_folder(name_or_path: str | os.PathLike[str]) -> Path:
    folder = _local_or_fetched(name_or_path, ADAPTER_CONFIG_FILE, _download_adapter)
    if not (folder / ADAPTER_CONFIG_FILE).is_file():
        inner = max(folder.glob(f"*/{ADAPTER_CONFIG_FILE}"), default=None)
        hint = f" {inner.parent} is one." if inner else ""
        raise ModelError(f"{folder} has no {ADAPTER_CONFIG_FILE}, so it is no peft adapter.{hint}")
    return folder


def known_folder(name_or_path: str) -> Path | None:
    """As `model_folder`, but only if it is on this machine already."""
    if (Path(name_or_path) / CONFIG_FILE).is_file():
        return Path(name_or_path)
    if not _could_be_hub_name(name_or_path):
        return None
    cached = huggingface_hub.try_to_load_from_cache(name_or_path, CONFIG_FILE)
    return Path(cached).parent if isinstance(cached, str) else None


def hub_origin(folder: Path) -> dict[str, str | None]:
    """The repository and commit of a folder in a Hub cache. Both are `None` for any other."""
    if (found := _IN_CACHE.search(folder.absolute().as_posix())) is None:
        return {"repository": None, "commit": None}
    return {"repository": found["name"].replace("--", "/"), "commit": found["commit"]}
