"""A checkpoint's report as one HTML page."""

import os
from pathlib import Path

from saliq.core.errors import OutputError, SettingsError
from saliq.core.files import write_atomically
from saliq.core.names import PAGE_FILE
from saliq.reporting.comparison import render_comparison, results_in
from saliq.reporting.page import MARK, render

_MARK_WITHIN = 1024


def _is_replaceable(page: Path) -> bool:
    if not page.is_file():
        return not page.exists()
    with page.open("rb") as file:
        return MARK.encode() in file.read(_MARK_WITHIN)


def _page_for(given: Path, output: str | os.PathLike[str] | None) -> Path:
    if output is None:
        if given.is_file():
            return given.with_suffix(".html")
        return given / PAGE_FILE if given.is_dir() else Path(PAGE_FILE)  # Not in the Hub's cache.
    page = Path(output).expanduser()
    if page.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"--output takes a file name that ends in .html, not {str(page)!r}.")
    return page


def report(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    trust_remote_code: bool = False,
) -> Path:
    """Write a self-contained HTML page about a quantized model, and return its path.

    `path` is a folder, a Hugging Face name or a `saliq-report.json`. The page goes to `output`, or
    else to `saliq-report.html` in the folder. Nothing but an earlier such page is ever replaced.
    A folder with several results gets a page that compares them.
    """
    from saliq.reporting.gathering import gather  # It needs PyTorch, and drawing does not.

    if not os.fspath(path):
        raise SettingsError("The folder's name is empty.")
    try:
        page = _page_for(Path(path).expanduser(), output)
        if not _is_replaceable(page):
            raise OutputError(
                f"{page} exists, and saliq did not write it. Choose another --output."
            )
        results = results_in(Path(path).expanduser())
        text = render_comparison(results) if results else render(gather(path, trust_remote_code))
        # JSON can hold half of a character.
        content = text.encode(errors="backslashreplace")
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, lambda partial: partial.write_bytes(content))
    except OSError as error:
        raise OutputError(
            f"The page cannot be written: {error.filename}: {error.strerror}. "
            "--output FILE.html puts it elsewhere."
        ) from error
    return page
