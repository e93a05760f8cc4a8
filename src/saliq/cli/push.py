"""`saliq push`."""

import json
import sys
from typing import Annotated

import typer

import saliq
from saliq.cli import options
from saliq.cli.starting import open_soon
from saliq.cli.summaries import show


def push(
    out: Annotated[str, typer.Argument(help="A folder that quantize or convert wrote.")],
    repo: Annotated[str, typer.Argument(help="Its name on the Hugging Face Hub: OWNER/NAME.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone see it.")] = False,
    base_model: Annotated[
        str | None, typer.Option(help="The original's name on the Hub, for the card.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace another model in REPO.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the files, and send nothing.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Upload the result in OUT to the Hugging Face Hub, as a private repository."""
    open_soon(out, is_quiet=as_json)
    try:
        summary = saliq.push(
            out, repo, public=public, base_model=base_model, overwrite=overwrite, dry_run=dry_run
        )
    except KeyboardInterrupt:
        print("Interrupted. The same command sends what has not arrived.", file=sys.stderr)
        raise typer.Exit(130) from None
    if as_json:
        print(json.dumps(summary))
    elif not dry_run:
        show([("Removed", name) for name in summary["removed"]])
        show([("Public" if public else "Private", summary["url"])])
