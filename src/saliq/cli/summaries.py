"""What commands say of a result, as a few aligned lines: its size, its quality, how to load it."""

import shlex
import statistics
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from saliq.core.errors import ModelError
from saliq.core.files import format_bytes
from saliq.core.names import CONFIG_FILE, PROJECTOR_FILE
from saliq.core.text import printable
from saliq.formats.names import ENGINE_NAMES
from saliq.recipe.efforts import stored_effort

Row = tuple[str, str]


def show(rows: Iterable[Row]) -> None:
    for label, text in rows:
        print(printable(f"{label:<14}{text}"))


def size_rows(size: Mapping[str, Any]) -> Iterator[Row]:
    yield (
        "Size",
        f"{format_bytes(size['bytes'])}; {size['packed_bits_per_weight']:.2f} bits per weight in "
        f"{size['packed_layers']} packed layers, {size['bits_per_weight']:.2f} overall",
    )


def vision_rows(vision: Mapping[str, Any] | None) -> Iterator[Row]:
    if vision is None:
        return
    tower = f"{vision['tower']}, {vision['weights']}, {format_bytes(vision['tower_bytes'])}"
    yield "Vision", f"{tower}; projector {vision['projector']}"
    if "feature_error" in vision:
        error = f"{vision['feature_error']:.1%}"
        yield "", f"smoothed on {vision['smoothed_on']}; its features are off by {error}"


def report_rows(report: Mapping[str, Any]) -> Iterator[Row]:
    yield from vision_rows(report.get("vision"))
    ratios = [row["error"] / row["rtn_error"] for row in report["layers"] if row["rtn_error"]]
    if ratios and stored_effort(report["recipe"]["effort"]).is_calibrated:
        median = statistics.median(ratios)
        yield (
            "Layer error",
            f"{median:.2f} of plain rounding's (median), {max(ratios):.2f} at worst",
        )
    held_out = report["held_out"]
    if hidden := held_out.get("hidden_states"):
        yield "Output error", f"{hidden['error']:.2%} of the last hidden states' energy, held out"
        yield "", ", ".join(f"{kind} {error:.2%}" for kind, error in hidden["by_kind"].items())
    if held_out["kl"] is not None:
        yield (
            "Held-out KL",
            f"{held_out['kl']:.4f} on {held_out['tokens']} tokens; "
            f"top-1 agreement {held_out['top1']:.1%}",
        )
        yield "", ", ".join(f"{kind} {row['kl']:.4f}" for kind, row in held_out["by_kind"].items())


def _config_in(folder: Path) -> Any:
    """`None` if only the model's own code can read it."""
    from saliq.hf.config import read_config

    try:
        return read_config(folder)
    except ModelError:
        return None


def _transformers_rows(folder: Path, packages: tuple[str, ...]) -> Iterator[Row]:
    from saliq.hf.auto_classes import auto_class

    loader, trust = "AutoModelForCausalLM", ", trust_remote_code=True"
    with suppress(ModelError):
        if (config := _config_in(folder)) is not None:
            loader, trust = auto_class(config).__name__, ""
    yield "transformers", " ".join(["pip install transformers accelerate", *packages])
    yield "", f"{loader}.from_pretrained({str(folder)!r}, device_map='auto'{trust})"


def loading_rows(out: str, format_name: str, account: Mapping[str, Any]) -> Iterator[Row]:
    """`account` is the result's report or conversion record."""
    from saliq.conversion.engines.vllm_rules import engines_for_float
    from saliq.formats.registry import FORMATS

    result, format = Path(out).expanduser(), FORMATS[format_name]
    if format.runner:
        program, command = format.runner
        is_within = format.suffix and result.is_dir()
        file = next(result.rglob(f"model*{format.suffix}")) if is_within else result
        projector = result / PROJECTOR_FILE
        words = [file, "--mmproj", projector] if projector.is_file() else [file]
        yield program, f"{command} {shlex.join(map(str, words))}"
        return
    # Of a VILA checkpoint, the others know only the language model.
    folder = result / "llm" if (result / "llm" / CONFIG_FILE).is_file() else result
    engines = account.get("engines") or {}
    if format.is_float:
        engines = {engine: {"loads": True} for engine in engines_for_float(_config_in(folder))}
    else:
        of_model = "" if result.is_dir() else ", model=ORIGINAL"
        yield "saliq", f"saliq.load({str(result)!r}{of_model})"
    for engine, verdict in engines.items():
        if not verdict["loads"]:
            yield ENGINE_NAMES[engine], f"stops with an error. {verdict['problem']}"
        elif engine == "vllm":
            yield "vLLM", "pip install vllm"
            yield "", f"vllm serve {shlex.quote(str(folder))}"
        else:
            yield from _transformers_rows(folder, format.transformers.packages)
