"""The attention function that a fused model's layers call, through transformers' registry."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from saliq.core.context import setting
from saliq.engine.cache.layout import KVLayout
from saliq.engine.runners.fused.checks import UnsuitedError
from saliq.engine.runners.fused.latent import attend_to_latents
from saliq.kernels.fused_ops import AttentionSpec, FusedOps, Rotation, Rows

NAME = "saliq"

# Layers hand on their positions without meaning them for the attention function.
_UNDERSTOOD = ("s_aux", "position_ids", "cache_position")

_current: ContextVar["Pass"] = ContextVar("pass")


@dataclass
class Pass:
    """What the layers of one forward pass share. `seen` gets the settings that each one gave."""

    ops: FusedOps
    layout: KVLayout
    rows: Rows
    caps_scores: bool
    unobserved: Callable[[], AbstractContextManager[None]] = nullcontext
    seen: dict[Any, AttentionSpec] = field(default_factory=dict)
    keys: dict[Any, Tensor] = field(default_factory=dict)
    hidden: Tensor | None = None  # the last hidden states of all rows, if the model shows them

    @contextmanager
    def running(self) -> Iterator[None]:
        with setting(_current, self):
            yield


def current_pass() -> Pass:
    return _current.get()


def attend(qkv: Tensor, rotation: Rotation | None, heads: AttentionSpec) -> Tensor:
    current = _current.get()
    return current.ops.attend(qkv, rotation, heads, current.rows)


def _for_a_layer(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    """Each tensor is `[sequences, heads, tokens, head_dim]`."""
    current = _current.get()
    with current.unobserved():
        tensors = [name for name, one in settings.items() if isinstance(one, Tensor)]
        if attention_mask is not None or any(name not in _UNDERSTOOD for name in tensors):
            raise UnsuitedError("its attention has masks or biases of its own")
        heads = _with_settings(_stored_heads(current, module, key), query, settings, current)
        if heads.latent_dim:
            if heads.softcap or heads.sinks is not None or not hasattr(module, "expansion"):
                raise UnsuitedError("it attends to its latents in a way of its own")
            current.seen[module] = heads
            to_pages = partial(attend, rotation=None, heads=heads)
            return attend_to_latents(module, query, key, value, to_pages), None
        if not (
            key.shape
            == value.shape
            == (len(query), heads.num_kv_heads, query.shape[2], heads.head_dim)
            and (query.shape[3], heads.num_heads % heads.num_kv_heads) == (heads.head_dim, 0)
            and len(query) * query.shape[2] == current.rows.table.shape[1]
            and query.dtype == key.dtype == value.dtype == current.layout.dtype
        ):
            raise UnsuitedError("it caches something other than what it attends to")
        current.seen[module], current.keys[module] = heads, key
        qkv = torch.cat([one.transpose(1, 2) for one in (query, key, value)], dim=2).flatten(2)
        return attend(qkv, None, heads).unflatten(2, (heads.num_heads, heads.head_dim)), None


def _stored_heads(current: Pass, module: Any, key: Tensor) -> AttentionSpec:
    """A layer that reads an earlier one's keys and values stores them again, in the same place."""
    lent = (current.seen[other] for other, used in current.keys.items() if used is key)
    heads = current.layout.layers.get(getattr(module, "layer_idx", -1)) or next(lent, None)
    if heads is None or module in current.seen:
        raise UnsuitedError("its attention layers and its cache do not pair up")
    return heads


def _with_settings(
    heads: AttentionSpec, query: Tensor, settings: dict[str, Any], current: Pass
) -> AttentionSpec:
    # The trial is too short to reach a window's end.
    if (settings.get("sliding_window") or 0) != heads.window:
        raise UnsuitedError("its attention and its cache do not state the same window")
    sinks = settings.get("s_aux")
    return replace(
        heads,
        num_heads=query.shape[1],
        scale=float(settings.get("scaling") or query.shape[3] ** -0.5),
        softcap=float((current.caps_scores and settings.get("softcap")) or 0),
        sinks=None if sinks is None else sinks.reshape(query.shape[1]).to(query.dtype).contiguous(),
    )


AttentionInterface.register(NAME, _for_a_layer)
