"""Every number format and fusion in the CUDA kernels: on a GPU, and emulated on a CPU."""

import itertools

import pytest
import torch

from saliq import kernels
from saliq.kernels.cuda import building, products, tuning
from saliq.kernels.cuda.tilings import Mma, Tiled, Wgmma
from saliq.kernels.spec import Fusion, MatmulSpec
from saliq.kernels.weight import prepare_records

from . import emulation, reference
from .reference import BFLOAT, BYTE_INPUTS, HALF, INTEGERS, WEIGHTS_ONLY, assert_matches, weight_in

FEW_ROWS, MANY_ROWS = Mma(4, 2, 4, 2), Tiled(32, 2, stages=3)
SPLIT = Tiled(16, 4, split=2, stages=2)
SUMMING = [Mma(1, 1, 6, 2), Mma(1, 2, 3, 3)]
HOPPER = [Wgmma(16, 2, 1, 8, 2, split=2, stages=2), Wgmma(128, 2, 2, 2, 1, stages=2)]
IN_BYTES = [
    Wgmma(16, 1, 1, 8, 4, split=2, stages=2, takes_bytes=True),
    Wgmma(128, 3, 1, 4, 1, split=2, stages=2, takes_bytes=True),
    Wgmma(256, 2, 1, 4, 1, stages=2, takes_bytes=True, abreast=2),
]
TILED_IN_BYTES = [Tiled(48, 4, stages=2, takes_bytes=True), Tiled(16, 2, 2, 2, 3, takes_bytes=True)]
# Hopper sums FP8 products in about 14 bits, with no rounding.
FP8_SUMS = 0.005


def runs_on(device, tilings):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    name = lambda tiling: "-".join(map(str, (device, tiling.name, *tiling[:2])))  # noqa: E731
    return [pytest.param(device, tiling, marks=marks, id=name(tiling)) for tiling in tilings]


EMULATED, ON_GPU = (
    runs_on("cpu", [FEW_ROWS, MANY_ROWS, SPLIT]),
    runs_on("cuda", [FEW_ROWS, MANY_ROWS, SPLIT, *HOPPER]),
)


ANY_IN_BYTES = [*runs_on("cpu", TILED_IN_BYTES), *runs_on("cuda", IN_BYTES + TILED_IN_BYTES)]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")

    def build(packed, rows, dtype, tiling, experts=0, fusion=None):
        spec = MatmulSpec.of(packed, rows, dtype, experts)._replace(fusion=fusion)
        if spec.device.type == "cpu":
            with emulation.emulated(folder):
                return products.product(spec, tiling)
        chip = building.chip_of(spec.device)
        lacks_bytes = tiling.takes_bytes and not tuning.suits_bytes(spec, chip)
        lacks_wgmma = isinstance(tiling, Wgmma) and not chip.is_hopper
        if chip.capability < (8, 0) or lacks_bytes or lacks_wgmma:
            pytest.skip("needs another chip")
        reference.poison_free_memory((rows, packed.out_features), dtype, spec.device)
        return products.product(spec, tiling)

    return build


def check_product(build, device, tiling, scheme, dtype, tolerance=None):
    inputs, rows = 608 if scheme in ("nvfp4a16", "mxfp4", "fp8", "w8a8") else 640, tiling.rows + 3
    weight = weight_in(scheme, 139, inputs, device)
    packed, x = prepare_records(weight), torch.randn(rows, inputs, device=device).to(dtype)
    bias = torch.randn(139, device=device) / 100
    actual = build(packed, rows, dtype, tiling)(x, packed, bias)
    assert_matches(actual, reference.product(x, weight, bias), dtype, tolerance)


@pytest.mark.parametrize(("device", "tiling"), ON_GPU)
@pytest.mark.parametrize("dtype", [HALF, BFLOAT], ids=str)
@pytest.mark.parametrize("scheme", [*INTEGERS, *WEIGHTS_ONLY])
def test_every_format(build, device, tiling, scheme, dtype):
    check_product(build, device, tiling, scheme, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [*INTEGERS, *WEIGHTS_ONLY])
def test_every_format_emulated(build, scheme):
    """One kernel scales sums and the other weights, which only small floats do differently."""
    each = itertools.product([FEW_ROWS, MANY_ROWS], [HALF, BFLOAT])
    for tiling, dtype in list(each)[:: 3 if scheme in INTEGERS else 1]:
        check_product(build, "cpu", tiling, scheme, dtype)


