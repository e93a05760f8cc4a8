"""`saliq bench`: how fast a model reads and writes on this machine."""

import gc
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from saliq.cli.bench_kernels import bench_kernels
from saliq.cli.options import Device, Json, TrustRemoteCode
from saliq.cli.replying import Dtype, TopP, remark
from saliq.cli.starting import open_soon
from saliq.cli.summaries import Row, show

if TYPE_CHECKING:
    from saliq.evaluation.timing import Speed

SCHEMA_VERSION = 1


def bench(
    model: Annotated[
        str | None, typer.Argument(help="A folder or Hugging Face name, quantized or not.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="The 16-bit original, to measure beside it.")
    ] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens to read.")] = 128,
    new_tokens: Annotated[int, typer.Option(min=2, help="Tokens to write.")] = 128,
    batch: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Sequences at once. May be repeated.", show_default="1"),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="CPU threads. Default: PyTorch's.")
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: Json = False,
    trust_remote_code: TrustRemoteCode = False,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0,
    top_p: TopP = None,
    kernels: Annotated[
        bool,
        typer.Option("--kernels", help="Check and time this machine's kernels, with no model."),
    ] = False,
) -> None:
    """Measure prefill and decoding speed and memory, and show the kernels that were chosen."""
    if kernels == (model is not None) or (kernels and against is not None):
        raise typer.BadParameter("Give either a model or --kernels.")
    if model is None:
        bench_kernels(device, dtype, threads, as_json)
        return
    open_soon(model, against, is_quiet=as_json)
    import torch

    from saliq.core.devices import resolve_device
    from saliq.engine.sampling import SamplingParams
    from saliq.evaluation.timing import Workload, measure
    from saliq.runtime.dtypes import parse_dtype
    from saliq.runtime.loading import SavedModel

    batches = list(dict.fromkeys(batch or [1]))
    sampling = SamplingParams(temperature=temperature, top_p=top_p)
    workload = Workload(prompt_tokens, new_tokens, batches, repeats, sampling)
    chosen_dtype, chosen_device = parse_dtype(dtype), resolve_device(device)
    names = [model] if against is None else [model, against]
    saved = [SavedModel(name, trust_remote_code) for name in names]
    for one in saved:
        one.require_language_model()
        workload.check(one.config)
    if threads is not None:
        torch.set_num_threads(threads)
    speeds = []
    for one in saved:
        remark(f"Measuring {one.name}.")
        speeds.append(measure(one.load_folder(chosen_dtype, chosen_device), workload))
        gc.collect()
    is_gpu = chosen_device.type == "cuda"
    hardware = torch.cuda.get_device_name(chosen_device) if is_gpu else "CPU"
    threads = torch.get_num_threads()
    if as_json:
        models = [{"model": name} | asdict(one) for name, one in zip(names, speeds, strict=True)]
        head = {"schema_version": SCHEMA_VERSION, "device": hardware, "threads": threads}
        sizes = {name: one for name, one in asdict(workload).items() if name != "sampling"}
        rest = {"settings": sampling.generation_settings(), "models": models}
        print(json.dumps(head | sizes | rest))
        return
    place = hardware if is_gpu else f"CPU, {threads} thread{'s' * (threads > 1)}"
    show([("Device", place), ("Tokens", f"{prompt_tokens:,} in, {new_tokens:,} out")])
    for name, speed in zip(names, speeds, strict=True):
        print()
        show([("Model", f"{name} ({speed.dtype})"), *rows(speed)])
    if against is not None:
        print()
        show(_ratios(*speeds))


def rows(speed: "Speed") -> Iterator[Row]:
    yield "Path", speed.path
    yield (
        "Memory",
        f"{speed.weight_bytes / 1e6:,.0f} MB of weights, {speed.memory_bytes / 1e6:,.0f} MB in all",
    )
    yield "First token", f"{speed.first_token_seconds:.2f} s after loading"
    for one in speed.rates:
        yield "Sequences", str(one.batch)
        yield "  Prefill", f"{one.prefill:,.1f} tokens/s ({', '.join(one.prefill_kernels)})"
        yield "  Decode", f"{one.decode:,.1f} tokens/s ({', '.join(one.decode_kernels)})"
        yield "  Overall", f"{one.overall:,.1f} tokens/s written, with the prefill's time"


def _ratios(ours: "Speed", theirs: "Speed") -> Iterator[Row]:
    for one, other in zip(ours.rates, theirs.rates, strict=True):
        prefill, decode = one.prefill / other.prefill, one.decode / other.decode
        yield "Speed-up", f"batch of {one.batch}: prefill {prefill:.2f}x, decode {decode:.2f}x"
