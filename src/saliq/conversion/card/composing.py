"""A result's own card, with its source's under it."""

from collections.abc import Iterator, Mapping
from typing import Any

from saliq.checkpoint.hub.resolving import hub_origin
from saliq.conversion.card import markdown, sections
from saliq.conversion.card.front_matter import FrontMatter
from saliq.conversion.card.markdown import code, text
from saliq.conversion.card.source import read_source_card
from saliq.conversion.staging import Staging
from saliq.conversion.writer import Writer
from saliq.core.names import CARD_FILE


def name_original(front: FrontMatter, original: str) -> None:
    front.set("base_model", original)
    front.set("base_model_relation", "quantized")


def _origin(writer: Writer, making: Mapping[str, Any], original: str | None) -> str:
    sentence = f"This is {code(original)}" if original else "This model was"
    if original and original == making.get("repository") and making.get("commit"):
        sentence += f" at commit {code(making['commit'])}"
    sentence += "," * bool(original)
    if not making:
        return f"{sentence} quantized elsewhere, and converted by saliq."
    sentence += f" quantized by saliq {text(making.get('saliq'))}"
    sentence += " with an adapter merged in." if making.get("has_adapter") else "."
    if writer.format.is_float:
        sentence += " Its rounded weights are stored as floats."
    return sentence


def _own_part(
    writer: Writer, making: Mapping[str, Any], original: str | None, staging: Staging
) -> Iterator[str]:
    name = original or writer.packed.location.config.get("model_type") or "A model"
    yield f"# {text(str(name).rpartition('/')[2])}, quantized"
    yield _origin(writer, making, original)
    yield sections.size(writer)
    yield from sections.loading(writer, staging.files, is_part=staging.has_parts)
    if making:
        yield from sections.quality(making["held_out"])
    if writer.losses:
        measured = ["It was measured before it took this format."] if making else []
        yield " ".join([*measured, *map(text, writer.losses)])
    if making:
        yield from sections.settings(making["recipe"], making["calibration"])


def stage_card(staging: Staging, writer: Writer, making: Mapping[str, Any] | None) -> list[str]:
    """Once all else is staged, but for the report or record. Returns what to tell the user."""
    source, format = read_source_card(staging.source_card), writer.format
    front, making = source.front, making or {}
    original = making.get("repository") or source.original
    original = original or hub_origin(writer.packed.location.root)["repository"]
    if original:
        name_original(front, original)
    front.set("tags", [*dict.fromkeys([*front.texts("tags"), "saliq", "quantized", format.name])])
    if format.suffix:  # The Hub would offer that library's lines for loading it.
        front.fields.pop("library_name", None)
    elif format.runner:
        front.set("library_name", format.name)
    elif front.fields.get("library_name") == writer.packed.format.name:
        del front.fields["library_name"]
    parts = [markdown.BEGIN, *_own_part(writer, making, original, staging)]
    if source.body.strip():
        parts += ["## The source's card", "All that follows, scores included, is of the source."]
    card = front.above("\n\n".join([*parts, markdown.END, source.body]).rstrip() + "\n")
    staging.add_text(CARD_FILE, card, like=staging.source_card)
    return source.notes
