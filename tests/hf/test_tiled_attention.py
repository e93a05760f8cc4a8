"""Attention in tiles gives what PyTorch's own does, and leaves all other kinds to that."""

import pytest
import torch
from tiny import tiny_model
from torch.nn import functional
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from saliq.hf import tiled_attention
from saliq.hf.paused_forward import PausedForward

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("heads", "key_heads"), [(6, 2), (3, 3), (4, 1)])
@pytest.mark.parametrize("tokens", [1, 128, 301])
def test_against_float64(heads, key_heads, tokens, device):
    query = torch.randn(2, tokens, heads, 24).transpose(1, 2)
    key, value = torch.randn(2, key_heads, tokens, 24) + 20, torch.randn(2, key_heads, tokens, 8)
    given = [tensor.double() for tensor in (query, key, value)]
    expected = functional.scaled_dot_product_attention(
        *given, is_causal=True, scale=0.3, enable_gqa=True
    )
    found = tiled_attention.causal_attention(*(t.to(device) for t in (query, key, value)), 0.3)
    torch.testing.assert_close(found.cpu().double(), expected.transpose(1, 2), atol=2e-4, rtol=0)
    assert all(map(torch.equal, given, (query.double(), key.double(), value.double())))


@pytest.mark.parametrize(
    ("family", "settings", "padding", "role", "is_tiled"),
    [
        ("llama", {}, 0, "original", True),
        ("llama", {}, 5, "original", False),
        ("llama", {}, 0, None, False),
        ("llama", {"is_causal": False}, 0, "original", False),
        ("mistral", {"sliding_window": 16}, 0, "original", False),
    ],
)
@torch.no_grad()
def test_a_model_predicts_the_same(monkeypatch, family, settings, padding, role, is_tiled):
    model, ids = tiny_model(family, **settings), torch.randint(1, 200, (2, 300))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    calls, real = [], tiled_attention.causal_attention
    monkeypatch.setattr(tiled_attention, "causal_attention", lambda *a: calls.append(1) or real(*a))
    usual = ALL_ATTENTION_FUNCTIONS["sdpa"]
    with tiled_attention.tiled_attention():
        found = PausedForward(lambda: model(ids, mask, use_cache=False), role).resume().output
    assert bool(calls) == is_tiled and ALL_ATTENTION_FUNCTIONS["sdpa"] is usual
    torch.testing.assert_close(found.logits, model(ids, mask).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("padding", "is_stacked"), [(0, True), (3, False)])
def test_a_model_writes_the_same(monkeypatch, padding, is_stacked):
    model, ids = tiny_model(), torch.randint(1, 200, (2, 9))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    calls, real = [], tiled_attention.last_attention
    monkeypatch.setattr(tiled_attention, "last_attention", lambda *a: calls.append(1) or real(*a))
    with tiled_attention.stacked_decoding():
        found = model.generate(ids, attention_mask=mask, **options).logits
    assert bool(calls) == is_stacked
    torch.testing.assert_close(found, model.generate(ids, attention_mask=mask, **options).logits)
