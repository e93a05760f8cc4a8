"""Records of every number format: what they hold, and their products by Triton and by PyTorch."""

from dataclasses import replace

import pytest
import torch

from saliq import kernels
from saliq.kernels import input_rounding
from saliq.kernels.spec import MatmulSpec
from saliq.kernels.weight import prepare_records
from saliq.schemes.inputs import Fp8Inputs, Int8Inputs, Mxfp4Inputs, Nvfp4Inputs

from . import reference
from .reference import (
    BFLOAT,
    BYTE_INPUTS,
    DEVICES,
    FLOAT,
    GPU,
    HALF,
    INTEGERS,
    WEIGHTS_ONLY,
    assert_matches,
    weight_in,
)

DEVICE = "cuda" if GPU else "cpu"
each_scheme = pytest.mark.parametrize("scheme", [*INTEGERS, *WEIGHTS_ONLY, *BYTE_INPUTS])


@each_scheme
@pytest.mark.parametrize("shape", [(67, 384), (1, 96)], ids=str)
def test_a_weight_comes_back_exactly(scheme, shape):
    weight = weight_in(scheme, *shape, DEVICE)
    restored = prepare_records(weight).restore()
    assert all(map(torch.equal, restored.tensors, weight.tensors))
    assert (restored.bits, restored.levels) == (weight.bits, weight.levels)
    assert restored.inputs is weight.inputs


@pytest.mark.parametrize(
    ("scheme", "bits"), [("int3", 3.375), ("nvfp4a16", 4.5), ("mxfp4", 4.5), ("fp8", 8.25)]
)
def test_the_bits_that_a_weight_takes(scheme, bits):
    assert 8 * prepare_records(weight_in(scheme, 64, 256)).tensors[0].nbytes == bits * 64 * 256


@each_scheme
def test_triton(scheme):
    matmul = pytest.importorskip("saliq.kernels.triton.matmul")
    weights = [weight_in(scheme, 72, 256, DEVICE) for _ in range(2)]
    stack = kernels.stack([prepare_records(weight) for weight in weights])
    assert_matches(matmul.expand(stack[1], FLOAT), reference.dense(weights[1]), FLOAT, 1e-6)
    x, bounds = torch.randn(5, 256, device=DEVICE), [1, 2, 4]
    multiply = matmul.product(MatmulSpec.of(stack.joined, 5, FLOAT, 2), 16, 2)
    actual = multiply(
        reference.rounded(x, weights[0]), stack.joined, torch.tensor(bounds, device=DEVICE)
    )
    assert_matches(actual, reference.grouped_product(x, weights, bounds), FLOAT)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scheme", [*WEIGHTS_ONLY, *BYTE_INPUTS])
def test_the_chosen_kernel_and_the_gradient(scheme, device):
    weight = weight_in(scheme, 130, 384, device)
    packed = kernels.prepare(weight, device)
    for rows in 1, 40, 300:
        x = torch.randn(rows, 384, device=device).to(BFLOAT)
        assert_matches(kernels.linear(x, packed), reference.product(x, weight), BFLOAT)
    result = kernels.linear(x.requires_grad_(), packed)
    assert_matches(result, reference.product(x.detach(), weight), BFLOAT)
    result.backward(gradient := torch.randn_like(result))
    assert_matches(x.grad, gradient.double() @ reference.dense(weight), BFLOAT)


def test_weights_whose_inputs_are_rounded_differently_are_not_joined():
    plain = weight_in("nvfp4a16", 64, 128)

    def rounded_under(scale):
        return prepare_records(replace(plain, inputs=Nvfp4Inputs(16, scale)))

    assert kernels.join([rounded_under(2.0), rounded_under(2.0)]).inputs.global_scale == 2
    assert kernels.join([rounded_under(2.0), rounded_under(4.0)]) is None


def varied_rows(width):
    x = torch.randn(4, width, device=DEVICE) * torch.randn(4, width, device=DEVICE).mul(2).exp()
    x[1], x[2, :64] = 0, 0
    return x.to(HALF)


@pytest.mark.parametrize(
    "scheme",
    [Int8Inputs(), Fp8Inputs(), Fp8Inputs(128), Nvfp4Inputs(16, 23.0), Mxfp4Inputs()],
    ids=str,
)
def test_one_kernel_rounds_inputs_as_their_scheme_does(scheme):
    rounding = pytest.importorskip("saliq.kernels.triton.rounding")
    x = varied_rows(2048 + 384)
    assert input_rounding._suits_kernel(scheme, x.shape[1])
    assert torch.equal(rounding.rounded(scheme, x).cpu(), scheme.rounded(x.cpu()).half())
    x[3, 5] = torch.nan
    assert not rounding.rounded(scheme, x)[3].isfinite().all()
