"""Which of a folder's files are a result's own, and whether they are fit to be published."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from saliq.calibration import read_text
from saliq.checkpoint.side_files.local_paths import holds_settings, keys_with_paths
from saliq.checkpoint.side_files.selection import leads_astray
from saliq.conversion.card import markdown
from saliq.conversion.card.composing import name_original
from saliq.conversion.card.front_matter import FrontMatter, UnreadableError
from saliq.conversion.destination import read_record
from saliq.conversion.inventory import Inventory
from saliq.core.errors import ModelError, OutputError
from saliq.core.files import read_json_value
from saliq.core.names import (
    CARD_FILE,
    CONFIG_FILE,
    PAGE_FILE,
    RECORD_FILE,
    REPORT_FILE,
    UNFINISHED_FOLDER,
)
from saliq.quantization.report import read_report


def _account(folder: Path) -> tuple[str, Inventory]:
    if not folder.is_dir():
        what = "is a file" if folder.exists() else "does not exist"
        raise OutputError(f"{folder} {what}. Give the folder of a result.")
    if not (folder / CONFIG_FILE).is_file() and (folder / UNFINISHED_FOLDER).is_dir():
        raise OutputError(f"{folder} is an unfinished run. Repeat its `saliq quantize` command.")
    for name, read in ((REPORT_FILE, read_report), (RECORD_FILE, read_record)):
        if (folder / name).is_file():
            return name, Inventory.of(read(folder), folder / name)
    raise OutputError(
        f"{folder} has no {REPORT_FILE} or {RECORD_FILE}, which say what files are the model's. "
        "Give a folder that `saliq quantize` or `saliq convert` wrote."
    )


def own_files(folder: Path) -> dict[str, Path]:
    """The report or record comes first. It reads every file."""
    account, inventory = _account(folder)
    if not inventory.is_complete:
        raise OutputError(
            f"{folder} is of saliq 0.1.0, whose results may hold or name private files. "
            "`saliq convert` writes it anew without them; push that."
        )
    if damage := inventory.damage():
        raise OutputError(f"{' '.join(damage[:3])} Make the result again, with --overwrite.")
    names = [account, *sorted({*inventory.sizes, CARD_FILE, PAGE_FILE})]
    files = {name: folder / name for name in names if (folder / name).is_file()}
    for path in filter(leads_astray, files.values()):
        raise OutputError(f"{path} is a link to another file. Put a copy there to publish that.")
    return files


def local_paths(files: Mapping[str, Path]) -> Iterator[str]:
    for name in filter(holds_settings, files):
        with suppress(ModelError):
            for key in dict.fromkeys(keys_with_paths(read_json_value(files[name]))):
                yield f"{name} has a path of this machine, as {key}."


def card_for(file: Path | None, repo: str, base_model: str | None) -> tuple[bytes, bool]:
    """In UTF-8, as the Hub needs it. With whether it names a base model."""
    text = read_text(file) if file else ""
    text = markdown.OWN_PART.sub(lambda own: own[0].replace(markdown.PLACEHOLDER, repo), text)
    try:
        front, body = FrontMatter.split(text)
    except UnreadableError:
        raise OutputError(
            f"The front matter of {file} is not valid YAML, and the Hub would refuse it."
        ) from None
    if base_model:
        name_original(front, base_model)
        text = front.above(body.lstrip("\n"))
    return text.encode(), bool(front.texts("base_model"))
