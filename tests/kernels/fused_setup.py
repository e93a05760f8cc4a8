"""The fused ops of each kind, and how near they must come."""

import functools
import platform

import pytest
import torch

from saliq.core import native
from saliq.kernels.fused_ops import cpu, fused_ops_for

from .reference import BFLOAT, FLOAT, GPU, HALF

TOLERANCES = {FLOAT: 3e-6, HALF: 1.5e-3, BFLOAT: 1.2e-2}


@functools.cache
def without_wide_vectors(source):
    if platform.machine() != "x86_64":
        pytest.skip("the usual build is that already")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "cc -mno-avx2")
        return native._load(source)


@pytest.fixture(
    params=[
        *(("C", dtype) for dtype in TOLERANCES),
        *(("plain C", dtype) for dtype in TOLERANCES),
        ("triton", FLOAT),
        ("triton", HALF),
        pytest.param(("triton", BFLOAT), marks=pytest.mark.gpu),  # The interpreter has no bfloat16.
    ],
    ids=str,
)
def setup(request, monkeypatch):
    """The ops, and a maker of random tensors for them."""
    name, dtype = request.param
    device = torch.device("cuda" if GPU and name == "triton" else "cpu")
    if name == "C":
        ops = fused_ops_for(device, dtype)
    elif name == "plain C":
        monkeypatch.setattr(cpu, "load_library", without_wide_vectors)
        ops = cpu.NativeOps(without_wide_vectors(cpu.SOURCE), dtype)
    else:
        pytest.importorskip("triton")
        from saliq.kernels.fused_ops.gpu import TritonOps

        ops = TritonOps(device)
    return ops, lambda *shape: torch.randn(shape).to(device, dtype)


def assert_near(found, expected, roundings=1):
    errors = (found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert found.shape == expected.shape
    assert errors.max() < roundings * TOLERANCES[found.dtype]
