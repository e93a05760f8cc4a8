"""The forward passes of one call of `generate`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from saliq.core.capture import side_stream
from saliq.runtime.fast.path import FastPath, Reading, cache_in, last_positions, text_positions
from saliq.runtime.room import Room, settled


class _Guess(NamedTuple):
    room: Room
    column: int
    tokens: Tensor
    positions: Tensor
    logits: Tensor


class Run:
    """It travels in that call's own copy of the generation config.

    If `is_private`, the caller never sees the cache.
    """

    def __init__(self, model: Any, path: FastPath, media: frozenset[str], is_private: bool) -> None:
        self._is_private = is_private
        self._model, self._path, self._media = model, path, media
        self._firsts: list[int] | None = None
        self._last: tuple[Room, Tensor] | None = None
        self._guess: _Guess | None = None
        self._guesses_hold: bool | None = None

    def prefill(self, ids: Tensor, inputs: dict[str, Any]) -> Any:
        """`None` leaves the prompt to the model."""
        path, (name, cache) = self._path, cache_in(inputs)
        mask = inputs.get("attention_mask")
        self._firsts = firsts = [0] * len(ids) if mask is None else _left_padding(mask)
        if firsts is None or self._media or not path.most_rows or cache.get_seq_length():
            return None
        if mask is not None and mask.shape != ids.shape:
            return None
        if not path.can_read(ids.numel() - sum(firsts), ids.shape[1]):
            return None
        given = self._model.prepare_inputs_for_generation(ids, is_first_iteration=True, **inputs)
        if given.get("position_ids") is None:
            return None
        tokens, room = ids.tolist(), path.room(cache, len(ids))
        positions = text_positions(given).expand(ids.shape).tolist()
        # An unknown token must fail as it usually does, and not in a graph.
        vocabulary = range(self._model.get_input_embeddings().weight.shape[0])
        if room is None or not all(token in vocabulary for row in tokens for token in row):
            return None
        logits = path.read([Reading(room, tokens, positions, firsts)])
        room.show(only_length=self._is_private)
        return CausalLMOutputWithPast(logits=logits[:, None], **{name: cache})

    def __call__(self, **inputs: Any) -> Any:
        guess, (name, cache) = self._awaited_guess(), cache_in(inputs)
        self._last = None
        if (room := self._room_for(inputs, cache)) is None:
            settled(cache)
            return self._model(**inputs)
        tokens, positions = inputs["input_ids"][:, 0], last_positions(inputs)
        if guess is not None and self._guesses_hold is None:
            # A model may prepare its inputs in its own way.
            self._guesses_hold = guess.tokens.equal(tokens) and guess.positions.equal(positions)
        if guess and self._guesses_hold and (guess.room, guess.column) == (room, room.length):
            logits = guess.logits
        else:
            logits = self._path.step([room], tokens, positions, self._firsts)
        room.advance(1)
        room.show(only_length=self._is_private)
        self._last = room, positions
        return CausalLMOutputWithPast(logits=logits[:, None], **{name: cache})

    def _room_for(self, inputs: dict[str, Any], cache: Any) -> Room | None:
        firsts, ids = self._firsts, inputs.get("input_ids")
        if firsts is None or ids is None or ids.shape != (len(firsts), 1):
            return None
        if inputs.get("position_ids") is None:
            return None
        if not self._path.goes_on_from(self._media, self._model, inputs, firsts):
            return None
        room = self._path.room(cache, len(firsts))
        return room if room is not None and max(firsts) <= room.length else None

    def look_ahead(self, tokens: Tensor) -> None:
        """Start the next pass on another stream, so that the loop's wait does not include it."""
        if self._last is None or self._guesses_hold is False or not self._path.can_guess:
            return
        (room, positions), self._last = self._last, None
        room.reserve(1)
        tokens, positions = tokens.to(room.plan.device), positions.to(room.plan.device) + 1
        with _aside(room.plan.device):
            logits = self._path.step([room], tokens, positions, self._firsts)
        self._guess = _Guess(room, room.length, tokens, positions, logits)

    def _awaited_guess(self) -> _Guess | None:
        guess, self._guess = self._guess, None
        if guess is not None and (device := guess.room.plan.device).type == "cuda":
            torch.cuda.current_stream(device).wait_stream(side_stream(device, "guessing"))
        return guess

    def __del__(self) -> None:
        """The memory that a last guess uses must not be given to anything else before it ends."""
        self._awaited_guess()


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    side = side_stream(device, "guessing") if device.type == "cuda" else None
    if side is not None:
        side.wait_stream(torch.cuda.current_stream(device))
    with nullcontext() if side is None else torch.cuda.stream(side):
        yield


def _left_padding(mask: Any) -> list[int] | None:
    """`None` if any other token is masked."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    mask = mask.cpu() != 0
    firsts = (~mask).sum(1)
    is_left = torch.equal(mask, torch.arange(mask.shape[1], device="cpu") >= firsts[:, None])
    return firsts.tolist() if is_left and mask[:, -1].all() else None
