"""The fused loops against their PyTorch definition."""

from dataclasses import replace

import pytest
import torch

from saliq.schemes.affine import Affine
from saliq.schemes.floats import Fp8, Mxfp4, Nvfp4
from saliq.schemes.ggml import TYPES
from saliq.schemes.inputs import Fp8Inputs, Int8Inputs, Mxfp4Inputs, Nvfp4Inputs
from saliq.schemes.integer import Int4ForFp8, IntegerScheme
from saliq.solver import grid
from saliq.solver.loops import native, reference

GPU = torch.cuda.is_available()
SCHEME = IntegerScheme(4)
# Inputs, outputs and group width: tile edges, an odd width, and one group to a row.
SHAPES = [(64, 64, 32), (96, 136, 48), (72, 8, 72)]
WIDE = (512, 8, 256)


# Without a GPU, Triton's interpreter runs the kernels.
@pytest.fixture(
    params=["c", pytest.param("triton", marks=pytest.mark.gpu if GPU else pytest.mark.slow)]
)
def fused(request):
    """A module of loops, and the device that it runs on."""
    if request.param == "c":
        assert native.is_available()
        return native, "cpu"
    pytest.importorskip("triton")
    from saliq.solver.loops import gpu

    return gpu, "cuda" if GPU else "cpu"


def problem(inputs, outputs, width):
    torch.manual_seed(inputs)
    weight = torch.randn(inputs, outputs)
    weight[:, 1] = 0
    weight[:, 2] = weight[:, 2].abs()
    return weight, grid.candidates(weight, IntegerScheme(4, width))


@pytest.mark.parametrize("shape", [*SHAPES, WIDE])
def test_extremes(fused, shape):
    loops, device = fused
    weight, _ = problem(*shape)
    scales = torch.rand(5, len(weight)) + 0.5
    actual = loops.extremes(weight.to(device), scales.to(device), shape[2])
    expected = reference.extremes(weight, scales, shape[2])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("shape", SHAPES)
def test_residual(fused, shape):
    loops, device = fused
    weight, grids = problem(*shape)
    given = weight, grids.steps[-1], grids.zeros[-1]
    actual = loops.residual(*(tensor.to(device) for tensor in given), SCHEME)
    torch.testing.assert_close(actual.cpu(), reference.residual(*given, SCHEME))


