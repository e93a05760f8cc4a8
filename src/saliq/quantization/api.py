"""`saliq.quantize`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from saliq.calibration import CalibrationData
from saliq.core.devices import resolve_device
from saliq.core.errors import SettingsError
from saliq.formats.names import FormatName, Target
from saliq.formats.registry import FORMATS, check_names, check_widths
from saliq.quantization import job, series
from saliq.quantization.distributed import ranks
from saliq.quantization.memory.budget import MaxMemory
from saliq.quantization.run import Run
from saliq.recipe.fit import EngineName, Fit
from saliq.recipe.scheme_choice import SchemeChoice
from saliq.recipe.settings import (
    EffortName,
    KvCache,
    Recipe,
    Vision,
    check_effort,
    check_one_width,
    flag,
    rows_to_draw,
)


def _devices(device: str | int | torch.device | None, distributed: bool) -> list[torch.device]:
    if distributed and device in (None, "auto", "all", "cuda"):
        return [ranks.local_device()]
    if device == "all":
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        return gpus or [torch.device("cpu")]
    return [resolve_device(device)]


def _fit(
    memory: str | int | None,
    context: int | None,
    engine: str | None,
    gpu: str | None,
    deciding: Mapping[str, object],
) -> Fit | None:
    """`deciding` are the options that it would choose itself."""
    if memory is None:
        if (context, engine, gpu) != (None, None, None):
            raise SettingsError("--context, --engine and --gpu go with --fit.")
        return None
    if given := next((name for name, value in deciding.items() if value is not None), None):
        raise SettingsError(f"--fit chooses how the model is stored. Leave {flag(given)} out.")
    return Fit.parse(memory, context, engine, gpu)


def _check_recipe(recipe: Recipe, stream_source: bool) -> None:
    if recipe.format is not None:
        check_widths(FORMATS[recipe.format], recipe.widths)
    if stream_source and recipe.needs_fisher_pass:
        raise SettingsError(
            "--stream-source drops each shard once it is used, but --effort best and --target-bits "
            "go through the model several times. Leave one of them out."
        )


def _carry_out(run: Run, devices: list[torch.device], distributed: bool) -> dict[str, Any]:
    if not distributed and len(devices) == 1:
        return job.lead(run)
    with ranks.joined(devices[0]) if distributed else ranks.launched(devices) as world:
        if not world.is_leader:
            return ranks.follow(world, run.device)
        run.world = world
        return job.lead(run)


def quantize(
    model_or_path: str | os.PathLike[str] | PreTrainedModel,
    out: str | os.PathLike[str],
    *,
    scheme: str | Sequence[str] | Mapping[str, str] | None = None,
    fit: str | int | None = None,
    context: int | None = None,
    engine: EngineName | None = None,
    gpu: str | None = None,
    fixed_mix: bool = False,
    kv_cache: KvCache | None = None,
    bits: int | None = None,
    target_bits: float | None = None,
    min_bits: int | None = None,
    head_bits: int | None = None,
    embedding_bits: int | None = None,
    pack_drafts: bool = False,
    group_size: int | None = None,
    symmetric: bool | None = None,
    effort: EffortName = "standard",
    calib: CalibrationData | None = None,
    calib_column: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    samples: int | None = None,
    seq_len: int = Recipe.seq_len,
    seed: int = Recipe.seed,
    skip: str | Sequence[str] = (),
    tensor_parallel: int | None = None,
    format: FormatName | None = None,
    target: Target | None = None,
    vision: Vision = "float",
    rotate: bool = False,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    device: str | int | torch.device | None = None,
    max_memory: MaxMemory = None,
    stream_source: bool = False,
    distributed: bool = False,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    progress: bool = True,
    on_block: Callable[[int, int], object] | None = None,
) -> dict[str, Any]:
    """Write a quantized checkpoint, by default of 4 bits, to the folder `out`. Returns its report.

    The model is a folder, a Hugging Face name or a transformers model, and is never modified.
    An interrupted call goes on where it stopped when it is repeated. The options are those of
    `saliq quantize`; `calib` also takes strings, rows of token ids or conversations, and
    `scheme` a mapping from patterns to names. With several schemes, each result goes to a folder of
    that name in `out`, and the reports are returned under "results", by those names.

    `on_block(index, count)` is called once each block is safely stored, with its index from 0 and
    the number of blocks. An exception from it stops the run, which the same call then resumes.
    The efforts "best" and "max" solve the blocks twice.

    With `distributed`, every process of a torchrun must make this call, and they share the work.
    Rank 0's arguments count, `on_block` among them, and all get the report.

    Raises `SaliqError` for whatever the caller can put right.
    """
    if not os.fspath(out):
        raise SettingsError("The output folder's name is empty.")
    if revision is not None and isinstance(model_or_path, PreTrainedModel):
        raise SettingsError("`revision` is for a model that is given by its Hub name.")
    if on_block is not None and not callable(on_block):
        raise SettingsError(f"`on_block` must be a function, not {on_block!r}.")
    check_effort(effort)
    check_one_width(bits, target_bits)
    check_names(format, target)
    deciding = {
        **{"scheme": scheme, "bits": bits, "target_bits": target_bits, "head_bits": head_bits},
        **{"group_size": group_size, "format": format, "target": target},
        **{"tensor_parallel": tensor_parallel, "embedding_bits": embedding_bits},
        "pack_drafts": pack_drafts or None,
    }
    fitting = _fit(fit, context, engine, gpu, deciding)
    devices = _devices(device, distributed)

    def run_for(choice: SchemeChoice, folder: Path) -> Run:
        recipe = Recipe(
            **choice.settings(bits),
            # Measuring takes a pass of its own, for which a streamed source is not kept.
            fixed_mix=fixed_mix or (stream_source and choice.mix is not None),
            kv_cache=kv_cache,
            target_bits=target_bits,
            min_bits=min_bits,
            head_bits=head_bits,
            embedding_bits=embedding_bits,
            pack_drafts=pack_drafts,
            group_size=group_size,
            symmetric=None if symmetric is None else bool(symmetric),
            effort=effort,
            samples=rows_to_draw(samples, effort),
            seq_len=seq_len,
            seed=seed,
            skip=skip,
            tensor_parallel=tensor_parallel,
            format=format,
            target=target,
            vision=vision,
            rotate=rotate,
        )
        _check_recipe(recipe, stream_source)
        return Run(
            model=model_or_path,
            out=folder,
            recipe=recipe,
            fit=fitting,
            revision=revision,
            adapter=adapter,
            calib=calib,
            calib_column=calib_column,
            template_options=template_options,
            tokenizer=tokenizer,
            device=devices[0],
            max_memory=max_memory,
            stream_source=stream_source,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
            shows_progress=progress,
            on_block=on_block,
        )

    choices, folder = (
        SchemeChoice.parse_each(() if scheme is None else scheme),
        Path(out).expanduser(),
    )
    if len(choices) == 1:
        return _carry_out(run_for(choices[0], folder), devices, distributed)
    if distributed:
        raise SettingsError("Under torchrun, give one --scheme at a time.")
    if isinstance(calib, Iterator):  # Each of them reads it.
        calib = list(calib)
    runs = [run_for(choice, folder / str(choice.usual)) for choice in choices]
    results: dict[str, Any] = {}
    with series.sharing(folder, runs):
        while runs:  # A finished run holds its rows and its skeleton.
            run = runs.pop(0)
            run.progress.note(f"Result {len(results) + 1} of {len(choices)}: {run.out}")
            results[run.out.name] = _carry_out(run, devices, distributed)
    return {"results": results}
