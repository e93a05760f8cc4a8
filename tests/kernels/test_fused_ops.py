"""The fused ops against float64: in C, and in Triton on a GPU or through its interpreter."""

import functools
from dataclasses import replace

import pytest
import torch

from saliq.kernels.fused_ops import (
    ACTIVATIONS,
    PAGE,
    TILE,
    AttentionSpec,
    Norm,
    Rows,
)

from .fused_setup import assert_near
from .reference import FLOAT

PAGES = 4

# Triton's interpreter warns of the infinities that a GPU takes in silence.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def normalized(x, norm):
    if norm is None:
        return x
    size = (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    return x * size * (norm.offset + norm.weight.double())


@pytest.mark.parametrize(("width", "offset", "size"), [(7, 0.0, 1e-3), (576, 1.0, 1e4)])
def test_normalize(setup, width, offset, size):
    ops, random = setup
    x, addend = size * random(width, 3).T, size * random(3, width)
    norm = Norm(random(width), 1e-6, offset)
    assert_near(ops.normalize(x, norm, None)[1], normalized(x.double(), norm))
    sums, found = ops.normalize(x, norm, addend)
    assert torch.equal(sums, x + addend)
    assert_near(found, normalized(sums.double(), norm))


@pytest.mark.parametrize("activation", range(len(ACTIVATIONS)))
def test_gate(setup, activation):
    ops, random = setup
    both = random(1, 3, 2 * 1029)
    both[0, 1] *= 40
    gate, up = both.double().chunk(2, -1)
    assert_near(ops.gate(both, activation), ACTIVATIONS[activation](gate) * up)


@pytest.mark.parametrize(("rows", "inputs"), [(1, 80), (3, 16), (8, 80), (2, 75), (40, 16)])
def test_multiply(setup, rows, inputs):
    ops, random = setup
    x, weight, bias = random(1, rows, inputs), random(523, inputs), random(523)
    weight = weight.half() if ops.name == "C" and rows == 8 else weight
    assert_near(ops.multiply(x, weight, bias), x.double() @ weight.double().T + bias.double())


def test_numbers_that_are_not_finite_stay_so(setup):
    ops, random = setup
    x = random(3, 32)
    x[0, 5], x[1, 5] = torch.nan, torch.inf
    for found in ops.normalize(x, Norm(random(32), 1e-6, 0.0), x)[1], ops.gate(x, 0):
        assert found.isfinite().all(-1).tolist() == [False, False, True]


def turned(x, rotation):
    if rotation is None:
        return x
    cosines, sines = (part.double()[0, :, None] for part in rotation)
    part, rest = x[..., : cosines.shape[-1]], x[..., cosines.shape[-1] :]
    low, high = part.chunk(2, -1)
    return torch.cat([part * cosines + torch.cat([-high, low], -1) * sines, rest], -1)


def attended(qkv, rotation, heads, memories, places):
    """Also writes to `memories`: float64 `[sequences, 2, heads, columns, head_dim]`."""
    split = qkv[0].double().unflatten(1, (-1, heads.head_dim))
    queries, keys, values = split.split(
        [heads.num_heads, heads.num_kv_heads, heads.num_kv_heads], 1
    )
    queries = turned(normalized(queries, heads.query_norm), rotation)
    keys = turned(normalized(keys, heads.key_norm), rotation)
    results = []
    for row, (sequence, column) in enumerate(places):
        memory = memories[sequence]
        memory[0, :, column], memory[1, :, column] = keys[row], values[row]
        first = max(0, column - heads.window + 1) if heads.window else 0
        seen = memory[:, :, first : column + 1].repeat_interleave(
            heads.num_heads // heads.num_kv_heads, 1
        )
        scores = torch.einsum("hd,hcd->hc", queries[row], seen[0]) * heads.scale
        if heads.softcap:
            scores = heads.softcap * (scores / heads.softcap).tanh()
        sinks = [] if heads.sinks is None else [heads.sinks.double()[:, None]]
        weights = torch.cat([scores, *sinks], -1).softmax(-1)[:, : scores.shape[1]]
        results.append(torch.einsum("hc,hcd->hd", weights, seen[1]).flatten())
    return torch.stack(results)


class Paged:
    """`spans` are a first column and a count for each sequence. Those of up to 3 attend alone.

    The layer is the second in its pages, of the second KV group. What it must not read is NaN.
    """

    def __init__(self, random, heads, spans, splits=1, dtype=None):
        place = 2 * heads.num_kv_heads * heads.head_dim
        self.heads = replace(heads, place=place, kv_group=1, kv_groups=2)
        shape = (len(spans), 2, heads.num_kv_heads, PAGES * PAGE, heads.head_dim)
        memories = random(*shape)
        for memory, (column, _) in zip(memories, spans, strict=True):
            memory[:, :, column:] = torch.nan
            memory[:, :, : max(0, column - heads.window + 1) if heads.window else 0] = torch.nan
        layer = memories.unflatten(3, (PAGES, PAGE)).permute(3, 0, 1, 2, 4, 5).flip(0)
        self.pool = torch.stack([layer, layer], 2).to(dtype or memories.dtype).contiguous()
        self.places = [
            (at, column + row) for at, (column, count) in enumerate(spans) for row in range(count)
        ]
        table = [(2 * PAGES * at, column, spans[at][1] <= 3) for at, column in self.places]
        pages = [
            address
            for at in range(len(spans))
            for page in range(PAGES)
            for address in (0, self.pool[-1 - page, at].data_ptr())
        ]
        tiles = [
            (self.places.index((at, column + row)), min(TILE, count - row))
            for at, (column, count) in enumerate(spans)
            for row in range(0, count if count > 3 else 0, TILE)
        ]
        apart = all(count == 1 for _, count in spans)
        on_device = functools.partial(torch.tensor, dtype=torch.long, device=memories.device)
        self.rows = Rows(
            on_device([*table, (0, -1, apart)]).T.contiguous(),
            on_device(pages),
            on_device([*tiles, (0, 0)]).T.contiguous()[:, : 0 if apart else None],
            sum(alone for *_, alone in table) + 1,
            apart,
            splits,
            dtype is not None,
        )

    def memories(self, layer=1):
        return self.pool[:, :, layer].double().flip(0).permute(1, 2, 3, 0, 4, 5).flatten(3, 4)


APART = [(0, 1), (300, 1), (256, 1)]
DRAFTS = [(127, 3), (0, 2)]
MIXED = [(260, 1), (127, 2), (0, 11), (250, 140)]


@pytest.mark.parametrize(
    ("heads", "turning", "has_norms", "spans", "splits"),
    [
        (AttentionSpec(8, 2, 128), 128, False, APART, 1),
        (AttentionSpec(3, 1, 64, window=150), 64, True, APART, 4),
        (AttentionSpec(18, 1, 16), 0, False, DRAFTS, 2),
        (AttentionSpec(2, 2, 24, window=5, softcap=2.0), 12, True, [(126, 3), (120, 40)], 1),
        (AttentionSpec(2, 1, 16), 16, False, MIXED, 2),
        (AttentionSpec(1, 1, 16, window=300), 0, True, [(370, 40)], 1),
    ],
)
def test_attend(setup, heads, turning, has_norms, spans, splits):
    ops, random = setup
    norms = [Norm(random(heads.head_dim) / 4, 1e-5, 1.0) if has_norms else None for _ in range(2)]
    heads = replace(heads, scale=heads.head_dim**-0.5, query_norm=norms[0], key_norm=norms[1])
    heads = replace(heads, sinks=3 * random(heads.num_heads) if has_norms else None)
    paged = Paged(random, heads, spans, splits)
    expected_memories, rows = paged.memories(), len(paged.places) + 1
    other_layer = paged.memories(0)
    qkv = random(1, rows, (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim)
    angles = random(1, rows, turning)
    rotation = (angles.cos(), angles.sin()) if turning else None

    found = ops.attend(qkv, rotation, paged.heads, paged.rows)
    assert_near(found[0, :-1], attended(qkv, rotation, heads, expected_memories, paged.places))
    assert found.isfinite().all()
    assert_near(paged.memories().nan_to_num(1).to(qkv.dtype), expected_memories.nan_to_num(1))
    assert torch.equal(paged.memories(0).nan_to_num(), other_layer.nan_to_num())


@pytest.mark.parametrize("width", [24, 32])
def test_attend_to_fp8(setup, width):
    ops, random = setup
    heads, fp8 = AttentionSpec(2, 1, width, scale=0.2), torch.float8_e4m3fn
    paged = Paged(random, heads, [(140, 1), (120, 20)], dtype=fp8)
    qkv = random(1, 22, 4 * width).to(fp8).to(random(1).dtype)
    qkv[0, 20, -4:] = torch.tensor([-1000, 0.003, 1.0625, 17.25])
    rounded = qkv.clamp(-448, 448).to(fp8)
    expected_memories = paged.memories()
    found = ops.attend(qkv, None, paged.heads, paged.rows)
    assert_near(found[0, :-1], attended(rounded, None, heads, expected_memories, paged.places))
    assert torch.equal(paged.memories().nan_to_num(), expected_memories.nan_to_num())


def test_the_likeliest_tokens_are_rescored(setup):
    ops, random = setup
    x, weight, bias = random(1, 2, 40), random(2100, 40) / 2, random(2100)
    exact = x.double() @ weight.double().T + bias.double()
    coarse = (exact + 0.2 * torch.rand_like(exact)).to(x.dtype)
    found = ops.rescore(coarse.clone(), x, weight, bias)
    is_near = exact > exact.amax(-1, keepdim=True) - 0.7
    assert (found - exact)[is_near].abs().max() <= 2 * exact.max() * torch.finfo(x.dtype).eps + 1e-5
    assert 0 < (found != coarse).sum() <= 64


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 128, 8), (50, 6, 3)])
def test_a_mixtures_way_to_its_experts_and_back(setup, tokens, experts, top_k):
    ops, random = setup
    if ops.mixture is None:
        pytest.skip("a CPU takes experts one by one")
    logits, x = 3 * random(tokens, experts), random(tokens, 1030)
    best = logits.double().softmax(-1).topk(top_k).values
    for normalizes in False, True:
        shares, choices = ops.mixture.route(logits, top_k, normalizes, logits.dtype)
        assert_near(shares, best / best.sum(-1, keepdim=True) if normalizes else best)
        assert torch.equal(logits.gather(1, choices), logits.topk(top_k).values)
    spoiled, real = ops.mixture.route(logits[:1] * torch.nan, top_k, True, FLOAT)
    assert spoiled.isnan().all() and real.max() < experts

    choices[0, -1] = experts + 1
    rows, bounds, places = ops.mixture.spread(x, choices, experts)
    ordered, order = choices.flatten().sort(stable=True)
    assert torch.equal(rows, x[order // top_k])
    assert bounds.tolist() == [(ordered < expert).sum() for expert in range(experts + 1)]
    outputs = random(*rows.shape)
    outputs[-1] = torch.nan  # The row of the pair that has no expert.
    by_pair = outputs[order.argsort()]
    expected = (by_pair.double().nan_to_num().view(tokens, top_k, -1) * shares[..., None]).sum(1)
    assert_near(ops.mixture.collect(outputs, places, choices, shares, experts), expected)
    router = random(experts, 1030) / 30
    assert_near(ops.mixture.score(x[:3], router), x[:3].double() @ router.double().T)


@pytest.mark.parametrize(
    ("count", "rank", "spans", "splits"), [(20, 32, APART, 2), (3, 24, [(130, 1), (120, 24)], 1)]
)
def test_attend_to_latents(setup, count, rank, spans, splits):
    """They are keys that are their own values, and a page has them once."""
    ops, random = setup
    heads = AttentionSpec(count, 1, rank + 8, scale=0.2)
    paged = Paged(random, heads, spans, splits)
    memories = paged.memories()
    values, memories[:, 1] = memories[:, 1].clone(), memories[:, 0]
    qkv = random(1, len(paged.places) + 1, count + 2, heads.head_dim)
    qkv[:, :, -1] = qkv[:, :, -2]
    found = ops.attend(qkv.flatten(2), None, replace(paged.heads, latent_dim=rank), paged.rows)
    expected = attended(qkv.flatten(2), None, heads, memories, paged.places)
    assert_near(found[0, :-1], expected.unflatten(1, (count, -1))[..., :rank].flatten(1))
    assert found.isfinite().all()
    memories[:, 1] = values
    assert torch.equal(paged.memories().nan_to_num(), memories.nan_to_num())
