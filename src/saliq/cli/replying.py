"""What the commands that write replies share."""

import io
import os
import sys
from typing import Annotated, Literal

import typer

from saliq.core.text import printable

_EXIT_CLOSED_PIPE = 141  # What a shell reports for SIGPIPE.

Model = Annotated[str, typer.Argument(help="A folder or Hugging Face name, quantized or not.")]
Dtype = Annotated[str, typer.Option(help="auto, float16, bfloat16 or float32.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Temperature = Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's.")]
TopP = Annotated[
    float | None, typer.Option(help="Sample from this much probability. Default: the model's.")
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
MaxContext = Annotated[
    int | None, typer.Option(help="Most tokens in a prompt and its reply. Default: the model's.")
]
Draft = Annotated[
    str,
    typer.Option(
        metavar="MODEL",
        help="What guesses tokens ahead: lookup in the conversation, mtp for the model's own "
        "layer, a small model, or none.",
    ),
]
KvCache = Annotated[
    Literal["auto", "fp8"], typer.Option(help="fp8 halves the memory of keys and values.")
]


def show(text: str) -> None:
    """Write a model's text at once, and as text. Ends the program if the reader has gone."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "replace":
        sys.stdout.reconfigure(errors="replace")
    try:
        print(printable(text.replace("\r", "")), end="", flush=True)
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise typer.Exit(_EXIT_CLOSED_PIPE) from None


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
