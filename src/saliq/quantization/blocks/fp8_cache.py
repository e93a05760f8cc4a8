"""`--kv-cache fp8`: the quantized stream attends to rounded keys and values, and finds their range.

The scales are powers of two, which move only the ends of E4M3's range. So the stream can be rounded
before they are known.
"""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from saliq.core.world import World
from saliq.formats.cache_scales import PARTS
from saliq.hf.cache_hooks import KEY_PROJECTIONS, caching_attentions, change_what_is_cached
from saliq.hf.paused_forward import current_role
from saliq.hf.skeleton import Block
from saliq.quantization.blocks.streams import QUANTIZED
from saliq.schemes.minifloat import E4M3, global_scale_for, with_mantissa
from saliq.source.model import Source

_OVER_PEAK = 2.0  # Room for louder text than the calibration's.


class CacheMeter:
    """Of one block."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._attentions = caching_attentions(block.module)
        self._peaks: dict[nn.Module, Tensor] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for attention in self._attentions.values():
                stack.enter_context(change_what_is_cached(attention, self._seen))
            yield

    def _seen(self, attention: nn.Module, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if (role := current_role()) is None:  # A trial, and not a batch.
            return keys, values
        peaks = torch.stack([keys.detach().abs().max(), values.detach().abs().max()])
        self._peaks[attention] = peaks.maximum(self._peaks.get(attention, peaks))
        if role != QUANTIZED:
            return keys, values
        return with_mantissa(keys, E4M3.mantissa), with_mantissa(values, E4M3.mantissa)

    def scales(
        self, source: Source, folds: Mapping[str, Tensor], world: World
    ) -> dict[str, Tensor]:
        """By their keys, once every batch has gone through. `folds` are the block's scales."""
        stored = {}
        for name, attention in self._attentions.items():
            own = self._peaks[attention].tolist() if attention in self._peaks else [0.0, 0.0]
            key_peak, value_peak = map(max, zip(*world.gather(own), strict=True))
            # The streams never see that the values' projection is divided by a channel scale.
            divisors = (folds.get(f"{name}.{own}.output_scale") for own in ("v_proj", "qkv_proj"))
            value_peak /= min((float(d.min()) for d in divisors if d is not None), default=1.0)
            projection = next(own for own in KEY_PROJECTIONS if hasattr(attention, own))
            parent = source.module_key(self._block.path(f"{name}.{projection}")).rpartition(".")[0]
            for part, peak in zip(PARTS, (key_peak, value_peak), strict=True):
                scale = 1 / global_scale_for(_OVER_PEAK * peak, E4M3.largest)
                stored[f"{parent}.{part}"] = torch.tensor([scale], device="cpu")
        return stored
