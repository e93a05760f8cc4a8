from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from awq._search_cache import SearchCache, apply_scales


def apply_scale(
    module: nn.Module,
    scales_list: Sequence[Any],
    input_feat_dict: Mapping[str, Tensor] | None = None,
) -> None:
    """Fold the scales into `module`, and divide the recorded inputs of their consumers to match."""
    scales = SearchCache.parse({"scale": scales_list, "clip": []}).scales
    apply_scales(module, scales)
    if input_feat_dict is not None:
        for _, consumers, scale in scales:
            # Linears that share an input may share one recording of it.
            for inputs in {input_feat_dict[name] for name in consumers}:
                inputs.div_(scale.to(inputs))
