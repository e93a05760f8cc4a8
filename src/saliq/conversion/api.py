"""`saliq.convert`."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from saliq.checkpoint.side_files.kinds import is_document
from saliq.checkpoint.side_files.left_behind import left_behind
from saliq.checkpoint.side_files.selection import leads_astray, side_paths
from saliq.checkpoint.vila import outer_files, parts_in
from saliq.conversion.card import making
from saliq.conversion.card.composing import stage_card
from saliq.conversion.destination import SCHEMA_VERSION, FileDestination, FolderDestination
from saliq.conversion.inventory import describe_files
from saliq.conversion.layer_map import make_layer_map
from saliq.conversion.locating import VILA_LLM, Location, locate
from saliq.conversion.packed import PackedCheckpoint, open_located
from saliq.conversion.writer import DTYPES, Writer
from saliq.core.errors import ModelError, OutputError, ResourceError, SettingsError, first_line
from saliq.core.exhaustion import is_out_of_disk
from saliq.core.files import format_bytes, read_json
from saliq.core.names import CONFIG_FILE, MODELFILE, RECORD_FILE, SCALES_FILE
from saliq.core.text import printable
from saliq.core.version import __version__
from saliq.core.watch import Watch
from saliq.formats.format import Format
from saliq.formats.names import FormatName, Target
from saliq.formats.registry import AWQ, FORMATS, GGUF, check_names, check_widths

_BY_SUFFIX = {format.suffix: format for format in FORMATS.values() if format.suffix}

logger = logging.getLogger("saliq")


def _dtype_name(dtype: torch.dtype | str | None, format: Format) -> str | None:
    if dtype is None:
        return None
    if not format.is_float:
        raise SettingsError(f"--dtype goes with --format dense, not with {format.name}.")
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise SettingsError(f"--dtype must be one of {', '.join(DTYPES)}, not {name!r}.")
    return name


def _asked_format(name: str | None, path: Path, target: str | None) -> Format | None:
    """By its name, or else by the destination's suffix."""
    if name is None and not path.is_dir() and path.suffix.lower() in _BY_SUFFIX:
        name = _BY_SUFFIX[path.suffix.lower()].name
    check_names(name, target)
    return None if name is None else FORMATS[name]


def _destination(
    path: Path, format: Format, overwrite: bool, source: Path
) -> FileDestination | FolderDestination:
    if path.is_dir() or path.suffix.lower() not in (*_BY_SUFFIX, ".safetensors"):
        return FolderDestination(path, overwrite, source)
    if path.suffix.lower() != format.suffix:
        kinds = f"a {format.suffix} file or a folder" if format.suffix else "a folder"
        raise SettingsError(f"The format {format.name} is written as {kinds}, not as {path.name}.")
    return FileDestination(path, overwrite)


def _check_apart(location: Location, destination: FileDestination | FolderDestination) -> None:
    out, root = destination.path.resolve(), location.root.resolve()
    if isinstance(destination, FileDestination):
        overlaps = out in {file.resolve() for file in location.open_checkpoint().files}
    else:
        sources = (root, (location.file or root).resolve())
        overlaps = out.is_relative_to(root) or any(path.is_relative_to(out) for path in sources)
    if overlaps:
        raise OutputError(
            f"The destination {destination.path} overlaps the source, which is never modified. "
            "Choose a place outside it."
        )


def _open(location: Location) -> PackedCheckpoint:
    if (packed := open_located(location, strict=False)) is None:
        raise ModelError(
            f"{location.file or location.root} is not quantized. "
            "`saliq quantize` takes --format too."
        )
    return packed


