"""`saliq inspect`."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from saliq.cli import options
from saliq.cli.convert import WeightsOf
from saliq.cli.starting import open_soon
from saliq.cli.summaries import Row, report_rows, show, size_rows
from saliq.core.files import format_bytes
from saliq.core.text import counted
from saliq.formats.names import ENGINE_NAMES
from saliq.recipe.efforts import stored_effort
from saliq.recipe.fit import Fit
from saliq.recipe.scheme_choice import SchemeChoice
from saliq.recipe.settings import Recipe, rows_to_draw

_NAMES_SHOWN = 6
_CHOICE = "{:>10}{:>12}{:>8}   {}"


def _settings(values: Mapping[str, Any]) -> str:
    """Those that are set. A switch shows as its name."""
    shown = []
    for name, value in values.items():
        if value is True:
            shown.append(name.replace("_", " "))
        elif value is not False and value not in (None, []):
            words = " and ".join(map(str, value)) if isinstance(value, list) else value
            shown.append(f"{name.replace('_', ' ')} {words}")
    return ", ".join(shown)


def _schemes(found: Mapping[str, Any], word: str) -> str | None:
    """`None` where bits and a group size say it all."""
    shares = (f"{counted(n, 'layer')} {word} {name}" for name, n in found["schemes"].items())
    return None if found["is_plain"] else ", ".join(shares)


def _recipe_row(recipe: Mapping[str, Any]) -> Row:
    """Plain rounding draws no rows."""
    is_calibrated = stored_effort(recipe.get("effort")).is_calibrated or recipe.get("target_bits")
    idle = set() if is_calibrated else {"samples", "seq_len"}
    if recipe.get("vision") == "float":
        idle.add("vision")
    if "=" not in (recipe.get("scheme") or "="):
        idle |= {"bits", "group_size", "symmetric"}
    return "Recipe", _settings({name: value for name, value in recipe.items() if name not in idle})


def _float_rows(names: list[str]) -> Iterator[Row]:
    if names:
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        yield "Float layers", ", ".join(map(str, names[:_NAMES_SHOWN])) + more


def _vision_rows(found: Mapping[str, Any]) -> Iterator[Row]:
    if vision := found.get("vision"):
        yield "Vision", _settings(vision | {"tower_bytes": format_bytes(vision["tower_bytes"])})


def _memory_rows(found: Mapping[str, Any]) -> Iterator[Row]:
    def sizes(on_device: int, on_host: int) -> str:
        if found["device"] == "cpu":
            return format_bytes(on_host)
        return (
            f"{format_bytes(on_device)} on {found['device']}, {format_bytes(on_host)} on the host"
        )

    least = found["smallest_budget"]
    yield "Memory", f"about {sizes(found['memory_bytes'], found['host_memory_bytes'])} at the peak"
    yield "", f"--max-memory can go down to {sizes(least['device'], least['host'])}"


def _choice_rows(choices: Mapping[str, Any]) -> Iterator[Row]:
    if "refusal" in choices:
        yield "Choices", f"none for {choices['engine']}. {choices['refusal']}"
        return
    cache = f"{choices['context']:,} tokens ({format_bytes(choices['cache_bytes'])})"
    yield "Choices", f"for {choices['engine']}, with a KV cache of {cache}:"
    yield "", _CHOICE.format("Files", "Memory", "Error", "Options")
    for rung in choices["rungs"]:
        sizes = map(format_bytes, (rung["file_bytes"], rung["needed_bytes"]))
        yield "", _CHOICE.format(*sizes, f"{rung['error']:.2g}", rung["flags"])
    yield "", "Memory and error are estimates. 4 bits in groups of 128 have the error 1."
    if choices["chosen"]:
        yield "Fit", choices["chosen"]


def _source_rows(found: Mapping[str, Any]) -> Iterator[Row]:
    yield (
        "Model",
        f"{found['architecture']}: {found['parameters']:,} parameters, {found['blocks']} blocks, "
        f"{format_bytes(found['bytes'])}",
    )
    integers = f"{found['bits']} bits, group size {found['group_size']}"
    yield "Plan", _schemes(found, "to") or f"{found['packed_layers']} layers to {integers}"
    for layout in found["layouts"]:
        yield "Scale groups", f"in {layout['blocks']} of the blocks:"
        for group in layout["groups"]:
            yield (
                "",
                f"{group['scaled_through'] or '(not scaled)'} -> {', '.join(group['linears'])}",
            )
    yield from _float_rows(list(found["float_layers"]))
    yield from _vision_rows(found)
    yield from _memory_rows(found)
    yield (
        "Disk",
        f"{format_bytes(found['disk_bytes'])} while running; "
        f"the result is {format_bytes(found['output_bytes'])}",
    )
    yield from (("Note", note) for note in found["notes"])
    yield from _choice_rows(found["choices"])


def _engine_rows(engines: Mapping[str, Any]) -> Iterator[Row]:
    for engine, verdict in engines.items():
        yield ENGINE_NAMES[engine], "should load it" if verdict["loads"] else "WOULD FAIL"
        for finding in verdict["findings"]:
            yield "  problem" if finding["fatal"] else "  note", finding["problem"]
            if finding["fix"]:
                yield "    fix", finding["fix"]


def _format_rows(found: Mapping[str, Any]) -> Iterator[Row]:
    if found["engines"] is not None and not found["is_plain"]:
        yield "Format", f"{found['format']}: {_schemes(found, 'in')}"
    elif found["engines"] is not None:
        grid = "symmetric" if found["symmetric"] else "with zero points"
        if found["symmetric_experts"]:
            grid = "with zero points but in the experts"
        yield (
            "Format",
            f"{found['format']}: {found['bits']} bits, group size {found['group_size']}, {grid}",
        )
        if len(widths := found["widths"]) > 1:
            shares = (f"{counted(count, 'layer')} of {bits} bits" for bits, count in widths.items())
            yield "Widths", ", ".join(shares)
    elif found["format"]:
        yield "Format", found["format"]
    elif isinstance(entry := found["quantization_config"], dict):
        yield "Format", _settings({k: v for k, v in entry.items() if isinstance(v, str | int)})


def _quantized_rows(found: Mapping[str, Any]) -> Iterator[Row]:
    files = counted(found.get("shards", 1), "file")
    yield "Model", f"{found['model_type']}, quantized, in {files}"
    yield from _format_rows(found)
    if found.get("reordered"):
        yield "", "with reordered inputs (act-order)"
    if found.get("dialect") and found["dialect"].lower() != found["format"]:
        yield "", f"as {found['dialect']} declares it"
    if found["size"]:
        yield from size_rows(found["size"])
    yield from _float_rows(found.get("float_layers", []))
    yield from _vision_rows(found)
    if report := found["report"]:
        calibration = report["calibration"]
        yield _recipe_row(report["recipe"])
        if calibration["tokens"]:
            yield "Calibration", f"{calibration['tokens']} tokens from {calibration['origin']}"
        yield from report_rows(report)
        yield from (("Warning", warning) for warning in report["warnings"])
    if conversion := found["conversion"]:
        yield "Converted", f"from {conversion.get('source_format')}"
        yield from (("Loss", loss) for loss in conversion["losses"])
    if found["engines"] is None:
        yield "Not checked", found["unchecked"]
    else:
        yield from _engine_rows(found["engines"])


def _unfinished_rows(found: Mapping[str, Any]) -> Iterator[Row]:
    done = counted(found["finished_blocks"], "block")
    yield "Unfinished", f"{done} done. Repeat its command to go on."
    yield _recipe_row(found["recipe"])


_ROWS = {"source": _source_rows, "quantized": _quantized_rows, "unfinished": _unfinished_rows}


def inspect(
    path: Annotated[
        str, typer.Argument(help="A model, a result, a .pt file, or a Hugging Face name.")
    ],
    bits: options.Bits = None,
    head_bits: options.HeadBits = None,
    embedding_bits: options.EmbeddingBits = None,
    group_size: options.GroupSize = None,
    effort: options.Effort = "standard",
    samples: options.Samples = None,
    seq_len: options.SeqLen = Recipe.seq_len,
    skip: options.Skip = None,
    tensor_parallel: options.TensorParallel = None,
    adapter: options.Adapter = None,
    model: WeightsOf = None,
    device: options.Device = "auto",
    max_memory: options.MaxMemory = None,
    stream_source: options.StreamSource = False,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
    rotate: options.Rotate = False,
    format: options.Format = None,
    target: options.Engine = None,
    symmetric: options.Symmetric = None,
    revision: options.Revision = None,
    scheme: options.Scheme = None,
    fit: options.FitMemory = None,
    context: options.Context = None,
    engine: options.FitEngine = None,
    gpu: options.Gpu = None,
) -> None:
    """Show a source's plan, memory and disk needs, or what is in a result and who can load it."""
    fitting = Fit.parse(fit, context, engine, gpu)
    open_soon(path, is_quiet=as_json)
    from saliq.quantization import inspection

    recipe = Recipe(
        **SchemeChoice.parse(scheme or ()).settings(bits),
        head_bits=head_bits,
        embedding_bits=embedding_bits,
        group_size=group_size,
        effort=effort,
        samples=rows_to_draw(samples, effort),
        seq_len=seq_len,
        skip=skip or (),
        tensor_parallel=tensor_parallel,
        rotate=rotate,
        format=format,
        target=target,
        symmetric=symmetric,
    )
    found = inspection.inspect(
        path,
        recipe,
        trust_remote_code,
        adapter,
        model,
        device=device,
        max_memory=max_memory,
        stream_source=stream_source,
        revision=revision,
        fit=fitting,
    )
    if as_json:
        print(json.dumps(found))
    else:
        show(_ROWS[found["kind"]](found))
