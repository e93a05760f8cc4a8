"""Which of a folder's files are the model, and so get saved with it."""

from pathlib import Path

from saliq.checkpoint.side_files.selection import DESCRIPTIONS, leads_astray, side_paths
from saliq.checkpoint.vila import outer_files, parts_in, weight_files
from saliq.conversion.locating import locate
from saliq.core.names import PAGE_FILE, SCALES_FILE
from saliq.formats.quant_config import LEGACY_FILES

_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def _present(folder: Path, *names: str) -> dict[str, Path]:
    files = {name: folder / name for name in names}
    return {name: file for name, file in files.items() if file.is_file() and not leads_astray(file)}


def beside_weights(folder: Path) -> dict[str, Path]:
    """What stays true however the weights are stored."""
    return side_paths(folder) | _present(folder, SCALES_FILE, *LEGACY_FILES)


def whole_model(root: Path) -> dict[str, Path]:
    """By relative name."""
    location = locate(root)
    folder = location.folder
    files = [*location.open_checkpoint().files, *weight_files(folder), *side_paths(folder).values()]
    for place in (root, folder):
        files += _present(place, *DESCRIPTIONS, *_ADAPTER_WEIGHTS, PAGE_FILE).values()
    outer = {} if root == folder else outer_files(root, parts_in(root))
    return outer | {file.relative_to(root).as_posix(): file for file in files}
