"""Weights for speculative decoding that ship beside a model's own, outside its index."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from saliq.core.errors import ModelError

USUAL_NAMES = ("mtp.safetensors", "model-mtp.safetensors", "model_mtp.safetensors")
_DRAFT = re.compile(r"(?<![a-z])(mtp|nextn|draft|eagle|medusa|dspark)(?![a-z])", re.IGNORECASE)
_BLOCK = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
_DEPTHS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
_OTHER_FILES = ("adapter", "consolidated", "optimizer", "saliq-", ".")
# Of a draft that was quantized on its own, in a layout that the config does not describe.
_PACKED = (".qweight", ".weight_packed", ".scales")


class Ends(NamedTuple):
    """What a draft has around its blocks."""

    joining: str  # reads an embedding, and after it the model's last hidden state
    embedding_norm: str
    hidden_norm: str
    last_norm: str


_NAMINGS = (
    Ends("eh_proj", "enorm", "hnorm", "shared_head.norm"),
    Ends("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"),
)


@dataclass(frozen=True)
class Drafts:
    # Named as part of the model, so engines look for them in its index. Key -> file name.
    places: dict[str, str] = field(default_factory=dict)
    # Named as a model of their own, so engines open them by file name.
    whole_files: tuple[str, ...] = ()


def _sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    text = config.get("text_config")
    return [config, text] if isinstance(text, dict) else [config]


def _promises_draft(config: Mapping[str, Any]) -> bool:
    settings = (setting for section in _sections(config) for setting in section.items())
    return any(value and _DRAFT.search(name) for name, value in settings)


def _draft_blocks(config: Mapping[str, Any]) -> range:
    """DeepSeek and GLM number theirs on from the model's last."""
    for section in _sections(config):
        first = section.get("num_hidden_layers")
        count = next(filter(None, map(section.get, _DEPTHS)), None)
        if isinstance(first, int) and isinstance(count, int):
            return range(first, first + count)
    return range(0)


def _is_draft(key: str, blocks: range) -> bool:
    block = _BLOCK.search(key)
    return bool(_DRAFT.search(key) or (block and int(block[1]) in blocks))


def draft_keys(config: Mapping[str, Any], keys: Iterable[str]) -> set[str]:
    """Those of `keys`, or of layers' names, that are a draft's."""
    blocks = _draft_blocks(config)
    return {key for key in keys if _is_draft(key, blocks)}


def draft_ends(keys: Collection[str]) -> Iterator[tuple[str, Ends]]:
    """For each draft among a model's `draft_keys`, how its keys begin, and those of its ends."""
    for key in sorted(keys):
        for naming in _NAMINGS:
            prefix = key.removesuffix(f"{naming.joining}.weight")
            ends = Ends(*(f"{prefix}{part}.weight" for part in naming))
            if all(end in keys for end in ends):
                yield prefix, ends


def within_block(key: str) -> str | None:
    return key[found.end() :] if (found := _BLOCK.search(key)) else None


def _candidates(names: Iterable[str]) -> list[str]:
    """Shortest first, since a spare copy has a longer name, such as `mtp-old.safetensors`."""
    found = [
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not name.startswith(_OTHER_FILES)
    ]
    return sorted(found, key=lambda name: (len(name), name))


def find_drafts(
    config: Mapping[str, Any],
    own_keys: Collection[str],
    other_files: Iterable[str],
    read_keys: Callable[[str], Collection[str]],
) -> Drafts:
    """Among `other_files`: the names in a model's folder that are not its own shards."""
    blocks, is_promised = _draft_blocks(config), _promises_draft(config)
    places: dict[str, str] = {}
    whole_files: list[str] = []
    for name in _candidates(other_files):
        is_called_draft = bool(_DRAFT.search(name))
        if not (is_called_draft or is_promised):
            continue
        try:
            keys = read_keys(name)
        except ModelError:
            if is_called_draft:
                raise
            continue
        if not keys or any(key.endswith(_PACKED) or "lora_" in key for key in keys):
            continue
        drafts = [key for key in keys if _is_draft(key, blocks)]
        if any(key in own_keys or key in places for key in drafts):
            continue
        if drafts and (is_called_draft or len(drafts) == len(keys)):
            places |= dict.fromkeys(drafts, name)
        elif is_called_draft and is_promised and not any(key in own_keys for key in keys):
            whole_files.append(name)
    return Drafts(places, tuple(whole_files))
