"""A long sequence's logits, a few positions at a time."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

_LOGITS_AT_ONCE = 1 << 24  # 64 MiB of float32.


def positions_at_once(vocabulary_size: int) -> int:
    return max(1, _LOGITS_AT_ONCE // vocabulary_size)


def logits_in_parts(model: PreTrainedModel, ids: Tensor, positions: int) -> Iterator[Tensor]:
    """The logits for `ids` `[tokens]`, as tensors `[at most positions, vocabulary]`.

    The blocks run once. Each later part of their output is slipped to the head during a pass over
    one token, so that whatever the model does to its logits, such as capping, is still done.
    """
    head = model.get_output_embeddings()
    if head is None:
        yield from model(ids[None], use_cache=False).logits[0].split(positions)
        return
    waiting: list[Tensor] = []

    def take_next_part(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if not waiting:
            waiting.extend(arguments[0].split(positions, dim=-2))
        return (waiting.pop(0), *arguments[1:])

    def run(tokens: Tensor) -> tuple[Tensor, ...]:
        with head.register_forward_pre_hook(take_next_part):
            # A model that never calls its head as a module returns all its logits at once.
            return model(tokens[None], use_cache=False).logits[0].split(positions)

    yield from run(ids)
    while waiting:
        yield from run(ids[:1])
