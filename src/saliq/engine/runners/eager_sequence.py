"""One sequence's way through a model, by the steps that the model's own `generate` would take."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

from saliq.engine.cache.snapshots import CachedPrefix
from saliq.engine.media import Media, is_per_token
from saliq.hf.generation import inputs_after, prepare, without_pixels


class EagerSequence:
    """`media` are the processor's other outputs, and `settings` override the generation config.

    `start` holds the first tokens already, with all the pictures.
    """

    def __init__(
        self,
        model: Any,
        prompt: list[int],
        media: Media | None = None,
        settings: Mapping[str, Any] | None = None,
        start: CachedPrefix | None = None,
    ) -> None:
        self.tokens = list(prompt)
        self.media = dict(media or {})
        self.num_computed = 0  # Tokens that the cache holds.
        remaining = self.media if start is None else without_pixels(self.media)
        self.model, self._inputs, self.rules = prepare(model, prompt, remaining, settings or {})
        self._ids = self.rules.prompt
        self._tokens_in_ids = len(prompt)
        if start is not None:
            self.cache, self.num_computed = start.cache, start.length

    @property
    def is_computed(self) -> bool:
        return self.num_computed == len(self.tokens)

    @property
    def cache_name(self) -> str | None:
        return next((name for name, one in self._inputs.items() if isinstance(one, Cache)), None)

    @property
    def cache(self) -> Any:
        return self._inputs[self.cache_name] if self.cache_name else None

    @cache.setter
    def cache(self, cache: Any) -> None:
        assert self.cache_name is not None
        self._inputs[self.cache_name] = cache

    def next_inputs(self, stop: int | None = None) -> dict[str, Any]:
        """The model's arguments for the new tokens before `stop`."""
        if recent := self.tokens[self._tokens_in_ids :]:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([recent])], dim=1)
            self._tokens_in_ids = len(self.tokens)
        inputs = {
            name: value[..., :stop] if is_per_token(name) and torch.is_tensor(value) else value
            for name, value in self._inputs.items()
        }
        if inputs.get("inputs_embeds") is not None:
            inputs["inputs_embeds"] = inputs["inputs_embeds"][:, :stop]
        return self.model.prepare_inputs_for_generation(
            self._ids[:, :stop],
            next_sequence_length=(stop or len(self.tokens)) - self.num_computed
            if self.num_computed
            else None,
            is_first_iteration=not self.num_computed,
            **inputs,
        )

    def inputs_after(self, token: int) -> dict[str, Any]:
        """What `next_inputs` would be if `token` came next."""
        longer = copy.copy(self)
        longer.tokens = [*self.tokens, token]
        return longer.next_inputs()

    def forward(self, stop: int | None = None) -> Tensor:
        """Run the new tokens before `stop`, or all. Returns the last one's logits."""
        outputs = self.model(**self.next_inputs(stop), return_dict=True)
        self.num_computed = stop or len(self.tokens)
        if stop is None:
            self._inputs = inputs_after(self.model, outputs, self._inputs)
        return outputs.logits[0, -1].to(torch.float32, copy=True)

    def start_over(self) -> None:
        """Forget the cache, so that the next `forward` takes every token. For text alone."""
        self.model, self._inputs, rules = prepare(self.model, self.tokens, {}, {})
        self._ids, self._tokens_in_ids, self.num_computed = rules.prompt, len(self.tokens), 0

    def fork(self) -> Self:
        """A copy that can go its own way."""
        forked = copy.copy(self)
        forked.tokens, forked._inputs = list(self.tokens), dict(self._inputs)
        forked.cache = copy.deepcopy(self.cache)
        return forked
