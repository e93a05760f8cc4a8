"""`saliq quantize`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import saliq
from saliq.cli import options
from saliq.cli.readahead import start_reading
from saliq.cli.starting import open_soon
from saliq.cli.summaries import loading_rows, report_rows, show, size_rows
from saliq.core.errors import SettingsError
from saliq.core.names import UNFINISHED_FOLDER
from saliq.recipe.settings import KvCache, Recipe, Vision


def _template_options(pairs: list[str]) -> dict[str, Any]:
    parsed = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise SettingsError(f"--template-option takes KEY=VALUE, not {pair!r}.")
        try:
            parsed[key] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            parsed[key] = value
    return parsed


def _show_result(out: str, report: dict[str, Any]) -> None:
    show([("Result", out), *size_rows(report["size"]), *report_rows(report)])
    show(loading_rows(out, report["recipe"]["format"], report))


def quantize(
    model: Annotated[str, typer.Argument(help="A model's folder or Hugging Face name.")],
    out: Annotated[str, typer.Argument(help="A new or empty folder for the result.")],
    scheme: options.Scheme = None,
    fit: options.FitMemory = None,
    context: options.Context = None,
    engine: options.FitEngine = None,
    gpu: options.Gpu = None,
    fixed_mix: Annotated[
        bool,
        typer.Option("--fixed-mix", help="For GGUF, take llama.cpp's types, and measure none."),
    ] = False,
    kv_cache: Annotated[
        KvCache | None,
        typer.Option(help="Store scales for an FP8 cache, which engines then use."),
    ] = None,
    bits: options.Bits = None,
    target_bits: options.TargetBits = None,
    min_bits: Annotated[
        int | None, typer.Option(help="With --target-bits, the fewest that a layer may get.")
    ] = None,
    head_bits: options.HeadBits = None,
    embedding_bits: options.EmbeddingBits = None,
    pack_drafts: Annotated[
        bool, typer.Option("--pack-drafts", help="Quantize the model's own MTP layers too.")
    ] = False,
    group_size: options.GroupSize = None,
    symmetric: options.Symmetric = None,
    effort: options.Effort = "standard",
    calib: Annotated[
        str | None,
        typer.Option(
            help="Calibration text: a txt, JSON, JSON Lines, CSV or parquet file, a folder, "
            "a Hub data set, or `self` for text that the model writes.",
            show_default="the embedded corpus",
        ),
    ] = None,
    calib_column: Annotated[
        str | None, typer.Option(help="The column of --calib that holds the text.")
    ] = None,
    template_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="For the chat template. May be repeated."),
    ] = None,
    samples: options.Samples = None,
    seq_len: options.SeqLen = Recipe.seq_len,
    seed: Annotated[
        int, typer.Option(help="Chooses the calibration rows, and any rotation.")
    ] = Recipe.seed,
    skip: options.Skip = None,
    tensor_parallel: options.TensorParallel = Recipe.tensor_parallel,
    format: options.Format = None,
    target: options.Engine = None,
    vision: Annotated[
        Vision, typer.Option(help="Pack the vision tower: int4 or int8, and w8a8 for VILA.")
    ] = "float",
    rotate: options.Rotate = False,
    revision: options.Revision = None,
    adapter: options.Adapter = None,
    device: Annotated[
        str, typer.Option(help="auto, cpu, cuda, cuda:N, or all for every GPU.")
    ] = "auto",
    max_memory: options.MaxMemory = None,
    stream_source: options.StreamSource = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what saliq wrote to OUT before.")
    ] = False,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Write MODEL to OUT quantized, by default to 4 bits. Repeat the command to resume it."""
    distributed = os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ
    is_follower = distributed and os.environ["RANK"] != "0"
    open_soon(model, is_quiet=is_follower or as_json)
    # A new run begins by reading the whole source; one that resumes does not.
    if not is_follower and not os.path.lexists(Path(out, UNFINISHED_FOLDER)):
        start_reading(Path(model))
    try:
        report = saliq.quantize(
            model,
            out,
            scheme=scheme,
            fit=fit,
            context=context,
            engine=engine,
            gpu=gpu,
            min_bits=min_bits,
            fixed_mix=fixed_mix,
            kv_cache=kv_cache,
            bits=bits,
            target_bits=target_bits,
            head_bits=head_bits,
            embedding_bits=embedding_bits,
            pack_drafts=pack_drafts,
            group_size=group_size,
            symmetric=symmetric,
            effort=effort,
            calib=calib,
            calib_column=calib_column,
            template_options=_template_options(template_option or []),
            samples=samples,
            seq_len=seq_len,
            seed=seed,
            skip=skip or (),
            tensor_parallel=tensor_parallel,
            format=format,
            target=target,
            vision=vision,
            rotate=rotate,
            revision=revision,
            adapter=adapter,
            device=device,
            max_memory=max_memory,
            stream_source=stream_source,
            distributed=distributed,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
        )
    except KeyboardInterrupt:
        print(
            "Interrupted. The same command goes on from the last finished block.", file=sys.stderr
        )
        raise typer.Exit(130) from None
    if is_follower:
        return
    page = saliq.report(out) if "results" in report else None
    if as_json:
        print(json.dumps(report))
    elif page:
        for name, own in report["results"].items():
            _show_result(str(Path(out, name)), own)
            print()
        show([("Comparison", str(page))])
    else:
        _show_result(out, report)
