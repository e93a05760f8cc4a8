"""`saliq convert`."""

import json
import sys
from typing import Annotated, Literal

import typer

import saliq
from saliq.cli import options
from saliq.cli.starting import open_soon
from saliq.cli.summaries import loading_rows, show, size_rows
from saliq.formats.names import FormatName

WeightsOf = Annotated[
    str | None,
    typer.Option(help="For a file of weights: the folder or Hugging Face name of its model."),
]


def convert(
    src: Annotated[
        str, typer.Argument(help="A quantized model's folder or Hugging Face name, or a .pt file.")
    ],
    dst: Annotated[str, typer.Argument(help="A new or empty folder, or a .gguf or .pt file.")],
    format: Annotated[
        FormatName | None,
        typer.Option(help="What to write.", show_default="awq at 4 bits, else compressed-tensors"),
    ] = None,
    target: options.Engine = None,
    model: WeightsOf = None,
    dtype: Annotated[
        Literal["float16", "bfloat16", "float32"] | None,
        typer.Option(help="The type of dense weights.", show_default="the model's own"),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an earlier conversion at DST.")
    ] = False,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Write the quantized checkpoint SRC to DST in another format, without calibrating again."""
    open_soon(src, is_quiet=as_json)
    try:
        summary = saliq.convert(
            src,
            dst,
            format,
            target=target,
            model=model,
            dtype=dtype,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
        )
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command to start again.", file=sys.stderr)
        raise typer.Exit(130) from None
    if as_json:
        print(json.dumps(summary))
        return
    kept = "with the loss that is stated above" if summary["losses"] else "lossless"
    show(
        [("Result", dst), ("Format", f"{summary['source_format']} to {summary['format']}, {kept}")]
    )
    show([*size_rows(summary["size"]), *(("Note", note) for note in summary["notes"])])
    show(loading_rows(dst, summary["format"], summary))
