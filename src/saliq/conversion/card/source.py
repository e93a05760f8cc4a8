"""What a result's card takes over from its source's."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from saliq.calibration import read_text
from saliq.checkpoint.side_files.local_paths import HUB_NAME, is_rooted
from saliq.conversion.card import markdown
from saliq.conversion.card.front_matter import FrontMatter, UnreadableError
from saliq.core.errors import SaliqError

# The Hub would show these as the result's own scores, ancestry and making.
_OF_THE_SOURCE = (
    *("model-index", "metrics", "eval_results", "co2_eq_emissions"),
    *("base_model", "base_model_relation", "new_version", "quantized_by"),
)
_TAG_OF_ITS_FILES = re.compile(
    r"onnx|openvino|coreml|mlx|transformers\.js|safetensors|gguf|llama\.cpp|ollama|dense|"
    r"compressed-tensors|(llm-)?awq(-.*)?|gptq|(mx|nv)?(fp|int)[48]|\d+-?bit|base_model:.*",
    re.IGNORECASE,
)
_REST = r"""[^\s()\[\]<>"'`,;|]*"""
_IN_A_HOME = (
    rf"(?:(?<![\w./-])|(?<=file://))/(?:home|Users|root)/{_REST}"
    rf"|\b[A-Za-z]:[\\/]+Users[\\/](?:[\w.-]+(?: [\w.-]+){{1,2}}[\\/])?{_REST}"
)
_IN_ITS_PLACE = "LOCAL_PATH"


@dataclass
class SourceCard:
    front: FrontMatter = field(default_factory=FrontMatter)
    body: str = ""
    original: str | None = None  # if the source says that it is a quantized form of that model
    notes: list[str] = field(default_factory=list)


def _without_paths(body: str, paths: set[str]) -> str:
    """Trainers repeat those of the front matter, also as links into the Hub."""
    for path in map(re.escape, sorted(paths, key=lambda path: (-len(path), path))):
        body = re.sub(rf"\[{path}\]\([^)\n]*\)|(?<![\w./-]){path}{_REST}", _IN_ITS_PLACE, body)
    return re.sub(_IN_A_HOME, _IN_ITS_PLACE, body)


def _searched_keys(front: FrontMatter) -> list[str]:
    return [key for key in front.fields if not key.startswith("license")]


def _paths_in(front: FrontMatter) -> set[str]:
    named = front.texts("base_model", "datasets")
    relative = {name for name in named if re.match(r"\./\w|[\w-]+/\S+/", name)}
    return relative | set(filter(is_rooted, front.texts(*_searched_keys(front))))


def cleaned_card(file: Path) -> str | None:
    """A translation, or the card of a model's part, without its local paths if it has any."""
    with suppress(SaliqError):
        card, paths = read_text(file), set()
        with suppress(UnreadableError):
            paths = _paths_in(FrontMatter.split(card)[0])
        if (cleaned := _without_paths(card, paths)) != card:
            return cleaned
    return None


def read_source_card(file: Path | None) -> SourceCard:
    if file is None:
        return SourceCard()
    try:
        front, body = FrontMatter.split(read_text(file))
        notes = []
    except SaliqError as error:
        reason = str(error).replace(str(file), file.name)
        return SourceCard(notes=[f"The source's card is left out: {reason}"])
    except UnreadableError as error:
        front, body = FrontMatter(), f"{markdown.block('yaml', error.block)}\n\n{error.body}"
        notes = [
            f"The card names no licence or tags, since the front matter of the source's "
            f"{file.name} is not valid YAML. It is kept as text."
        ]
    bases = front.texts("base_model")
    is_quantized = front.texts("base_model_relation") == ["quantized"] and len(bases) == 1
    original = bases[0] if is_quantized and HUB_NAME.fullmatch(bases[0]) else None

    paths = _paths_in(front)
    front.remove(_searched_keys(front), paths.__contains__)
    front.remove(["tags"], lambda tag: bool(_TAG_OF_ITS_FILES.fullmatch(tag)))
    for key in _OF_THE_SOURCE:
        front.fields.pop(key, None)
    body = _without_paths(markdown.OWN_PART.sub("", body), paths)
    return SourceCard(front, body.strip("\n"), original, notes)
