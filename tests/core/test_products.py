import pytest
import torch

from saliq.core import products


@pytest.mark.gpu
def test_bfloat16_products_add_to_a_part_of_a_float32_total():
    left, right = torch.randn(2, 96, 64, device="cuda").bfloat16()
    total = torch.randn(80, 80, device="cuda")
    expected = total.clone()
    expected[8:72, :64] -= (left.double().T @ right.double()).float()
    products.add_product(total[8:72, :64], left.T, right, -1)
    torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_a_stack_of_bfloat16_products_adds_to_a_float32_total():
    bands = torch.randn(96, 3, 64, device="cuda").bfloat16().transpose(0, 1)
    total = torch.randn(3, 64, 64, device="cuda")
    expected = total + (bands.double().mT @ bands.double()).float()
    products.add_product(total, bands.mT, bands)
    torch.testing.assert_close(total, expected, rtol=1e-4, atol=1e-4)


def test_a_stack_adds_as_its_matrices_do_where_products_are_not_widened():
    bands = torch.randint(-2, 3, (24, 3, 16)).bfloat16().transpose(0, 1)
    total = torch.ones(3, 16, 16)
    products.add_product(total, bands.mT, bands)
    assert torch.equal(total, 1 + bands.float().mT @ bands.float())