def _check_disk(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise ResourceError(
            f"The result needs at least {format_bytes(needed)}, "
            f"but the disk has {format_bytes(free)} free."
        )


@contextmanager
def _explained(destination: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_disk(error):
            raise ResourceError(f"The disk is full. Free space for {destination}.") from error
        if not isinstance(error, OSError | SafetensorError):
            raise
        raise OutputError(f"{destination} could not be written: {first_line(error)}") from error


def _side_files(packed: PackedCheckpoint) -> dict[str, Path]:
    files, weights = side_paths(packed.folder), set(packed.checkpoint.files)
    files |= {name: packed.folder / name for name in packed.checkpoint.drafts.whole_files}
    if (scales := packed.folder / SCALES_FILE).is_file() and not leads_astray(scales):
        files[SCALES_FILE] = scales
    return {name: path for name, path in files.items() if path not in weights}


def _files_around_llm(location: Location) -> dict[str, Path]:
    """A VILA checkpoint's other parts."""
    root = location.root
    return {} if root == location.folder else outer_files(root, parts_in(root))


def _files_read(packed: PackedCheckpoint) -> list[Path]:
    configs = [folder / CONFIG_FILE for folder in (packed.location.root, packed.folder)]
    copied = [*_side_files(packed).values(), *_files_around_llm(packed.location).values()]
    return [*packed.checkpoint.files, *configs, *copied]


def _record(writer: Writer, target: str | None, files: dict[str, Path]) -> dict[str, Any]:
    packed, preview = writer.packed, writer.preview
    # A format with a program of its own is not meant for the others.
    obstacles = preview.obstacles if preview and not writer.format.runner else {}
    return {
        "schema_version": SCHEMA_VERSION,
        "saliq": __version__,
        "source_format": packed.format.name,
        "format": writer.format.name,
        "target": target,
        "widths": {str(bits): layers for bits, layers in packed.widths.items()},
        "group_size": writer.scheme.group_size,
        "symmetric": writer.scheme.symmetric,
        "size": writer.size(),
        "notes": writer.notes,
        "losses": writer.losses,
        "engines": writer.verdicts(),
        "warnings": [preview.reason(engine) for engine in obstacles] if preview else [],
        **describe_files(files),
    }


def _write_file(
    writer: Writer, destination: FileDestination, target: str | None, watch: Watch
) -> dict[str, Any]:
    if writer.has_projector:
        raise SettingsError(
            "As GGUF, a vision model takes two files. Give a folder, and --format gguf."
        )
    with destination.staging() as file:
        _check_disk(file.parent, writer.least_bytes())
        writer.write_file(file)
        record = _record(writer, target, {destination.path.name: file})
        watch.check()
    if modelfile := writer.modelfile(destination.path.name):
        record["notes"].append(destination.add_beside(MODELFILE, modelfile))
    return record


def _write_folder(
    writer: Writer, destination: FolderDestination, target: str | None, watch: Watch
) -> dict[str, Any]:
    location = writer.packed.location
    with destination.staging() as staging:
        _check_disk(staging.work, writer.least_bytes())
        writer.write_folder(staging)
        if location.root != location.folder:
            llm = {"llm_cfg": staging.move_into(VILA_LLM)}
            staging.add_json(CONFIG_FILE, read_json(location.root / CONFIG_FILE) | llm)
            staging.add_copies(_files_around_llm(location))
        made = making.of_folder(location.root)
        writer.notes += stage_card(staging, writer, made)
        record = _record(writer, target, staging.files) | {making.RECORD_KEY: made}
        staging.add_json(RECORD_FILE, record)
        watch.check()
    return record


def convert(
    src: str | os.PathLike[str],
    dst: str | os.PathLike[str],
    format: FormatName | None = None,
    *,
    target: Target | None = None,
    model: str | os.PathLike[str] | None = None,
    dtype: torch.dtype | str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Write the quantized checkpoint `src` to `dst` in another format, and say what was done.

    `src` is a folder, a Hugging Face name, a GGUF file, or a file of weights whose model's folder
    is `model`.
    `dst` is a new or empty folder, or for `gguf` and `llm-awq` also a `.gguf` or `.pt` file.
    The default `format` is that of such a file, else `awq` for 4 bits, `dense` for GGUF, else
    `compressed-tensors`.
    `dtype` is for `dense`.
    Whatever is not kept exactly is logged, and is listed under "losses" in the result.

    Raises `SaliqError` for whatever the caller can put right.
    """
    path = Path(dst).expanduser()
    asked = _asked_format(format, path, target)
    if not os.fspath(src) or not os.fspath(dst):
        raise SettingsError("The name of the source or of the destination is empty.")
    dtype_name = _dtype_name(dtype, asked or AWQ)
    location = locate(src, model)
    before = Watch.inside(location.root, location.folder)
    with _explained(path):
        destination = _destination(path, asked or AWQ, overwrite, location.root)
        _check_apart(location, destination)
        destination.check()
        packed = _open(location)
        chosen = asked or packed.usual_format
        if chosen is packed.format is GGUF:
            raise SettingsError(f"{src} is GGUF already. It converts to the format dense.")
        check_widths(chosen, packed.widths)
        used = _files_read(packed)
        watch = before.narrowed(file for file in used if not is_document(file.name))
        with watch.explaining():
            layer_map = make_layer_map(packed, trust_remote_code)
            if layer_map.faults:
                raise ModelError(f"{packed.folder} does not fit its model. {layer_map.faults[0]}")
            writer = Writer(
                packed,
                layer_map,
                chosen,
                _side_files(packed),
                target=target,
                dtype=dtype_name,
                trust_remote_code=trust_remote_code,
            )
            if isinstance(destination, FileDestination):
                summary = _write_file(writer, destination, target, watch)
            else:
                summary = _write_folder(writer, destination, target, watch)
    if isinstance(destination, FolderDestination):
        for text in (*left_behind(location.root, used), *destination.notes):
            logger.warning("%s", printable(text))
    for label, texts in (("Loss", writer.losses), ("Warning", summary["warnings"])):
        for text in texts:
            logger.warning("%s: %s", label, printable(text))
    return summary
