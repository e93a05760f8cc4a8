"""The account of a result, an unfinished run, another tool's checkpoint or a report alone."""

import os
from pathlib import Path
from typing import Any

from saliq.conversion.destination import RECORD_FILE, read_record
from saliq.conversion.locating import locate
from saliq.core.errors import ModelError, OutputError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE, REPORT_FILE, UNFINISHED_FOLDER
from saliq.formats.registry import FORMATS, GGUF
from saliq.quantization.inspection import if_quantized
from saliq.quantization.output import JOURNAL_FILE
from saliq.quantization.report import read_report_file
from saliq.quantization.resume.journal import Journal
from saliq.reporting.account import Account, Finding, Size
from saliq.reporting.fields import Field

_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}


def _why_unchecked(account: Account, otherwise: str) -> str:
    format = FORMATS.get(account.format or "")
    return format.unchecked_note if format and format.unchecked_note else otherwise


def _add_report(account: Account, file: Path) -> None:
    account.add_report(Field(read_report_file(file), str(file)))


def _add_unfinished(account: Account, journal: Journal) -> bool:
    """Only reads, since the run may be going on."""
    if (header := journal.header()) is None:
        return False
    recipe = Field(header.identity, str(journal.folder / JOURNAL_FILE), "identity")["recipe"]
    records = sorted(file for file in journal.block_files() if file.suffix == ".json")
    account.add_layers(Field([], ""), recipe)
    for file in records:
        account.add_layers(Field(read_json(file, OutputError), str(file))["layers"], recipe)
    account.finished_blocks = len(records)
    account.unchecked = "Nothing can load it until the run has finished."
    return True


def _add_inspection(account: Account, found: dict[str, Any], root: Path) -> None:
    account.architecture = account.architecture or found["model_type"]
    account.format = found["format"] or account.format
    if found["engines"] is None:
        account.unchecked = _why_unchecked(account, found["unchecked"])
        return
    account.size = Size.read(Field(found["size"], str(root), "size"))
    account.widths = {int(bits): layers for bits, layers in found["widths"].items()}
    account.float_layers = account.float_layers or dict.fromkeys(found["float_layers"], "")
    account.recipe = account.recipe or {n: found[n] for n in ("bits", "group_size", "symmetric")}
    for engine, verdict in found["engines"].items():
        account.engines[_ENGINES.get(engine, engine)] = [
            Finding(
                _without_parent(root, f["problem"]),
                f["fix"] and _without_parent(root, f["fix"]),
                f["fatal"],
            )
            for f in verdict["findings"]
        ]


def _without_parent(folder: Path, text: str) -> str:
    """Pages get published with their models, so paths are given from the folder above."""
    parents = {str(folder.resolve().parent), str(folder.absolute().parent)}
    for parent in sorted(parents, key=len, reverse=True):
        text = text.replace(parent + os.sep, "")
    return text


def _add_records(account: Account, folder: Path) -> bool:
    if has_report := (folder / REPORT_FILE).is_file():
        _add_report(account, folder / REPORT_FILE)
    elif (folder / RECORD_FILE).is_file():
        account.add_conversion(Field(read_record(folder), str(folder / RECORD_FILE)))
    return has_report or account.is_converted


def gather(path: str | os.PathLike[str], trust_remote_code: bool) -> Account:
    given = Path(path).expanduser()
    if given.suffix == ".json" and not given.is_dir():
        name = given.resolve().parent.name if given.name == REPORT_FILE else given.stem
        account = Account(name, unchecked="Only the report was given. Its folder can be checked.")
        _add_report(account, given)
        return account
    if given.is_file() and given.suffix.lower() != GGUF.suffix:
        raise ModelError(f"{given} is a file. Give the model's folder, or its {REPORT_FILE}.")
    account = Account(given.resolve().name if given.exists() else os.fspath(path))
    is_unfinished = given.is_dir() and not (given / CONFIG_FILE).exists()
    if is_unfinished and _add_unfinished(account, Journal(given / UNFINISHED_FOLDER)):
        return account
    is_ours = _add_records(account, given)
    try:
        location = locate(path)
        if not given.exists():
            is_ours = _add_records(account, location.root)
        found = if_quantized(location, trust_remote_code)
    except ModelError as error:
        if not is_ours:
            raise
        # What was measured is still worth showing.
        account.unchecked = _without_parent(given, str(error))
        account.warnings.append(f"The checkpoint could not be opened. {account.unchecked}")
        return account
    if found is not None:
        _add_inspection(account, found, location.root)
    elif is_ours:
        account.unchecked = _why_unchecked(account, "It holds no packed layers.")
    else:
        raise ModelError(
            f"{path} holds no packed layers, so there is nothing to report. Give the folder that "
            "`saliq quantize` wrote; `saliq inspect` describes an original."
        )
    return account
