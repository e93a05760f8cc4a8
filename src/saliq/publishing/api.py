"""`saliq.push`."""

import os
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from saliq.checkpoint.side_files.left_behind import left_behind
from saliq.core.errors import OutputError, SettingsError
from saliq.core.files import format_bytes
from saliq.core.names import CARD_FILE
from saliq.core.text import counted, printable
from saliq.publishing.files import card_for, local_paths, own_files
from saliq.publishing.upload import upload


def _check_name(what: str, name: str, needs_owner: bool) -> None:
    try:
        validate_repo_id(name)
        is_valid = isinstance(name, str) and ("/" in name or not needs_owner)
    except HFValidationError:
        is_valid = False
    if not is_valid:
        raise SettingsError(f"{what} takes a name on the Hub, such as OWNER/NAME, not {name!r}.")


def _announce(repo: str, public: bool, sizes: dict[str, int], notes: list[str]) -> None:
    total = f"{counted(len(sizes), 'file')}, {format_bytes(sum(sizes.values()))}"
    lines = [f"For {repo} ({'public' if public else 'private'}): {total}"]
    lines += [f"{format_bytes(size):>12}  {name}" for name, size in sorted(sizes.items())]
    print(*map(printable, lines + notes), sep="\n", file=sys.stderr, flush=True)


def push(
    path: str | os.PathLike[str],
    repo: str,
    *,
    public: bool = False,
    base_model: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Upload the result in the folder `path` to the Hub's repository `repo`, as OWNER/NAME.

    Only the result's own files go, and they are first listed on standard error. A new repository
    is private unless `public`. `base_model` names the original in the card, for one that was
    quantized from a folder. `overwrite` replaces another model there. `dry_run` only lists.

    Raises `SaliqError` for whatever the caller can put right.
    """
    _check_name("REPO", repo, needs_owner=True)
    if base_model is not None:
        _check_name("--base-model", base_model, needs_owner=False)
    if not os.fspath(path):
        raise SettingsError("The folder's name is empty.")
    if not dry_run and huggingface_hub.get_token() is None:
        raise SettingsError("Log in first, with `hf auth login` or a token in HF_TOKEN.")
    folder = Path(path).expanduser()
    try:
        own = own_files(folder)
        card, has_base = card_for(own.get(CARD_FILE), repo, base_model)
        files: dict[str, Path | bytes] = {**own, **({CARD_FILE: card} if card else {})}
        sizes = {n: len(f) if isinstance(f, bytes) else f.stat().st_size for n, f in files.items()}
    except OSError as error:
        raise OutputError(f"{error.filename} cannot be read: {error.strerror}.") from error
    paths = list(local_paths(own))
    if paths and public:
        raise OutputError(f"{' '.join(paths)} Edit that out, or leave out --public.")
    notes = [*left_behind(folder, own.values()), *(f"Warning: {text}" for text in paths)]
    if not has_base:
        notes.append("The card does not say which model this is made from. --base-model names it.")
    _announce(repo, public, sizes, notes)
    url, removed = (None, []) if dry_run else upload(repo, files, public, overwrite)
    return {"repository": repo, "url": url, "public": public, "files": sizes, "removed": removed}
