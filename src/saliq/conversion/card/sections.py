"""The parts of a card that say how a result was made, how good it is, and how to load it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from saliq.conversion.card.markdown import PLACEHOLDER, block, code, table, text
from saliq.conversion.engines.vllm_rules import engines_for_float
from saliq.conversion.writer import Writer
from saliq.core.files import format_bytes
from saliq.core.names import MODELFILE, PROJECTOR_FILE
from saliq.core.text import counted
from saliq.formats.names import ENGINE_NAMES
from saliq.hf.auto_classes import auto_class
from saliq.recipe.settings import flag


def size(writer: Writer) -> str:
    found = writer.size()
    bits = f"{found['bits_per_weight']:.2f}"
    if not writer.format.is_float:
        layers = counted(found["packed_layers"], "packed layer")
        bits = f"{found['packed_bits_per_weight']:.2f} in {layers}, {bits} overall"
    row = code(writer.format.name), format_bytes(found["bytes"]), bits
    return table(("Format", "Weights", "Bits per weight"), [row])


def quality(held_out: Mapping[str, Any]) -> Iterator[str]:
    if hidden := held_out.get("hidden_states"):
        errors = {text(kind): error for kind, error in hidden["by_kind"].items()}
        rows = ((kind, f"{e:.2%}") for kind, e in (errors | {"**all**": hidden["error"]}).items())
        yield "## Distance from the original"
        yield (
            "The squared error of the last hidden states, as a share of their own squares, on "
            "text that was held out of calibration."
        )
        yield table(("Text", "Error"), rows)
    if held_out["kl"] is None:
        return
    scores = {text(kind): score for kind, score in held_out["by_kind"].items()}
    yield "## Distance from the original"
    yield (
        "KL divergence of the predictions, in nats, and how often both models choose "
        "the same token, on text that was held out of calibration."
    )
    yield table(
        ("Text", "KL", "Same token", "Tokens"),
        (
            (kind, f"{score['kl']:.4g}", f"{score['top1']:.1%}", f"{score['tokens']:,}")
            for kind, score in (scores | {"**all**": held_out}).items()
        ),
    )


def settings(recipe: Mapping[str, Any], calibration: Mapping[str, Any]) -> Iterator[str]:
    unused = {"format", *(() if calibration["tokens"] else ("samples", "seq_len"))}
    if recipe.get("target_bits") is not None:
        unused.add("bits")
    rows = []
    for name, value in recipe.items():
        if name in unused or value is None or value is False or value == []:
            continue
        shown = "yes" if value is True else None
        values = value if isinstance(value, list) else [value]
        rows.append((code(flag(name)), shown or ", ".join(map(code, values))))
    if calibration["tokens"]:
        origin = f", from {text(calibration['origin'])}" if calibration.get("origin") else ""
        rows.append(("Calibration", f"{calibration['tokens']:,} tokens{origin}"))
    yield "## Settings"
    yield table(("Setting", "Value"), rows)


def _in_transformers(writer: Writer) -> str:
    model, format = writer.layer_map.model, writer.format
    loader = "AutoModelForCausalLM" if model is None else auto_class(model.config).__name__
    is_own = model is not None and type(model).__module__.startswith("transformers.")
    trust = "" if is_own else ", trust_remote_code=True"
    return (
        f"# {' '.join(['pip install transformers accelerate', *format.transformers.packages])}\n"
        f"from transformers import {loader}\n\n"
        f'model = {loader}.from_pretrained("{PLACEHOLDER}", device_map="auto"{trust})'
    )


def loading(writer: Writer, files: Collection[str], is_part: bool) -> Iterator[str]:
    """The other engines know nothing of a whole of which the weights are only a part."""
    format = writer.format
    yield "## Loading"
    if format.runner:
        own = (name for name in files if name.endswith(str(format.suffix)))
        file = min((name for name in own if name != PROJECTOR_FILE), default=".")
        projector = f" --mmproj {PROJECTOR_FILE}" if writer.has_projector else ""
        lines = [f"{format.runner[1]} {file}{projector}"]
        for name in files:
            if name.rpartition("/")[2] == MODELFILE:
                lines.append(f"ollama create my-model -f {name} && ollama run my-model")
        yield "In this model's folder:"
        yield block("sh", "\n".join(lines))
        return
    verdicts = writer.verdicts() or {}
    if format.is_float:
        config = getattr(writer.layer_map.model, "config", None)
        verdicts = {engine: {"loads": True} for engine in engines_for_float(config)}
    for engine, verdict in {} if is_part else verdicts.items():
        if not verdict["loads"]:
            yield f"It does not load in {ENGINE_NAMES[engine]}. {text(verdict['problem'])}"
        elif engine == "vllm":
            yield block("sh", f"vllm serve {PLACEHOLDER}")
        else:
            yield block("python", _in_transformers(writer))
    if not format.is_float:
        yield block("python", f'import saliq\n\nmodel = saliq.load("{PLACEHOLDER}")')