@pytest.mark.parametrize(("device", "tiling"), ANY_IN_BYTES)
@pytest.mark.parametrize("scheme", BYTE_INPUTS)
def test_eight_bit_inputs(build, device, tiling, scheme):
    check_product(build, device, tiling, scheme, HALF, None if scheme == "w8a8" else FP8_SUMS)


@pytest.mark.parametrize(("device", "tiling"), [*EMULATED, *ON_GPU])
@pytest.mark.parametrize(("scheme", "activation"), [("int4", 0), ("mxfp4", 1)])
def test_the_first_half_gates_the_second(build, device, tiling, scheme, activation):
    weight, rows = weight_in(scheme, 384, 256, device), tiling.rows + 1
    packed, x = prepare_records(weight), 3 * torch.randn(rows, 256, device=device).half()
    bias = torch.randn(384, device=device)
    actual = build(packed, rows, HALF, tiling, fusion=Fusion(activation))(x, packed, bias)
    assert_matches(actual, reference.gated(reference.product(x, weight, bias), activation), HALF)


def experts_in(scheme, device):
    weights = [weight_in(scheme, 128, 256, device) for _ in range(5)]
    return weights, kernels.stack([prepare_records(weight) for weight in weights]).joined


@pytest.mark.parametrize(("device", "tiling"), [*EMULATED, *ON_GPU, *ANY_IN_BYTES])
def test_sorted_experts_with_a_gate(build, device, tiling):
    weights, joined = experts_in("w8a8" if tiling.takes_bytes else "mxfp4", device)
    bounds = [0, 1, 1, tiling.rows + 3, tiling.rows + 6, tiling.rows + 6]
    x = 3 * torch.randn(bounds[-1] + 2, 256, device=device).half()
    multiply = build(joined, len(x), HALF, tiling, len(weights), Fusion(0))
    actual = multiply(x, joined, torch.tensor(bounds, device=device))
    expected = reference.gated(reference.grouped_product(x, weights, bounds), 0)
    assert_matches(actual[:-2], expected[:-2], HALF)


@pytest.mark.parametrize(
    ("device", "tiling"), [*runs_on("cpu", [Mma(1, 4, 2, 3)]), *runs_on("cuda", [Mma(1, 4, 2, 3)])]
)
def test_rows_that_name_their_experts(build, device, tiling):
    weights, joined = experts_in("int3", device)
    x, choices = 3 * torch.randn(2, 256, device=device).half(), [4, 0, 5, 0, -1, 2]
    multiply = build(joined, 6, HALF, tiling, len(weights), Fusion(0, repeats=3))
    actual = multiply(x, joined, torch.tensor(choices, device=device))
    for pair in 0, 1, 3, 5:
        both = reference.product(x[pair // 3], weights[choices[pair]])
        assert_matches(actual[pair], reference.gated(both, 0), HALF)


@pytest.mark.parametrize(
    ("device", "tiling"), [*runs_on("cpu", SUMMING), *runs_on("cuda", SUMMING)]
)
@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_a_tokens_experts_are_summed_by_their_shares(build, device, tiling, scheme):
    """What belongs to a choice of no expert may hold anything."""
    weights = [weight_in(scheme, 75, 640, device) for _ in range(5)]
    joined = kernels.stack([prepare_records(weight) for weight in weights]).joined
    choices = torch.tensor([[4, 0, 2], [5, 1, -1], [7, 7, 7]], device=device)
    x, shares = torch.randn(3, 3, 640, device=device).half(), torch.rand(3, 3, device=device)
    is_real = (choices >= 0) & (choices < len(weights))
    x[~is_real], shares[~is_real] = torch.nan, torch.nan
    multiply = build(joined, 3, HALF, tiling, len(weights), Fusion(summands=3))
    actual = multiply(x.flatten(0, 1), joined, choices, shares)
    expected = torch.zeros(3, 75, dtype=torch.float64, device=device)
    for token, rank in is_real.nonzero().tolist():
        own = reference.product(x[token, rank], weights[choices[token, rank]])
        expected[token] += shares[token, rank] * own.to(device)
    assert_matches(actual, expected, HALF)
