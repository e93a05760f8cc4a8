"""Layers by their block and by their part in it, as their names tell."""

import re
from collections.abc import Iterable, Sequence

from saliq.reporting.account import Layer

_IN_BLOCK = re.compile(r"((?:[^.]*\.)*?[0-9]+)\.(.+)", re.DOTALL)
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")

ByBlock = dict[str, list[Layer]]


def block_of(layer: Layer) -> str | None:
    return found[1] if (found := _IN_BLOCK.fullmatch(layer.name)) else None


def block_names(layers: Iterable[Layer]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(block_of, layers))))


def number_of(block: str) -> str:
    return block.rpartition(".")[2]


def labels_of(blocks: Sequence[str]) -> list[str]:
    """Their numbers, after the word that tells their stacks apart if there are several."""
    paths = [block.split(".") for block in blocks]
    words = zip(*(path[:-1] for path in paths), strict=False)
    telling = next((own for own in words if len(set(own)) > 1), [""] * len(blocks))
    return [f"{word} {path[-1]}".lstrip() for word, path in zip(telling, paths, strict=True)]


def by_part(layers: Iterable[Layer]) -> dict[str, ByBlock]:
    """Experts that are layers of their own count as one part."""
    parts: dict[str, ByBlock] = {}
    for layer in layers:
        if block := block_of(layer):
            part = layer.name[len(block) + 1 :]
            part = _NUMBER.sub("*", part) if layer.expert_tokens else part
            parts.setdefault(part, {}).setdefault(block, []).append(layer)
    return parts
