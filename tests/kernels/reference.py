"""Random specs, and the one float64 product that every kernel must match."""

import pytest
import torch

from saliq.schemes.weight import QuantizedWeight

GPU = torch.cuda.is_available()

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# A row's relative error. A kernel may round the step, the weight and the result, by half an
# epsilon each; float32 instead shows the rounding of its long sums.
TOLERANCE = {HALF: torch.finfo(HALF).eps, BFLOAT: torch.finfo(BFLOAT).eps, FLOAT: 1e-5}


def random_weight(outputs, inputs, width, step_dtype=HALF, symmetric=False, device="cpu", bits=4):
    groups = (outputs, inputs // width)
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8, device=device)
    steps = (0.01 * (0.5 * torch.randn(groups, device=device)).exp()).to(step_dtype)
    zeros = torch.randint(1 << bits, groups, dtype=torch.uint8, device=device)
    return QuantizedWeight(codes, steps, zeros.fill_(1 << bits - 1) if symmetric else zeros, bits)


def dense(weight):
    width = weight.group_width
    zeros, steps = (t.double().repeat_interleave(width, 1) for t in (weight.zeros, weight.steps))
    return (weight.codes.double() - zeros) * steps


def product(x, weight, bias=None):
    result = x.double() @ dense(weight).to(x.device).T
    return result if bias is None else result + bias.double()


def grouped_product(x, weights, bounds):
    result = x.new_zeros(len(x), weights[0].out_features, dtype=torch.float64)
    for weight, start, stop in zip(weights, bounds, bounds[1:], strict=False):
        result[start:stop] = product(x[start:stop], weight)
    return result


def assert_matches(actual, expected, dtype, tolerance=None):
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    errors = (actual.double() - expected).norm(dim=-1)
    allowed = (tolerance or TOLERANCE[dtype]) * expected.norm(dim=-1)
    assert (errors <= allowed).all(), f"{(errors / allowed).max():.3g} times the tolerance"


def poison_free_memory(shape, dtype, device):
    """The allocator reuses this block for the result, where a missed element then shows."""
    torch.full(shape, torch.nan, dtype=dtype, device=device)
