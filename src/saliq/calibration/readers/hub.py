"""Data sets on the Hugging Face Hub, streamed so that only their first records are fetched."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from saliq.calibration.notes import Notes, listed
from saliq.calibration.readers.files import DATA_SUFFIXES
from saliq.core.errors import CalibrationError, first_line

NAME_FORMAT = "owner/name[:config][:split]"
# Says that a name is on the Hub, whatever it looks like.
PREFIX = "hf:"
_NAME = re.compile(
    r"(?:hf:)?(?P<repository>\w[\w.-]{0,95}/\w[\w.-]{0,95})"
    r"(?::(?P<config>[^:/\\]*))?(?::(?P<split>[\w.-]+))?",
    re.ASCII,
)
_OTHER_FILE_SUFFIXES = {".py", ".xlsx", ".zip", ".zst", ".arrow"}


def is_hub_name(name: str) -> bool:
    """False for what is more likely a mistyped path, which should fail without the network."""
    if not _NAME.fullmatch(name):
        return False
    path = Path(name)
    has_file_suffix = path.suffix.lower() in DATA_SUFFIXES | _OTHER_FILE_SUFFIXES
    return name.startswith(PREFIX) or not (has_file_suffix or path.parent.is_dir())


def hub_items(name: str, notes: Notes) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise CalibrationError(
            f"{name}: no such file or folder. To stream it from the Hub, run in saliq's clone: "
            "pip install '.[datasets]'."
        ) from None
    try:
        yield from _open_split(datasets, name, notes)
    except CalibrationError:
        raise
    except Exception as error:  # datasets passes on the errors of many libraries
        raise CalibrationError(
            f"{name}: no such file or folder, and it cannot be read from the Hub: "
            f"{first_line(error)}"
        ) from error


def _open_split(datasets: Any, name: str, notes: Notes) -> Any:
    parts = _NAME.fullmatch(name)
    assert parts is not None
    repository, config, split = parts.groups()
    if config and not split and config not in datasets.get_dataset_config_names(repository):
        config, split = None, config
    try:
        splits = datasets.load_dataset(repository, config or None, streaming=True)
    except ValueError as error:
        configs = datasets.get_dataset_config_names(repository)
        if config in configs or (not config and len(configs) < 2):
            raise
        raise CalibrationError(
            f"{name}: choose one of the configs {listed(configs)}, as in {repository}:{configs[0]}."
        ) from error
    if split is None:
        split = min(splits, key=lambda known: not str(known).startswith("train"))
        notes.add(f"Read split {str(split)!r} of {repository}.")
    if split not in splits:
        raise CalibrationError(
            f"{repository} has no config or split {split!r}; its splits are {listed(splits)}."
        )
    # Decoding pictures and sound would need more packages, for columns that are not read.
    records = splits[split]
    # Where the columns are not known beforehand, none is decoded, and `decode` refuses.
    return records.decode(False) if records.features else records
