"""The kernel that makes inputs into 8-bit levels: on a GPU, and emulated on a CPU."""

import contextlib

import pytest
import torch
import transformers
from torch.nn import functional

from saliq.kernels import choice
from saliq.kernels.cuda import building, tuning
from saliq.kernels.cuda.rounding import Prelude, rounder
from saliq.kernels.fused_ops import ACTIVATIONS
from saliq.kernels.spec import MatmulSpec
from saliq.runtime import int8_tower
from saliq.schemes.inputs import Fp8Inputs, Int8Inputs
from saliq.vision.int8 import to_int8

from . import emulation
from .reference import BFLOAT, HALF

NOTHING, ON_GPU = Prelude(), pytest.param("cuda:0", marks=pytest.mark.gpu)


@pytest.fixture(params=["cpu", ON_GPU])
def rounded(request, tmp_path):
    """Gives the values that the levels stand for, and the sums."""
    device = torch.device(request.param)

    def rounded(scheme, x, prelude=NOTHING, *more):
        (rows, width), kind = x.shape, "fp8" if scheme.elements else "int8"
        weight = torch.float32, f"records-{kind}-float32", 64, width, width
        spec = MatmulSpec(device, *weight, rows, x.dtype, inputs=scheme)
        if device.type == "cuda" and not tuning.suits_bytes(spec, building.chip_of(device)):
            pytest.skip("needs another chip")
        with emulation.emulated(tmp_path) if device.type == "cpu" else contextlib.nullcontext():
            round_rows = rounder(spec, prelude)
        levels, steps, sums = (t.cpu() for t in round_rows(*(t.to(device) for t in (x, *more))))
        levels = levels.view(torch.float8_e4m3fn) if scheme.elements else levels
        values = (levels.float() * steps[:, None]).unflatten(1, (-1, 8, 2)).mT.flatten(1)
        assert not values[steps.isfinite(), width:].any()
        return values[:, :width], sums

    return rounded


@pytest.mark.parametrize("scheme", [Int8Inputs(), Fp8Inputs()], ids=["int8", "fp8"])
@pytest.mark.parametrize(("width", "dtype"), [(200, HALF), (4304, BFLOAT)])
def test_the_levels_are_the_schemes_own(rounded, scheme, width, dtype):
    x = (torch.randn(6, width) * torch.tensor([0, 1e-6, 1, 1, 1, 1e4])[:, None]).to(dtype)
    x[2] = (torch.arange(width) % 256 - 127.5) / 4  # Every level is a tie.
    assert torch.equal(rounded(scheme, x)[0], scheme.rounded(x))
    x[3, 5], x[4, -1] = torch.nan, -torch.inf
    finite = rounded(scheme, x)[0].isfinite()
    assert finite.all(1).tolist() == finite.any(1).tolist() == [True] * 3 + [False] * 2 + [True]


def assert_rounded_alike(values, expected):
    """A value's last bit may differ, and with it the level of one that is near a tie."""
    steps = expected.abs().amax(1, keepdim=True) / 127.5
    distances = (values - Int8Inputs().rounded(expected)).abs() / steps
    assert distances.max() < 1.2 and distances.mean() < 0.03


def test_after_a_sum_and_a_norm(rounded):
    x, addend = (3 + torch.randn(2, 5, 1160)).half()
    norm = torch.nn.LayerNorm(1160, eps=0.5).requires_grad_(False)
    norm.weight.normal_(), norm.bias.normal_()
    expected = functional.layer_norm(
        (x + addend).float(), [1160], *norm.half().float().parameters(), 0.5
    )
    values, sums = rounded(Int8Inputs(), x, Prelude(adds=True, normalizes=True), addend, norm)
    assert torch.equal(sums, x + addend)
    assert_rounded_alike(values, expected.half())


@pytest.mark.parametrize("activation", range(len(ACTIVATIONS)))
def test_after_an_activation(rounded, activation):
    x = 2 * torch.randn(3, 520).half()
    values, _ = rounded(Int8Inputs(), x, Prelude(activation=activation))
    assert_rounded_alike(values, ACTIVATIONS[activation](x.float()).half())


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), ON_GPU])
@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_fused_layers_give_what_the_modules_do(device, family, tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}VisionConfig")(
        hidden_size=64, intermediate_size=136, num_hidden_layers=3, num_attention_heads=2
    )
    encoder = getattr(transformers, f"{family}VisionModel")(config).encoder.requires_grad_(False)
    for parameter in encoder.parameters():
        parameter.normal_(0, 0.5 if parameter.ndim == 1 else 0.15)
    to_int8(encoder.to(device, torch.float16).eval())
    int8_tower.use_kernels(encoder, torch.float16)
    hidden = torch.randn(2, 20, 64, device=device).half()
    expected = encoder.layers[1](encoder.layers[0](hidden, None), None).float()
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", None)
    if device == "cpu":
        monkeypatch.setattr(int8_tower, "choose", lambda s: next(choice._gpu_candidates(s)).build())
    with emulation.emulated(tmp_path) if device == "cpu" else contextlib.nullcontext():
        found = int8_tower.through_fused_layers(encoder, hidden, 2)
    assert (found - expected).norm() < 0.01 * expected.norm()
