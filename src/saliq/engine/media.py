"""What a processor gives beside a prompt's tokens, and what that means for reusing the prompt."""

import hashlib
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad

Media = Mapping[str, Any]

_PER_TOKEN = ("attention_mask", "position_ids")
_PLACEHOLDERS = ("image_token_id", "video_token_id", "image_token_index", "video_token_index")


def is_per_token(name: str) -> bool:
    return name in _PER_TOKEN or name.endswith("token_type_ids")


def has_pictures(media: Media) -> bool:
    return not all(map(is_per_token, media))


def lengthened(media: Media, length: int) -> Media:
    """For the same prompt with text after it."""
    return {
        name: pad(one, (0, length - one.shape[-1])) if name.endswith("token_type_ids") else one
        for name, one in media.items()
    }


def end_of_pictures(config: Any, prompt: list[int], media: Media) -> int:
    """Tokens before this may attend to later ones, so they are read and reused only together."""
    if not has_pictures(media):
        return 0
    for name in ("mm_token_type_ids", "token_type_ids"):
        if (kinds := media.get(name)) is not None:
            # PaliGemma marks nothing, and attends both ways in all of its prompt.
            return int(kinds[0].nonzero()[-1]) + 1 if kinds.any() else len(prompt)
    placeholders = {getattr(config, name, None) for name in _PLACEHOLDERS}
    ends = (place + 1 for place, token in enumerate(prompt) if token in placeholders)
    return max(ends, default=len(prompt))


def key_of(media: Media, tokens: list[int]) -> bytes:
    """Equal for equal pictures among the same `tokens`. It is empty for plain text."""
    if not media:
        return b""
    digest = hashlib.sha256(repr((tokens, sorted(media))).encode())
    waiting = [media[name] for name in sorted(media) if not is_per_token(name)]
    while waiting:
        value = waiting.pop()
        if isinstance(value, list | tuple):
            waiting += [*value, len(value)]
        elif torch.is_tensor(value):
            digest.update(value.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
            waiting.append(f"{value.dtype} {value.shape}")
        else:
            digest.update(pickle.dumps(value))
    return digest.digest()
