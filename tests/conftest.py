import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this once, when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers on every run, whichever tests its process ran before."""
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    torch.manual_seed(0)  # For the fixtures that tests share, which come before `_seeded`.
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
