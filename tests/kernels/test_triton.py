"""The Triton kernels, on a GPU or else through the interpreter."""

import pytest
import torch

from saliq import kernels
from saliq.kernels.spec import MatmulSpec
from saliq.kernels.weight import prepare_records

from . import reference
from .reference import BFLOAT, FLOAT, GPU, HALF, assert_matches, random_weight

pytest.importorskip("triton")
from saliq.kernels.triton import matmul

DEVICE = "cuda" if GPU else "cpu"
# The interpreter has no bfloat16 arithmetic.
BFLOAT_ON_GPU = pytest.param(BFLOAT, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "width", "height", "split"),
    [
        (1, 64, 128, 128, 16, 1),
        (17, 67, 384, 32, 16, 2),
        (33, 130, 200, 200, 32, 1),
        (65, 24, 576, 192, 64, 3),
        (3, 40, 72, 24, 16, 1),
    ],
)
@pytest.mark.parametrize("dtype", [HALF, BFLOAT_ON_GPU, FLOAT])
def test_product(rows, outputs, inputs, width, height, split, dtype):
    step_dtype = BFLOAT if split > 1 else HALF
    weight = random_weight(outputs, inputs, width, step_dtype, device=DEVICE)
    packed = prepare_records(weight)
    x = torch.randn(inputs, rows, device=DEVICE).to(dtype).T
    bias = torch.randn(outputs, device=DEVICE) if rows > 1 else None
    multiply = matmul.product(MatmulSpec.of(packed, rows, dtype), height, split)
    reference.poison_free_memory((rows, outputs), dtype, DEVICE)
    assert_matches(multiply(x, packed, bias), reference.product(x, weight, bias), dtype)


@pytest.mark.parametrize(
    ("bounds", "split"), [([0, 17, 17, 18, 40], 1), ([2, 2, 35, 35, 37], 2), ([0, 0, 0, 0, 0], 1)]
)
def test_grouped_product(bounds, split):
    weights = [random_weight(72, 256, 64, device=DEVICE) for _ in bounds[1:]]
    joined = kernels.stack([prepare_records(weight) for weight in weights]).joined
    x = torch.randn(40, 256, device=DEVICE).half()
    multiply = matmul.product(MatmulSpec.of(joined, 40, HALF, len(weights)), 16, split)
    actual = multiply(x, joined, torch.tensor(bounds, device=DEVICE))
    assert_matches(actual, reference.grouped_product(x, weights, bounds), HALF)


@pytest.mark.parametrize("shape", [(64, 256, 128), (67, 96, 32), (130, 200, 200)])
@pytest.mark.parametrize("step_dtype", [HALF, BFLOAT])
def test_expanding_is_exact(shape, step_dtype):
    weight = random_weight(*shape, step_dtype, device=DEVICE)
    actual = matmul.expand(prepare_records(weight), FLOAT)
    assert torch.equal(actual.double(), reference.dense(weight))