@pytest.mark.parametrize("shape", [*SHAPES, WIDE])
def test_weighted_errors(fused, shape):
    loops, device = fused
    weight, grids = problem(*shape)
    given = weight, torch.rand(len(weight)), *grids
    actual = loops.weighted_errors(*(tensor.to(device) for tensor in given), SCHEME)
    torch.testing.assert_close(
        actual.cpu(), reference.weighted_errors(*given, SCHEME), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize(
    "scheme",
    [SCHEME, IntegerScheme(steps_fit_bfloat16=True), Nvfp4(global_scale=64), Mxfp4(), Int4ForFp8()],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_refit(fused, shape, scheme):
    _, outputs, width = shape
    torch.manual_seed(0)
    levels = torch.randint(-8, 8, (width, outputs)).float()
    levels[:, 0] = 0
    diagonal = torch.rand(width) + 1
    pulls, errors = 0.01 * torch.randn(2, width, outputs)
    given = pulls, levels, levels * diagonal[:, None], diagonal, torch.full([outputs], 0.25), errors

    def run(loops, device):
        tensors = [tensor.to(device, copy=True) for tensor in given]
        loops.refit(*tensors, scheme)
        return [tensor.cpu() for tensor in tensors]

    torch.testing.assert_close(run(*fused), run(reference, "cpu"))


@pytest.mark.parametrize("is_full", [True, False])
@pytest.mark.parametrize("shape", [*SHAPES, (256, 24, 128)])
def test_sweep(fused, shape, is_full):
    weight, grids = problem(*shape)
    inputs = min(len(weight), fused[0].SWEEP_WIDTH) if is_full else 17
    order = torch.randperm(len(weight))[:inputs]
    coupling = 0.1 * torch.randn(inputs + 16, inputs + 16)

    def run(loops, device):
        targets = (weight[order] * 1.01).to(device)
        codes = torch.full(targets.shape, 99, dtype=torch.uint8, device=device)
        window = coupling.to(device)[3 : 3 + inputs, 3 : 3 + inputs]
        rest = [t.to(device) for t in (grids.steps[0], grids.zeros[0], order // shape[2])]
        loops.sweep(targets, weight[order].to(device), window, *rest, codes, SCHEME)
        return codes.cpu(), targets.cpu()

    torch.testing.assert_close(run(*fused), run(reference, "cpu"))


@pytest.mark.parametrize(
    "scheme",
    [
        *(Nvfp4(), Fp8(group_size=16), Affine(4, 16), TYPES["Q2_K"], TYPES["Q3_K"]),
        replace(TYPES["IQ4_XS"], group_size=16),
    ],
)
def test_other_levels(fused, scheme):
    torch.manual_seed(0)
    weight = torch.randn(32, 72) * torch.randn(32, 72).mul(2).exp()
    steps, zeros = (tensor.contiguous() for tensor in grid.candidates(weight, scheme))
    steps[0] /= 2  # So that some are clipped.
    importance, coupling = torch.rand(32), 0.1 * torch.randn(32, 32)

    def run(loops, device):
        given, cost, step, zero = (t.to(device) for t in (weight, importance, steps, zeros))
        targets, codes = given.clone(), torch.zeros_like(given, dtype=torch.uint8)
        groups = torch.arange(32, device=device) // 16
        loops.sweep(targets, given, coupling.to(device), step[0], zero[0], groups, codes, scheme)
        residual = loops.residual(given, step[0], zero[0], scheme)
        return codes, targets, residual, loops.weighted_errors(given, cost, step, zero, scheme)

    expected = run(reference, "cpu")
    torch.testing.assert_close(run(*fused), expected, rtol=1e-3, atol=1e-4, check_device=False)


def test_refit_and_sweep_of_a_stack(fused):
    torch.manual_seed(0)
    # The second of two groups in each of three matrices, as the solver views them.
    levels = torch.randint(-8, 8, (3, 2, 24, 40)).float()
    diagonals = torch.rand(3, 2, 24) + 1
    couplings = 0.1 * torch.randn(3, 2, 24, 24)
    steps, zeros = torch.rand(3, 2, 40) / 4 + 0.1, torch.full((3, 2, 40), 8.0)
    pulls, errors = 0.01 * torch.randn(3, 24, 40), 0.01 * torch.randn(3, 2, 24, 40)
    codes = torch.zeros(3, 2, 24, 40, dtype=torch.uint8)
    given = levels, levels * diagonals[..., None], diagonals, steps, errors, couplings, codes

    def run(loops, device):
        whole = [tensor.to(device, copy=True) for tensor in (*given, pulls, zeros)]
        level, response, diagonal, step, error, coupling, code = (t[:, 1] for t in whole[:7])
        groups = torch.ones(24, dtype=torch.long, device=device).expand(3, 24)
        loops.refit(whole[7], level, response, diagonal, step, error, SCHEME)
        loops.sweep(whole[7], level, coupling, whole[3], whole[8], groups, code, SCHEME)
        return [tensor.cpu() for tensor in whole]

    torch.testing.assert_close(run(*fused), run(reference, "cpu"))


@pytest.mark.parametrize(
    "scheme",
    [
        Int8Inputs(),
        Fp8Inputs(),
        Fp8Inputs(128),
        Nvfp4Inputs(),
        Nvfp4Inputs(16, 32.0),
        Mxfp4Inputs(),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_are_rounded_in_triton_as_in_pytorch(scheme, dtype):
    pytest.importorskip("triton")
    from saliq.solver.loops import gpu_inputs

    device = "cuda" if GPU else "cpu"
    inputs = (torch.randn(2, 2, 2176) * torch.randn(2176).exp()).to(device, dtype)
    inputs[0, 0] = 0
    scale = (torch.rand(2176) + 0.5).to(device)
    expected = scheme.rounded(inputs / scale) * scale
    assert torch.equal(gpu_inputs.rounded_under(scheme, scale, inputs, torch.float32), expected)
