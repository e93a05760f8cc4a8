"""Going through a model with one block's weights in memory at a time."""

import ctypes
import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from saliq.core.products import has_slow_blas, linear
from saliq.hf.auto_classes import is_encoder_decoder
from saliq.hf.paused_forward import stopping_at_blocks
from saliq.hf.skeleton import Block, lent, replaced, vocabulary_tables
from saliq.hf.tiled_attention import tiled_attention
from saliq.source.model import Source


def release_heap() -> None:
    """glibc keeps what small tensors freed, and large ones cannot use it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Forward(Protocol):
    def close(self) -> None: ...


class Walk:
    """Within it, the model's forwards pause around each block, and end when it ends.

    It begins with the embeddings lent to the model, for `forwards` to reach the first block.
    The modules in `towers` go with the embeddings, as they have done their work by then.
    """

    def __init__(
        self,
        source: Source,
        device: torch.device,
        forwards: Iterable[Forward],
        towers: Sequence[nn.Module] = (),
        keeps_heap: bool = False,
    ) -> None:
        self._releases_heap = device.type == "cpu" and not keeps_heap
        self._source, self._device = source, device
        self._forwards, self._towers = forwards, towers
        self._outer = ExitStack()
        self._lent: list[str] | None = None

    def __enter__(self) -> Self:
        model = self._source.model
        buffers = {n: b.to(self._device) for n, b in model.named_buffers(remove_duplicate=False)}
        with ExitStack() as stack:
            stack.enter_context(lent(model, buffers))
            stack.enter_context(stopping_at_blocks(self._source.blocks))
            for forward in self._forwards:
                stack.callback(forward.close)
            stack.enter_context(self._outer)
            head = vocabulary_tables(model)[1]
            is_slow = self._device.type == "cpu" and has_slow_blas()
            if is_slow or self._device.type == "cuda":
                stack.enter_context(tiled_attention())
            if is_slow and type(head) is nn.Linear:
                stack.enter_context(replaced([(head, functools.partial(linear, head))]))
            self.lend_outer(embeddings=True)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def lend_outer(self, *, embeddings: bool = False, head: bool = False) -> None:
        """What is outside the blocks, but the two vocabulary-sized tables only on request."""
        source, model = self._source, self._source.model
        first, last = vocabulary_tables(model)
        wanted = {first: embeddings, last: head}
        if first is last:
            wanted[first] = embeddings or head
        if is_encoder_decoder(source.config):  # Its decoder looks tokens up between two blocks.
            wanted |= {table: True for table in wanted if isinstance(table, nn.Embedding)}
        wanted |= dict.fromkeys(self._towers, embeddings)
        names = [
            name
            for name in source.outer_names()
            if wanted.get(model.get_submodule(name.rpartition(".")[0]), True)
        ]
        if names != self._lent:
            self._outer.close()
            release_heap()
            self._outer.enter_context(lent(model, source.read_float32(names, self._device)))
            self._lent = names

    def through(
        self, blocks: Sequence[Block], contents: Iterator[dict[str, Any]] | None = None
    ) -> Iterator[tuple[Block, dict[str, Any]]]:
        """Each block with its weights, or with the next of `contents`, for one who reads ahead.

        They are dropped before the next block's are taken.
        """
        self.lend_outer()
        for block in blocks:
            content = self._read(block) if contents is None else next(contents)
            yield block, content
            content.clear()
            if self._releases_heap:
                release_heap()

    def _read(self, block: Block) -> dict[str, Tensor]:
        return {
            name: self._source.read([path])[path].to(self._device, copy=True)
            for name, path in self._source.block_names(block).items()
        }
