"""Finding a quantized model's weights and its configuration, wherever its writer put them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from saliq.checkpoint.config import read_stored_config
from saliq.checkpoint.hub.resolving import check_revision, model_folder
from saliq.checkpoint.weight_files import WEIGHT_SUFFIXES, list_tensors, may_be_weights
from saliq.checkpoint.weights import Checkpoint, CheckpointWithDrafts, Weights
from saliq.conversion.llama_cpp import require_library
from saliq.conversion.llama_cpp.finding import find_gguf, is_in_our_folder
from saliq.core.errors import ModelError, SettingsError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE, UNFINISHED_FOLDER
from saliq.formats.dialects import MODELOPT_FILE, is_modelopt_nvfp4
from saliq.formats.quant_config import LEGACY_FILES
from saliq.source.fp8 import quantization_entry, without_quantization

if TYPE_CHECKING:
    from saliq.conversion.llama_cpp.reading import GgufWeights

VILA_LLM = "llm"
WORK_FOLDER = "saliq-converting"
_USUAL_WEIGHTS = ("model.safetensors*", "pytorch_model.bin*", "*model-*-of-*.*")


@dataclass(frozen=True)
class Location:
    root: Path  # differs from `folder` for VILA, whose language model is one of three folders
    folder: Path
    file: Path | None  # the weights, if they were given by name
    config: dict[str, Any]  # without the entry
    entry: Any
    entry_file: Path | None
    with_drafts: bool = True  # the weights for speculative decoding that lie outside the index
    gguf: "GgufWeights | None" = None

    def open_checkpoint(self) -> Weights:
        if self.gguf is not None:
            return self.gguf
        if self.file is not None:
            return Checkpoint(self.file.parent, [self.file.name])
        if any(any(self.folder.glob(pattern)) for pattern in _USUAL_WEIGHTS):
            return (CheckpointWithDrafts if self.with_drafts else Checkpoint)(self.folder)
        files = sorted(file for file in self.folder.iterdir() if may_be_weights(file.name))
        if len(files) > 1:
            raise ModelError(
                f"{self.folder} has no index, and several files that may be its weights "
                f"({files[0].name}, {files[1].name}). Give the file itself."
            )
        return Checkpoint(self.folder, [files[0].name]) if files else Checkpoint(self.folder)


def _check_weight_file(file: Path) -> None:
    if file.suffix not in WEIGHT_SUFFIXES:
        raise ModelError(
            f"{file} is not a file of weights ({', '.join(WEIGHT_SUFFIXES)}). "
            "Give the model's folder."
        )


def _root(
    path: str | os.PathLike[str], file: Path | None, model: Any, revision: str | None
) -> Path:
    given = Path(path).expanduser()
    if file is None:
        if model is not None and given.is_dir():
            raise SettingsError(f"--model goes with a file of weights, but {given} is a folder.")
        if given.suffix in WEIGHT_SUFFIXES and not given.exists():
            raise ModelError(f"No such file: {given}")
        if (given / WORK_FOLDER).is_dir() and not (given / CONFIG_FILE).exists():
            raise ModelError(f"{given} is an unfinished conversion. Repeat its `saliq convert`.")
        return model_folder(path, revision=revision)
    _check_weight_file(file)
    if model is None and not (file.parent / CONFIG_FILE).is_file():
        list_tensors(file)  # If the file is damaged, that is the more useful thing to say.
        raise ModelError(
            f"{file} holds weights alone. Add --model with the folder or Hugging Face name of "
            "the model that it was made from."
        )
    if model is not None:
        return model_folder(model, with_weights=False, revision=revision)
    check_revision(file, revision)
    return file.parent


def _find_entry(config: dict[str, Any], folder: Path) -> tuple[Any, Path | None]:
    if entry := quantization_entry(config):
        return entry, folder / CONFIG_FILE
    for name, method in LEGACY_FILES.items():
        if (folder / name).is_file():
            return {"quant_method": method} | read_json(folder / name), folder / name
    if (file := folder / MODELOPT_FILE).is_file():
        settings = read_json(file).get("quantization")
        if is_modelopt_nvfp4(settings):  # Its FP8 needs no entry: that is a source.
            return {"quant_method": "modelopt", "quantization": settings}, file
    return None, None


def _is_unfinished(folder: Path) -> bool:
    has_work = any((folder / name).is_dir() for name in (WORK_FOLDER, UNFINISHED_FOLDER))
    return has_work and not (folder / CONFIG_FILE).exists()


def _of_gguf(file: Path, is_named: bool, model: Any, revision: str | None) -> Location:
    require_library()
    from saliq.conversion.llama_cpp import header, lone_file, reading

    stored = header.read_header(file)
    if model is not None:
        folder = model_folder(model, with_weights=False, revision=revision)
    else:
        folder = file.parent if is_in_our_folder(file) else lone_file.folder_for(file, stored)
    weights, config = reading.GgufWeights(file, stored, folder), read_stored_config(folder)
    named = file if is_named or folder != file.parent else None
    return Location(folder, folder, named, without_quantization(config), None, None, gguf=weights)


def locate(
    path: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    revision: str | None = None,
) -> Location:
    """`path` is a folder, a Hub name, or a file of weights that belongs to the folder `model`.

    A GGUF file needs no `model`. `revision` is of whichever is a Hub name.
    """
    given = Path(path).expanduser()
    if os.fspath(path) and not _is_unfinished(given) and (gguf := find_gguf(path, given, revision)):
        if model is None:
            check_revision(path, revision)
        return _of_gguf(gguf, not given.is_dir(), model, revision)
    file = given if given.is_file() else None
    root = folder = _root(path, file, model, revision)
    config = read_stored_config(root)
    if "llm_cfg" in config and (root / VILA_LLM / CONFIG_FILE).is_file():
        folder = root / VILA_LLM
        config = read_stored_config(folder)
    return Location(root, folder, file, without_quantization(config), *_find_entry(config, folder))
