"""Causal attention, where the way that transformers calls PyTorch's is slow.

On a CPU that multiplies with the BLAS; where oneDNN is twice as fast, so are plain products. On a
GPU it writes out all the scores, unless each head has keys of its own.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from saliq.core.torch_compat import onednn_product
from saliq.hf.paused_forward import current_role

_QUERIES_AT_ONCE = 128
_SHORTEST_ROW = 256  # Below this, the calls cost more than they spare.

_Attention = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    """From `[rows, heads, tokens, width]` to `[rows, tokens, heads, width]`."""
    rows, key_heads, tokens, _ = key.shape
    if query.is_cuda:
        key, value = (t.repeat_interleave(query.shape[1] // key_heads, 1) for t in (key, value))
        fused = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
        return fused.transpose(1, 2).contiguous()
    queries = query.unflatten(1, (key_heads, -1)).transpose(2, 3).contiguous() * scaling
    key, value = key.contiguous(), value.contiguous()
    outputs = query.new_empty(rows, tokens, key_heads, queries.shape[3], value.shape[-1])
    future = query.new_full((_QUERIES_AT_ONCE,) * 2, -torch.inf).triu_(1)[:, None]
    for row, head in itertools.product(range(rows), range(key_heads)):
        for start in range(0, tokens, _QUERIES_AT_ONCE):
            stop = min(start + _QUERIES_AT_ONCE, tokens)
            count, some = stop - start, queries[row, head, start:stop].flatten(0, 1)
            scores = onednn_product(some, key[row, head, :stop].T)
            scores.view(count, -1, stop)[..., start:] += future[:count, :, :count]
            mixed = onednn_product(scores.softmax(-1), value[row, head, :stop])
            outputs[row, start:stop, head] = mixed.unflatten(0, (count, -1))
    return outputs.flatten(2, 3)


def last_attention(query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
    """For one token. Heads that share keys go as its rows, since a single row is slow."""
    stacked = query.reshape(len(query), key.shape[1], -1, query.shape[-1])
    return scaled_dot_product_attention(stacked, key, value, scale=scaling).flatten(1, 2)[:, None]


def _is_plainly_causal(module: nn.Module, mask: Tensor | None, options: dict[str, Any]) -> bool:
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    extras = (mask, options.get("softcap"), *(v for v in options.values() if _is_float_tensor(v)))
    return bool(is_causal) and not options.get("dropout") and all(e is None for e in extras)


def _is_float_tensor(value: Any) -> bool:
    """Such as a bias on the scores, or sinks."""
    return isinstance(value, Tensor) and value.is_floating_point()


@contextlib.contextmanager
def _attending(suits: Callable[[Tensor, Tensor], bool], way: _Attention) -> Iterator[None]:
    """Within it, plainly causal attention goes this `way`, for a query and key that it `suits`."""
    usual = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        *more: Any,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        is_alike = query.dtype == key.dtype == value.dtype and len(query) == len(key)
        is_ours = is_alike and not (more or torch.is_grad_enabled()) and suits(query, key)
        if not (is_ours and _is_plainly_causal(module, attention_mask, options)):
            return usual(module, query, key, value, attention_mask, *more, **options)
        return way(query, key, value, options.get("scaling") or query.shape[-1] ** -0.5), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
    try:
        yield
    finally:
        with contextlib.suppress(KeyError):  # A run on another thread may have been first.
            del ALL_ATTENTION_FUNCTIONS["sdpa"]
        if ALL_ATTENTION_FUNCTIONS["sdpa"] is not usual:  # It was the user's own.
            ALL_ATTENTION_FUNCTIONS["sdpa"] = usual


def tiled_attention() -> contextlib.AbstractContextManager[None]:
    """Within it, paused forwards take `causal_attention` wherever it gives the same result."""

    def suits(query: Tensor, key: Tensor) -> bool:
        is_square = query.shape[2] == key.shape[2] >= _SHORTEST_ROW
        return current_role() is not None and query.dtype == torch.float32 and is_square

    return _attending(suits, causal_attention)


def stacked_decoding() -> contextlib.AbstractContextManager[None]:
    """Within it, a CPU takes `last_attention` for each new token."""
    return _attending(lambda query, _: query.is_cpu and query.shape[2] == 1, last_attention)
