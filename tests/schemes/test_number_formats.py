"""Levels and steps against PyTorch's own types, and against what the engines do at load."""

from typing import get_args

import pytest
import torch

from saliq.formats.registry import COMPRESSED_TENSORS
from saliq.recipe.efforts import AWQ, RTN, STANDARD
from saliq.schemes import SchemeName
from saliq.schemes.minifloat import E2M1, E4M3
from saliq.schemes.named import SCHEMES
from saliq.solver.solve import solve
from saliq.solver.statistics import Accumulator

FP8 = torch.float8_e4m3fn
LAYOUT = COMPRESSED_TENSORS.layout


def test_the_command_line_knows_every_scheme():
    assert get_args(SchemeName) == tuple(SCHEMES)


def test_e4m3_is_pytorchs():
    every = torch.arange(256, dtype=torch.uint8)
    levels = every.view(FP8).float()
    torch.testing.assert_close(E4M3.levels(every), levels, rtol=0, atol=0, equal_nan=True)
    ordered = levels[levels.isfinite()].sort().values
    values = torch.cat((ordered, (ordered[1:] + ordered[:-1]) / 2, 300 * torch.randn(999)))
    expected = values.clamp(-448, 448).to(FP8).float()
    assert torch.equal(E4M3.rounded(values), expected)
    assert torch.equal(E4M3.codes(values).view(FP8).float(), expected)


def test_e2m1_rounds_ties_to_even_codes():
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert E2M1.levels(torch.arange(16, dtype=torch.uint8)).tolist() == sizes + [-s for s in sizes]
    values = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, 99, -0.1, -0.4, -99])
    assert E2M1.codes(values).tolist() == [0, 1, 2, 2, 4, 4, 6, 6, 7, 7, 0, 9, 15]


def solved(name, effort=STANDARD):
    """Rows and groups of very uneven size, one of them all zeros."""
    torch.manual_seed(0)
    weight = 0.02 * torch.randn(384, 256) * torch.randn(256).exp()
    weight[128:256] *= 0.3
    weight[:128, 0] = 0
    tokens = torch.randn(600, 384) @ (torch.eye(384) + 0.1 * torch.randn(384, 384))
    accumulator = Accumulator(weight, torch.float32)
    accumulator.add(tokens, None, None)
    scheme = SCHEMES[name].fitted_to(weight)
    quantized = solve(weight, accumulator.finish(), scheme, effort, None).quantized
    return quantized, float((tokens @ (quantized.dequantize().T - weight)).square().sum())


@pytest.mark.parametrize("name", ["fp8", "fp8-block", "nvfp4a16", "mxfp4", "w8a8", "w4afp8"])
def test_what_is_solved_is_what_is_stored(name):
    errors = {}
    for effort in (RTN, AWQ, STANDARD):
        weight, errors[effort] = solved(name, effort)
        decoded = LAYOUT.decode(LAYOUT.encode(weight, SCHEMES[name]), SCHEMES[name])
        assert torch.equal(decoded.dequantize(), weight.dequantize())
    assert errors[STANDARD] < 0.8 * errors[RTN] and errors[AWQ] <= errors[RTN]


def test_nvfp4_has_no_step_that_marlin_takes_for_zero():
    stored = LAYOUT.encode(solved("nvfp4a16", RTN)[0], SCHEMES["nvfp4a16"])
    assert stored["weight_scale"].float().min() == 2**-6  # That of the zeros.


def test_fp8_blocks_survive_being_rounded_onto_powers_of_two():
    blocks = solved("fp8-block")[0].dequantize().view(2, 128, 3, 128)
    steps = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    assert torch.equal((blocks / steps).to(FP8).float() * steps, blocks)


def test_w4afp8_steps_survive_being_rounded_to_fp8():
    scheme, weight = SCHEMES["w4afp8"], solved("w4afp8")[0]
    for steps in (weight.steps, scheme.fold(weight, torch.rand(256) + 0.5).steps):
        steps = steps.float()[1:]
        unit = steps.amax(1, keepdim=True) / 448
        again = ((steps / unit).to(FP8).float() / 8).to(FP8).float() * 8 * unit
        torch.testing.assert_close(again, steps, rtol=2**-10, atol=0)


@pytest.mark.parametrize("name", ["fp8", "fp8-block", "nvfp4", "mxfp4a4", "w8a8"])
def test_silent_inputs_stay_zero_and_others_near(name):
    scheme, inputs = SCHEMES[name].inputs.reaching(100.0), torch.randn(3, 256)
    inputs[0] = 0
    rounded = scheme.rounded(inputs)
    assert not rounded[0].any()
    assert 0 < (rounded - inputs).norm() / inputs.norm() < (0.15 if scheme.bits == 4 else 0.04)
