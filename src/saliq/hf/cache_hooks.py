"""Changing keys and values on their way into the cache, after any rotary embedding."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

# Takes the attention module, its keys and its values, each `[rows, heads, tokens, width]`.
Change = Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]

_ARGUMENTS = ("cache", "past_key_values")  # Callers may use either name.
KEY_PROJECTIONS = ("k_proj", "qkv_proj")


@functools.cache
def _cache_argument(forward: Callable[..., Any]) -> tuple[int, str] | None:
    """Its place after `self`, and its name."""
    names = list(inspect.signature(forward).parameters)[1:]
    return next(((names.index(name), name) for name in _ARGUMENTS if name in names), None)


def caching_attentions(root: nn.Module) -> dict[str, nn.Module]:
    """The modules that project keys and hand them to a cache, by their names in `root`."""
    return {
        name: module
        for name, module in root.named_modules()
        if any(projection in module._modules for projection in KEY_PROJECTIONS)
        and _cache_argument(type(module).forward)
    }


@dataclass
class _ChangingCache:
    """Stands in for one call's cache, or for the lack of one."""

    cache: Any
    attention: nn.Module
    change: Change

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        changed = self.change(self.attention, keys, values)
        return changed if self.cache is None else self.cache.update(*changed, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("cache"), name)


@dataclass
class _Hook:
    change: Change

    def __call__(self, attention: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        found = _cache_argument(type(attention).forward)
        assert found is not None
        place, name = found
        if place < len(args):
            cache = _ChangingCache(args[place], attention, self.change)
            return (*args[:place], cache, *args[place + 1 :]), kwargs
        name = next((given for given in _ARGUMENTS if given in kwargs), name)
        return args, kwargs | {name: _ChangingCache(kwargs.get(name), attention, self.change)}


def change_what_is_cached(attention: nn.Module, change: Change) -> RemovableHandle:
    return attention.register_forward_pre_hook(_Hook(change), with_kwargs=True)
