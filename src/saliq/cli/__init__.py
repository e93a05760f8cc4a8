"""The `saliq` program. Commands import PyTorch only when they run, so that help is instant."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from saliq.cli import (
    bench,
    chat,
    convert,
    evaluate,
    generate,
    inspect,
    push,
    quantize,
    report,
    serve,
)
from saliq.core.errors import SaliqError
from saliq.core.text import printable
from saliq.core.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("quantize")(quantize.quantize)
app.command("generate")(generate.generate)
app.command("chat")(chat.chat)
app.command("serve")(serve.serve)
app.command("eval")(evaluate.evaluate)
app.command("report")(report.report)
app.command("bench")(bench.bench)
app.command("inspect")(inspect.inspect)
app.command("convert")(convert.convert)
app.command("push")(push.push)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"saliq {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantize language models to 4 bits with AWQ, and run them."""


def _set_library_defaults() -> None:
    # Huge pages spare large tensors most of their page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("saliq").addHandler(logging.StreamHandler())


def main() -> None:
    # On Windows a pipe has a regional encoding, which lacks most characters of a path.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")
    _set_library_defaults()
    try:
        app(prog_name="saliq")
    except SaliqError as error:
        sys.exit(f"Error: {printable(str(error))}")
