"""Holding a mixture's tokens to the experts that the model's own pass chose, during a trial.

Rounding can tip a near-tie in a router, and the logits then differ however sound the kernels are.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from saliq.core.context import setting
from saliq.engine.runners.capabilities import logits_agree
from saliq.engine.runners.fused.checks import UnsuitedError
from saliq.hf.experts import is_experts
from saliq.layers.experts import PackedExperts

_RANKING_FUNCTIONS = ("topk", "max", "argmax", "sort", "argsort")
# A few scores are noisier than a vocabulary of logits, and a deep model has hundreds to compare.
_LEEWAY = 3

_is_watched = ContextVar("is_watched", default=False)


def is_watched() -> bool:
    """Whether a trial needs to see the scores that routers rank."""
    return _is_watched.get()


def with_forward(experts: nn.Module, forward: Callable[..., Tensor]) -> nn.Module:
    """Packed experts are shared with the model, so a fused model changes only copies of them."""
    copied = object.__new__(type(experts))
    vars(copied).update(vars(experts), forward=forward)
    return copied


class _Route(NamedTuple):
    """Of one token at one module of experts. `scores` are what its router ranked, if seen."""

    choices: Tensor
    shares: Tensor
    scores: Tensor | None


class _RouterWatch(TorchFunctionMode):
    """Keeps the first scores that are ranked. Later ones are masked by the groups chosen."""

    def __init__(self) -> None:
        self.scores: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ranking = args and getattr(func, "__name__", "") in _RANKING_FUNCTIONS
        # Attention's scores have four axes.
        if self.scores is None and is_ranking and args[0].is_floating_point() and args[0].ndim < 4:
            self.scores = args[0].to(torch.float32, copy=True)
        return func(*args, **kwargs or {})


class Routes:
    """In each pass, `places` says which token of the sample each row is. Other rows are padding."""

    def __init__(self) -> None:
        self._by_place: dict[int, list[_Route]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._by_place

    @contextmanager
    def recording(self, fused_model: nn.Module, places: Sequence[int]) -> Iterator[None]:
        def record(routes: list[_Route]) -> list[_Route]:
            for place, route in zip(places, routes, strict=True):
                self._by_place.setdefault(place, []).append(route)
            return routes

        with _rerouted(fused_model, record):
            yield

    @contextmanager
    def imposed(
        self, fused_model: nn.Module, places: Sequence[int], dtype: torch.dtype
    ) -> Iterator[None]:
        """Raises `UnsuitedError` if a router gives other scores than it did."""
        recorded = [iter(self._by_place.get(place, ())) for place in places]

        def impose(routes: list[_Route]) -> list[_Route]:
            pairs = zip(routes, recorded, strict=False)
            kept = [_kept(route, next(later), dtype) for route, later in pairs]
            return kept + routes[len(places) :]

        with _rerouted(fused_model, impose):
            yield


def _kept(found: _Route, expected: _Route, dtype: torch.dtype) -> _Route:
    """While the scores agree, any other choice or share comes from a near-tie."""
    if found.scores is None or expected.scores is None:
        return found
    if not logits_agree(found.scores, expected.scores, dtype, leeway=_LEEWAY):
        raise UnsuitedError("a trial scored the experts otherwise than its own forward pass")
    return expected


@contextmanager
def _rerouted(
    fused_model: nn.Module, reroute: Callable[[list[_Route]], list[_Route]]
) -> Iterator[None]:
    places = [
        (parent, name, child)
        for parent in fused_model.modules()
        for name, child in parent.named_children()
        if is_experts(child) or isinstance(child, PackedExperts)
    ]
    if not places:
        yield
        return
    watch = _RouterWatch()

    def forward(
        experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        choices, shares = top_k_index.flatten(0, -2), top_k_weights.flatten(0, -2)
        scores: Any = [None] * len(choices)
        if watch.scores is not None and watch.scores.numel() % len(choices) == 0:
            scores = watch.scores.reshape(len(choices), -1)
        routes = reroute([_Route(*row) for row in zip(choices, shares, scores, strict=True)])
        choices = torch.stack([route.choices for route in routes]).view_as(top_k_index)
        shares = torch.stack([route.shares for route in routes]).view_as(top_k_weights)
        outputs = experts(hidden_states, choices, shares)
        watch.scores = None
        return outputs

    for parent, name, experts in places:
        parent._modules[name] = with_forward(experts, partial(forward, experts))
    try:
        with setting(_is_watched, True), watch:
            yield
    finally:
        for parent, name, experts in places:
            parent._modules[name] = experts
