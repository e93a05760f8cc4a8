"""Random specs, and the one float64 product that every kernel must match."""

from dataclasses import replace

import pytest
import torch

from saliq.kernels.fused_ops import ACTIVATIONS
from saliq.schemes.inputs import Fp8Inputs, Int8Inputs
from saliq.schemes.minifloat import E2M1, E4M3
from saliq.schemes.weight import FloatLevels, QuantizedWeight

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


INTEGERS = tuple(f"int{bits}" for bits in range(2, 9))
# With their groups. 0 is a step for each output.
WEIGHTS_ONLY = {"nvfp4a16": 16, "mxfp4": 32, "fp8-weights": 128}
BYTE_INPUTS = {"fp8": 0, "w8a8": 0, "w4afp8": 128}


def weight_in(scheme, outputs, inputs, device="cpu"):
    """Steps are far from 1, where a careless conversion would lose them."""
    width = (WEIGHTS_ONLY | BYTE_INPUTS).get(scheme, 64) or inputs
    width = inputs if inputs % width else width
    bits = int(scheme[-1]) if scheme in INTEGERS else 4 if "4" in scheme else 8
    weight = random_weight(outputs, inputs, width, HALF, scheme not in INTEGERS, device, bits)
    steps = weight.steps.float() * (1 + torch.rand_like(weight.steps.float())) / (1 << bits)
    if scheme in INTEGERS:
        return replace(weight, steps=(4 * steps).half())
    rounding = {"fp8": Fp8Inputs(), "w4afp8": Fp8Inputs(), "w8a8": Int8Inputs()}.get(scheme)
    if scheme.startswith("w"):
        return replace(weight, steps=steps, inputs=rounding)
    weight = replace(weight, zeros=0 * weight.zeros, inputs=rounding)
    if bits == 8:
        codes = torch.where(weight.codes & 127 == 127, 0, weight.codes)
        return replace(weight, codes=codes, steps=steps / 8, levels=FloatLevels(E4M3))
    weight = replace(weight, levels=FloatLevels(E2M1))
    if scheme == "mxfp4":
        return replace(weight, steps=(8 * steps).log2().round().exp2())
    stored = E4M3.rounded(torch.rand_like(steps).mul(18).sub(9).exp2())
    return replace(weight, steps=stored / 7777.0, global_scale=7777.0)


def _float_levels(codes, bits):
    if bits == 8:
        return codes.contiguous().view(torch.float8_e4m3fn).double()
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=codes.device)
    return torch.cat([sizes, -sizes])[codes.long()]


def dense(weight):
    width = weight.group_width
    zeros, steps = (t.double().repeat_interleave(width, 1) for t in (weight.zeros, weight.steps))
    if isinstance(weight.levels, FloatLevels):
        return _float_levels(weight.codes, weight.bits) * steps
    return (weight.codes.double() - zeros) * steps


def rounded(x, weight):
    """On the CPU, since a GPU's PyTorch divides by a constant through its reciprocal."""
    return x if weight.inputs is None else weight.inputs.rounded(x.cpu()).to(x.device)


def product(x, weight, bias=None):
    result = rounded(x, weight).double() @ dense(weight).to(x.device).T
    return result if bias is None else result + bias.double()


def grouped_product(x, weights, bounds):
    result = x.new_zeros(len(x), weights[0].out_features, dtype=torch.float64)
    for weight, start, stop in zip(weights, bounds, bounds[1:], strict=False):
        result[start:stop] = product(x[start:stop], weight)
    return result


def gated(both, activation):
    gate, up = both.chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def assert_matches(actual, expected, dtype, tolerance=None):
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    errors = (actual.double() - expected).norm(dim=-1)
    allowed = (tolerance or TOLERANCE[dtype]) * expected.norm(dim=-1)
    assert (errors <= allowed).all(), f"{(errors / allowed).max():.3g} times the tolerance"


def poison_free_memory(shape, dtype, device):
    """The allocator reuses this block for the result, where a missed element then shows."""
    torch.full(shape, torch.nan, dtype=dtype, device=device)
