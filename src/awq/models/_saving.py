"""Putting a finished checkpoint into the folder that a script names, which may hold other files."""

import os
from collections.abc import Mapping
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

from saliq.core.errors import OutputError
from saliq.core.files import copy_file, write_atomically, write_json
from saliq.core.names import CONFIG_FILE

# What belongs to one set of weights. Left behind, an earlier model's would be loaded with ours.
_OF_THE_WEIGHTS = (
    *("model.safetensors*", "model-*-of-*.safetensors", "pytorch_model*.bin*"),
    *("saliq-*", "quant_config.json", GENERATION_CONFIG_NAME),
)


def _is_of_the_weights(file: Path) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in _OF_THE_WEIGHTS)


def files_in(folder: Path) -> dict[str, Path]:
    """By relative name, without hidden ones."""
    found = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        name.as_posix(): path
        for name, path in found.items()
        if not any(part.startswith(".") for part in name.parts)
    }


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        copy_file(source, target)


def publish(
    files: Mapping[str, Path], documents: Mapping[str, Any], folder: Path, *, disposable: bool
) -> None:
    """`documents` are JSON, and overrule `files`. A tokenizer that is there already is kept.

    `config.json` leaves first and arrives last, so only a whole model can be loaded. The files are
    linked if they are `disposable`, which is as quick as a move but leaves them for another try.
    """
    place = _link_or_copy if disposable else copy_file
    moving = {name: file for name, file in files.items() if file != folder / name}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if moving:
            (folder / CONFIG_FILE).unlink(missing_ok=True)
            for old in folder.iterdir():
                if old.is_file() and _is_of_the_weights(old) and old != files.get(old.name):
                    old.unlink()
        for name in sorted({*moving, *documents}, key=lambda name: name == CONFIG_FILE):
            target = folder / name
            target.parent.mkdir(parents=True, exist_ok=True)
            if name in documents:
                write_json(target, documents[name])
            elif not target.exists() or "/" in name or target.suffix in (".safetensors", ".pt"):
                write_atomically(target, partial(place, moving[name]))
    except OSError as error:
        raise OutputError(
            f"The model cannot be saved in {folder}: {error.strerror}. "
            "Nothing is lost: save it elsewhere."
        ) from error
