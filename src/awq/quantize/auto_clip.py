from collections.abc import Sequence
from typing import Any

from torch import nn

from awq._search_cache import SearchCache, apply_clips


def apply_clip(module: nn.Module, clip_list: Sequence[Any]) -> None:
    apply_clips(module, SearchCache.parse({"scale": [], "clip": clip_list}).clips)
