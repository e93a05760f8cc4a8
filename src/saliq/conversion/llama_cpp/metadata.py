"""A model's name, licence, ancestry and sampling settings, as the gguf library reads them."""

import dataclasses
import json
import math
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf

from saliq.calibration import read_text
from saliq.checkpoint.side_files.local_paths import HUB_NAME
from saliq.core.errors import SaliqError, first_line
from saliq.core.files import read_json
from saliq.core.names import CARD_FILE, CONFIG_FILE, UNFINISHED_FOLDER

_GENERATION_FILE = "generation_config.json"
_HUB_CACHE_FOLDER = re.compile(r"models--(?:(?P<owner>.+?)--)?(?P<name>.+)")
_PATH = re.compile(r"^[/~.]|\\|/\S*/")
_WHOLE_NUMBERS = ("sampling_top_k", "sampling_penalty_last_n", "sampling_mirostat")


class Metadata:
    def __init__(self, folder: Path, side_files: Mapping[str, Path], model_type: str) -> None:
        self._owner, name = _name_of(folder)
        self._name = name or model_type
        self.notes: list[str] = []
        self._files: dict[str, str] = {}
        with suppress(SaliqError):  # Loading the model says what is wrong with these.
            origin = read_json(folder / CONFIG_FILE).get("_name_or_path")
            if isinstance(origin, str) and HUB_NAME.fullmatch(origin):
                self._files[CONFIG_FILE] = json.dumps({"_name_or_path": origin})
            if generation := side_files.get(_GENERATION_FILE):
                self._files[_GENERATION_FILE] = json.dumps(read_json(generation))
        if card := side_files.get(CARD_FILE):
            self._add_card(card)

    def _add_card(self, card: Path) -> None:
        try:
            self._files[CARD_FILE] = read_text(card)
            self._load(parameters=0)
        except Exception as error:  # The library passes on whatever odd YAML makes it raise.
            self._files.pop(CARD_FILE, None)
            reason = first_line(error).replace(str(card), card.name).rstrip(".")
            self.notes.append(
                f"The GGUF file gets no licence or base model, since {card.name} cannot be read: "
                f"{reason}."
            )

    def _load(self, parameters: int) -> gguf.Metadata:
        """The library reads only a folder of UTF-8 files, and takes a name from the folder's."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, self._name)
            folder.mkdir()
            for name, text in self._files.items():
                (folder / name).write_text(text, encoding="utf-8")
            return gguf.Metadata.load(model_path=folder, total_params=parameters)

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        """After the tensors were listed, since their sizes give the size label."""
        counts = writer.get_total_parameter_count()
        metadata = self._load(parameters=counts[0])
        for field in dataclasses.fields(metadata):
            setattr(metadata, field.name, _storable(field.name, getattr(metadata, field.name)))
        if not metadata.name or _PATH.search(metadata.name):
            metadata.name = gguf.Metadata.id_to_title(self._name)
        if self._owner and not metadata.organization:
            metadata.organization = gguf.Metadata.id_to_title(self._owner)
        metadata.size_label = metadata.size_label or gguf.size_label(*counts)
        writer.add_type(gguf.GGUFType.MODEL)
        metadata.set_gguf_meta_model(writer)


def _name_of(folder: Path) -> tuple[str | None, str | None]:
    """The owner and the name, as far as a folder tells them."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (a link keeps its own name)
    if folder.parent.name == UNFINISHED_FOLDER:
        return None, None
    cached = _HUB_CACHE_FOLDER.fullmatch(folder.parent.parent.name)
    if cached and folder.parent.name == "snapshots":
        return cached["owner"], cached["name"]
    return None, _text(folder.name)


def _storable(field: str, value: Any) -> Any:
    """Cards are typed by hand, and the library would write or trip over any type of value."""
    if field in ("base_models", "datasets"):
        entries = [{key: _text(part) for key, part in entry.items()} for entry in value or ()]
        entries = [{key: part for key, part in entry.items() if part} for entry in entries]
        return [entry for entry in entries if entry and not _is_local(entry)] or None
    if field in ("tags", "languages") or (field == "license" and isinstance(value, list)):
        return list(filter(None, map(_text, value or ()))) or None
    if field.startswith("sampling_") and field != "sampling_sequence":
        if type(value) not in (int, float) or not -(2**31) <= value < 2**31:
            return None
        return math.floor(value) if field in _WHOLE_NUMBERS else value
    return _text(value)


def _text(value: Any) -> str | None:
    if type(value) not in (str, int, float):
        return None
    return str(value).encode(errors="replace").decode()


def _is_local(entry: dict[str, Any]) -> bool:
    """Trainers write the paths of their base model and data into the card."""
    name = entry.get("name", "")
    return "/" in name or "\\" in name or "huggingface.co//" in entry.get("repo_url", "")
