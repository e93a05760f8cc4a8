import pytest
import torch

from .fused_setup import setup  # noqa: F401


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
