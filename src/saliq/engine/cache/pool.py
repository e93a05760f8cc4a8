"""The memory of the KV cache.

Kernels find a page by its address, so the pool grows by slabs, under the same CUDA graphs.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from saliq.engine.cache.layout import KVLayout
from saliq.kernels.cpu import huge_pages
from saliq.kernels.fused_ops import PAGE, AttentionSpec, DeltaSpec

_LARGEST_SLAB = 1 << 30
_SMALLEST_SLAB = 1 << 25


class PagePool:
    """Has `size` pages, of which some are `free`, and may grow to `limit`."""

    def __init__(self, layout: KVLayout, is_fp8: bool, most_bytes: int | None) -> None:
        self.dtype = torch.float8_e4m3fn if is_fp8 else layout.dtype
        self.page_bytes = PAGE * layout.token_elements * self.dtype.itemsize
        self.limit = math.inf if most_bytes is None else most_bytes // self.page_bytes
        self.free: list[int] = []
        self._device, self._is_fp8 = layout.device, is_fp8
        self._pages: dict[int, Tensor] = {}

    @property
    def size(self) -> int:
        return len(self._pages)

    def grow(self) -> None:
        """If the device has no more to give, the `limit` comes down."""
        wanted = min(max(self.size * self.page_bytes // 4, _SMALLEST_SLAB), _LARGEST_SLAB)
        count = int(min(max(wanted // self.page_bytes, 1), 4 + self.size, self.limit - self.size))
        while count:
            try:
                slab = huge_pages.zeros((count, self.page_bytes), torch.uint8, self._device)
            except torch.OutOfMemoryError:
                count //= 2
                continue
            pages = {page.data_ptr(): page for page in slab.view(self.dtype).unbind()}
            self._pages |= pages
            self.free += reversed(pages)
            return
        self.limit = self.size

    def copy(self, source: int, target: int) -> None:
        self._pages[target].copy_(self._pages[source])

    def cells(
        self, pages: Sequence[int], spec: DeltaSpec
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """A layer's, by each of a sequence's `pages`: some heads, their states and their slots."""
        count, head = spec.cells_per_page(self._is_fp8), 0
        while head < spec.value_heads:
            index, first = divmod(spec.first_cell + head, count)
            page = self._pages[pages[index]].view(torch.uint8)[: count * spec.cell_bytes]
            cells = page.view(count, -1)[first : first + spec.value_heads - head]
            states = (
                cells[:, : spec.state_bytes].view(torch.float32).unflatten(1, (spec.key_dim, -1))
            )
            slots = cells[:, spec.state_bytes :].view(spec.dtype)[:, : spec.slots * spec.slot_width]
            yield slice(head, head + len(cells)), states, slots.unflatten(1, (spec.slots, -1))
            head += len(cells)

    def layer(self, page: int, heads: AttentionSpec) -> tuple[Tensor, Tensor]:
        """What transformers calls its keys and its values, each `[num_kv_heads, PAGE, width]`."""
        shape, rank = heads.page_shape, heads.latent_dim
        both = self._pages[page].narrow(0, heads.place * PAGE, math.prod(shape)).view(shape)
        return (both[0, ..., :rank], both[0, ..., rank:]) if rank else (both[0], both[1])
