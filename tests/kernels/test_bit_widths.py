"""Products at other widths than 4: by whichever kernel is chosen."""

import pytest
import torch

from saliq import kernels
from saliq.kernels import choice
from saliq.kernels.cpu import matmul

from . import reference
from .reference import BFLOAT, DEVICES, FLOAT, HALF, assert_matches, random_weight

pytestmark = pytest.mark.parametrize("bits", [2, 3, 5, 6, 8])
CPU = torch.device("cpu")


def test_codes_take_their_width_and_come_back(bits):
    weight = random_weight(128, 96, 32, bits=bits)
    assert kernels.prepare(weight, CPU).tensors[0].nbytes == 128 * 96 * bits // 8
    odd = random_weight(67, 72, 24, bits=bits)
    restored = kernels.prepare(odd, CPU).restore()
    assert restored.bits == bits
    assert all(map(torch.equal, restored.tensors, odd.tensors))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "shape", [(130, 384, 128), (67, 96, 32), (64, 48, 16), (9, 40, 40)], ids=str
)
def test_products_and_gradients(bits, shape, device):
    for rows, dtype in ((1, FLOAT), (2, HALF), (7, BFLOAT), (33, FLOAT), (130, FLOAT)):
        weight = random_weight(*shape, BFLOAT if rows == 7 else HALF, device=device, bits=bits)
        packed, bias = kernels.prepare(weight, device), torch.randn(shape[0], device=device)
        x = torch.randn(rows, shape[1], device=device).to(dtype).requires_grad_()
        result, bias = kernels.linear(x, packed, bias.to(dtype)), bias.to(dtype)
        assert_matches(result, reference.product(x, weight, bias), dtype)
        result.backward(gradient := torch.randn_like(result))
        assert_matches(x.grad, gradient.double() @ reference.dense(weight), dtype)
        if shape[2] % 32 == 0:
            assert kernels.kernel_name(packed, rows, dtype) != choice.PORTABLE.name


def test_only_narrow_codes_meet_rounded_inputs(bits):
    weight = random_weight(520, 512, 64, bits=bits)
    packed = kernels.prepare(weight, CPU)
    rounds = bits < 8 and matmul.can_round(matmul.load_library(matmul.SOURCE))
    for rows in (1, 2, 7):
        assert kernels.kernel_name(packed, rows, FLOAT) == ("cpu-int8" if rounds else "cpu-exact")
        x = torch.randn(rows, 512)
        x[-1, -5] *= 50
        tolerance = 0.012 if rounds else None
        assert_matches(kernels.linear(x, packed), reference.product(x, weight), FLOAT, tolerance)
