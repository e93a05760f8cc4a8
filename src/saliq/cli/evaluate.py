"""`saliq eval`: score a quantized model against its original, or on tasks."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from saliq.cli.options import Device, Json, TrustRemoteCode
from saliq.cli.starting import open_soon
from saliq.core.errors import SettingsError
from saliq.core.files import format_bytes
from saliq.core.text import counted, printable

if TYPE_CHECKING:
    from saliq.evaluation import Evaluation, TaskScores

SCHEMA_VERSION = 1
_TOO_FAR = 3  # Other errors exit with 1, and mistakes in usage with 2.
_ROW = "{:<14}{:>8}{:>12}{:>12}{:>10}{:>8}"


def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL...",
            help="The quantized model's folder or Hugging Face name. Several are ranked.",
        ),
    ],
    against: Annotated[
        str | None, typer.Option(help="The original's folder or Hugging Face name.")
    ] = None,
    tasks: Annotated[
        str | None,
        typer.Option(help="wikitext, lm-eval's task names or its task files, with commas between."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(help="A text file. Default: embedded held-out documents.")
    ] = None,
    windows: Annotated[int, typer.Option(help="The most windows to score.")] = 12,
    length: Annotated[int, typer.Option(help="Tokens in a window.")] = 1024,
    batch_size: Annotated[int, typer.Option(help="For lm-eval's tasks.")] = 1,
    num_fewshot: Annotated[
        int | None, typer.Option(help="Examples in each prompt.", show_default="the task's own")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="The most questions of each task.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(help=f"Exit with status {_TOO_FAR} if the KL is above this.")
    ] = None,
    stream: Annotated[
        bool | None,
        typer.Option(
            help="Read the original a block at a time.", show_default="if the two do not fit"
        ),
    ] = None,
    device: Device = "auto",
    dtype: Annotated[
        str, typer.Option(help="float16, bfloat16, float32, or auto: float32 if it fits.")
    ] = "auto",
    as_json: Json = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Compare a model with its original (perplexity, KL, top-1), or score it on tasks."""
    if against is None and tasks is None:
        raise SettingsError("Give --against ORIGINAL, --tasks NAMES, or both.")
    if max_kl is not None and (against is None or not 0 <= max_kl < math.inf):
        raise SettingsError("--max-kl takes a number from 0 up, and needs --against ORIGINAL.")
    open_soon(*models, against, is_quiet=as_json)
    from saliq import evaluation

    common: dict[str, Any] = {
        "text": text,
        "device": device,
        "dtype": dtype,
        "trust_remote_code": trust_remote_code,
    }
    head = {"schema_version": SCHEMA_VERSION}
    results: list[dict[str, Any]] = [
        {"model": model, "against": against, "text": text and str(text)} for model in models
    ]
    tables: list[str] = []
    with redirect_stdout(sys.stderr):  # lm-eval prints as it works.
        for result in results if tasks is not None else ():
            scores = evaluation.run_tasks(
                result["model"],
                str(tasks),
                batch_size=batch_size,
                num_fewshot=num_fewshot,
                limit=limit,
                **common,
            )
            result["tasks"] = asdict(scores)
            tables += [f"{result['model']}:"] if len(models) > 1 else []
            tables += _task_tables(scores, "your text" if text else "WikiText-2")
        if against is not None:
            compared = evaluation.evaluate_each(
                models, against, windows=windows, length=length, stream=stream, **common
            )
            for result, own in zip(results, compared, strict=True):
                result |= asdict(own)
                result |= {} if max_kl is None else {"max_kl": max_kl, "passed": own.kl <= max_kl}
            source = "your text" if text else "embedded held-out documents (model-written)"
            table = _ranking(models, compared) if len(models) > 1 else _table(compared[0])
            tables += [_heading(compared[0], source), table]
    whole = head | ({"results": results} if len(models) > 1 else results[0])
    print(json.dumps(whole) if as_json else printable("\n\n".join(tables)))
    if failed := [result for result in results if not result.get("passed", True)]:
        for result in failed:
            of = f" of {result['model']}" if len(models) > 1 else ""
            message = f"The KL{of}, {result['kl']:.4g}, is above --max-kl {max_kl:g}."
            print(printable(message), file=sys.stderr)
        raise typer.Exit(_TOO_FAR)


def _task_tables(scores: "TaskScores", source: str) -> Iterator[str]:
    from saliq.evaluation.harness import results_table

    if found := scores.wikitext:
        yield (
            f"Perplexity on {source}: {found.perplexity:.4f}, "
            f"over {counted(found.windows, 'window')} of {found.length:,} tokens."
        )
    if scores.harness:
        yield results_table(scores.harness).rstrip()


def _heading(result: "Evaluation", source: str) -> str:
    return (
        f"Scored on {source}: {counted(result.windows, 'window')} of up to "
        f"{result.length:,} tokens, {result.dtype} on {result.device}."
    )


def _ranking(models: list[str], results: list["Evaluation"]) -> str:
    """The closest to the original comes first."""
    row = f"{{:<{max(map(len, ['Model', *models]))}}}{{:>12}}{{:>12}}{{:>10}}{{:>8}}"
    lines = [row.format("Model", "Size", "Perplexity", "KL, nats", "Top-1")]
    for model, own in sorted(zip(models, results, strict=True), key=lambda pair: pair[1].kl):
        cells = f"{own.perplexity:.3f}", f"{own.kl:.4f}", f"{own.top1:.1%}"
        lines.append(row.format(model, format_bytes(own.bytes), *cells))
    lines += ["", f"The original's perplexity is {results[0].original_perplexity:.3f}."]
    return "\n".join(lines)


def _table(result: "Evaluation") -> str:
    lines = [_ROW.format("Text", "Tokens", "Perplexity", "Original's", "KL, nats", "Top-1")]
    for kind, score in {**result.by_kind, "all": result}.items():
        perplexities = (f"{value:.3f}" for value in (score.perplexity, score.original_perplexity))
        cells = (f"{score.tokens:,}", *perplexities, f"{score.kl:.4f}", f"{score.top1:.1%}")
        lines.append(_ROW.format(kind, *cells))
    return "\n".join(lines)
