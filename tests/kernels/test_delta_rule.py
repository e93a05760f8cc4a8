"""The gated delta rule against float64: in C, and in Triton on a GPU or through its interpreter."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from saliq.kernels.fused_ops import LAG, DeltaSpec, DeltaWeights, Rows

from .fused_setup import assert_near

# Triton's interpreter warns of the infinities that a GPU takes in silence.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FIRST_CELL, CELLS_PER_PAGE = 2, 3


def expected_outputs(wide, narrow, spec, weights):
    """For a whole sequence, whose inputs are not interleaved."""
    wide, narrow = wide.cpu().double(), narrow.cpu().double()
    taps, log_rates, biases, gains = (one.cpu().double() for one in weights.tensors)
    mixed, gates = wide.tensor_split([len(taps)], 1)
    padded = functional.pad(mixed.T, (spec.taps - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, taps, groups=len(taps))).T
    both, values = mixed.tensor_split([2 * spec.key_heads * spec.key_dim], 1)
    both = both.unflatten(1, (2, spec.key_heads, -1))
    both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    queries, keys = both.repeat_interleave(spec.value_heads // spec.key_heads, 2).unbind(1)
    strengths, steps = narrow.chunk(2, 1)
    decays = (-log_rates.exp() * functional.softplus(steps + biases)).exp()
    state, read = wide.new_zeros(spec.value_heads, spec.key_dim, spec.value_dim), []
    for at, value in enumerate(values.unflatten(1, (spec.value_heads, -1))):
        state = state * decays[at, :, None, None]
        change = strengths[at, :, None].sigmoid() * (value - (keys[at, :, None] @ state)[:, 0])
        state = state + keys[at, :, :, None] * change[:, None]
        read.append((queries[at, :, None] @ state)[:, 0] / spec.key_dim**0.5)
    normalized = functional.rms_norm(torch.stack(read), gains.shape, gains, weights.epsilon)
    return normalized.flatten(1) * functional.silu(gates)


def interleaved(x, widths, key_heads):
    parts = [part.unflatten(1, (key_heads, -1)) for part in x.split(widths, 1)]
    return torch.cat(parts, 2).flatten(1)


class Layer:
    """Sequences by number, each with cells that begin as anything."""

    def __init__(self, setup, sizes, is_interleaved=False):
        self.ops, self.random = setup
        like = self.random(1)
        spec = DeltaSpec(*sizes, like.dtype, FIRST_CELL)
        page_bytes = CELLS_PER_PAGE * spec.cell_bytes + 64
        self.spec = replace(spec, page_elements=page_bytes // like.dtype.itemsize)
        self.widths = 2 * [spec.key_heads * spec.key_dim] + 2 * [spec.value_heads * spec.value_dim]
        rates = torch.linspace(-6, 2, spec.value_heads).to(like)
        taps, biases = self.random(sum(self.widths[:3]), 1, spec.taps), self.random(len(rates))
        gains = self.random(spec.value_dim)
        self.weights = DeltaWeights(taps, rates, biases, gains, 1e-3, is_interleaved)
        self.pages = torch.full((3, 3, page_bytes), 255, dtype=torch.uint8, device=like.device)
        self.inputs = [self.new_inputs(0) for _ in self.pages]
        self.settled = [0] * len(self.pages)

    def new_inputs(self, count):
        return self.random(count, sum(self.widths) + 2 * self.spec.value_heads)

    def check(self, *spans, is_rehearsal=False, make=None):
        """Each span is a sequence, a column, a number of tokens, and how many stay unsettled."""
        columns, table, given, expected = [], [], [], []
        for number, column, count, unsettled in spans:
            given.append((make or self.new_inputs)(count))
            whole = torch.cat([self.inputs[number][:column], given[-1]])
            parts = whole.tensor_split([sum(self.widths)], 1)
            expected.append(expected_outputs(*parts, self.spec, self.weights)[column:])
            kept = -1 if is_rehearsal else max(self.settled[number], column + count - unsettled)
            table.append([len(columns), count, 3 * number, self.settled[number], kept])
            columns += range(column, column + count)
            if not is_rehearsal:
                self.inputs[number], self.settled[number] = whole, kept
        wide, narrow = torch.cat(given).tensor_split([sum(self.widths)], 1)
        if self.weights.is_interleaved:
            wide = interleaved(wide, self.widths, self.spec.key_heads)
            narrow = interleaved(narrow, self.spec.value_heads, self.spec.key_heads)
        addresses = [page.data_ptr() for page in self.pages.flatten(0, 1)]
        numbers = [3 * [columns], addresses, [*zip(*table, 5 * [0], strict=True)]]
        by_row, pages, by_span = (torch.tensor(one, device=wide.device) for one in numbers)
        rows = Rows(by_row, pages, by_row[:2, :0], 0, False, spans=by_span)
        found = self.ops.recur(wide[None], narrow[None], self.spec, self.weights, rows)
        # A state gathers the rounding of all its tokens.
        assert_near(found[0].cpu(), torch.cat(expected), roundings=3)


@pytest.mark.parametrize(
    ("sizes", "is_interleaved"),
    [((2, 4, 24, 70, 4), False), ((2, 6, 16, 16, 4), True), ((1, 2, 128, 128, 2), False)],
)
def test_prompts_and_steps_share_passes(setup, sizes, is_interleaved):
    layer = Layer(setup, sizes, is_interleaved)
    layer.check((0, 0, 1, 0), (1, 0, 37, 0))
    layer.check((1, 37, 1, 0), (0, 1, 2, 0), (2, 0, 16, 0))
    layer.check((2, 16, 17, 0), (0, 3, 1, 0))
    assert (layer.pages[:, 0, : FIRST_CELL * layer.spec.cell_bytes] == 255).all()
    assert (layer.pages[..., -64:] == 255).all()


def test_unsettled_tokens_can_be_taken_back(setup):
    layer = Layer(setup, (1, 2, 16, 32, 4))
    layer.check((0, 0, 3, LAG), (1, 0, 30, LAG))
    layer.check((0, 1, 1, 1), (1, 30 - LAG, LAG, LAG))
    layer.check((0, 1, 9, LAG), (1, 30, LAG, LAG - 1))
    layer.check((0, 10, 20, 2), (1, 33, 1, 1))
    layer.check((0, 29, 1, 0), (1, 33, 1, 0))


def test_a_rehearsal_changes_nothing(setup):
    layer = Layer(setup, (1, 2, 16, 16, 4))
    layer.check((0, 0, 20, 3))
    before = layer.pages.clone()
    layer.check((0, 19, 20, 0), (1, 0, 20, 0), is_rehearsal=True)
    assert torch.equal(layer.pages, before)


def test_a_repeated_token_is_as_exact_as_others(setup):
    """Equal keys that overwrite in full are the hardest case for the chunked form."""
    layer = Layer(setup, (1, 2, 16, 16, 4))
    token = layer.new_inputs(1)
    token[:, -4:-2] = 9
    layer.check((0, 0, 48, 0), make=lambda count: token.expand(count, -1))
