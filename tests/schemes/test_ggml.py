"""llama.cpp's block types, against the gguf library's own reading of the bytes."""

import gguf
import pytest
import torch

from saliq.formats import gguf_blocks
from saliq.recipe.efforts import AWQ, RTN, STANDARD
from saliq.schemes.ggml import TYPES
from saliq.schemes.integer import IntegerScheme
from saliq.solver.solve import solve
from saliq.solver.statistics import Accumulator

each_type = pytest.mark.parametrize("scheme", TYPES.values(), ids=TYPES)


def problem():
    torch.manual_seed(0)
    weight = 0.02 * torch.randn(512, 48)
    inputs = torch.randn(2000, 64) @ torch.randn(64, 512) / 8 + torch.randn(2000, 512)
    (accumulator := Accumulator(weight, torch.float32)).add(inputs, None, None)
    return weight, inputs, accumulator.finish()


def in_the_library(rows, scheme):
    return torch.tensor(gguf.dequantize(rows.numpy(), gguf.GGMLQuantizationType[scheme.name]))


def error_in(scheme):
    weight, inputs, statistics = problem()
    miss = weight - solve(weight, statistics, scheme, STANDARD, None).quantized.dequantize().T
    return float((inputs @ miss).square().sum())


@each_type
@pytest.mark.parametrize("effort", [RTN, AWQ, STANDARD], ids=lambda effort: effort.name)
def test_what_is_solved_is_what_is_stored(scheme, effort):
    weight, _, statistics = problem()
    weight[:, 0], weight[:, 1], weight[:, 2] = 0, weight[:, 1].abs(), -weight[:, 2].abs()
    weight[:, 3] *= 1e-6
    weight[5, 4] = 300
    solved = solve(weight, statistics, scheme, effort, None).quantized
    for quantized in (solved, scheme.fold(solved, torch.linspace(0.3, 3, 48))):
        rows, values = gguf_blocks.encode(quantized, scheme), quantized.dequantize()
        peaks = values.abs().amax(1, keepdim=True)
        assert ((in_the_library(rows, scheme) - values).abs() <= 1e-6 * peaks).all()
        decoded = gguf_blocks.decode(rows, scheme)
        torch.testing.assert_close(decoded.tensors, quantized.tensors, rtol=0, atol=0)


@each_type
@pytest.mark.filterwarnings("ignore:invalid value")
def test_any_bytes_are_read_as_the_library_does(scheme):
    torch.manual_seed(0)
    rows = torch.randint(256, (64, scheme.row_bytes(512)), dtype=torch.uint8)
    is_sound = torch.tensor([gguf_blocks.is_finite(row[None], scheme) for row in rows])
    assert torch.equal(is_sound, in_the_library(rows, scheme).isfinite().all(1))
    rows = rows[is_sound]
    assert len(rows) > 8
    torch.testing.assert_close(gguf_blocks.values(rows, scheme), in_the_library(rows, scheme))


@each_type
def test_the_stated_error_is_the_solvers(scheme):
    assert error_in(scheme) / error_in(IntegerScheme(4, 32)) == pytest.approx(
        scheme.error, rel=0.15
    )


@each_type
def test_a_fold_within_its_bounds_adds_little_error(scheme):
    weight, _, statistics = problem()
    solved = solve(weight, statistics, scheme, RTN, None).quantized
    _, most = scheme.fold_bounds(solved)
    added = scheme.fold(solved, most).dequantize() * most[:, None] - solved.dequantize()
    assert added.square().sum() < 0.1 * (weight.T - solved.dequantize()).square().sum()
