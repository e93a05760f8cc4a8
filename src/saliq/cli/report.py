"""`saliq report`."""

from pathlib import Path
from typing import Annotated

import typer

from saliq.cli.options import TrustRemoteCode
from saliq.cli.starting import open_soon
from saliq.core.names import PAGE_FILE
from saliq.core.text import printable


def report(
    out: Annotated[
        str, typer.Argument(help="A quantized model's folder, Hugging Face name or JSON report.")
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The page to write.", show_default=f"OUT/{PAGE_FILE}"),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Write one HTML page on how good a result is, how large, and where it will load."""
    open_soon(out)
    from saliq import reporting

    print(printable(str(reporting.report(out, output, trust_remote_code=trust_remote_code))))
