"""The CUDA kernels, at settings chosen to reach every branch."""

import pytest
import torch

from saliq import kernels
from saliq.kernels.cuda import building, products
from saliq.kernels.cuda.tilings import Mma, Tiled, Wgmma
from saliq.kernels.spec import MatmulSpec

from . import reference
from .reference import BFLOAT, HALF, assert_matches, random_weight

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda", 0)
TILINGS = [
    Mma(1, 2, 16, 3),
    Mma(4, 4, 4, 3),
    Mma(32, 4, 2, 2),
    Tiled(16, 2, 2, split=4, stages=5),
    Tiled(48, 4, stages=2),
    Tiled(128, 2, split=2, stages=3),
    Wgmma(16, 1, 1, 8, 4, stages=2),
    Wgmma(16, 1, 1, 2, 6, split=4, stages=3),
    Wgmma(32, 2, 1, 4, 2, split=3, stages=2),
    Wgmma(48, 1, 1, 4, 3, split=4, stages=2),
    Wgmma(64, 1, 2, 2, 2, split=4, stages=3),
    Wgmma(128, 3, 1, 4, 1, split=2, stages=3),
    Wgmma(128, 2, 2, 2, 1, stages=3),
    Wgmma(160, 2, 1, 4, 1, split=3, stages=3),
    Wgmma(256, 2, 1, 4, 1, stages=2),
    Wgmma(256, 2, 1, 4, 1, stages=3, abreast=2),
    Wgmma(128, 2, 1, 4, 1, split=2, stages=3, abreast=2),
]
each_tiling = pytest.mark.parametrize("tiling", TILINGS, ids=lambda t: "-".join(map(str, t)))


def build(packed, rows, dtype, tiling, experts=0):
    chip = building.chip_of(CUDA)
    if isinstance(tiling, Wgmma) and not chip.is_hopper:
        pytest.skip("needs Hopper")
    spec = MatmulSpec.of(packed, rows, dtype, experts)
    if tiling.launch(spec, chip).shared_bytes > chip.shared_bytes:
        pytest.skip("needs more shared memory")
    if (dtype == BFLOAT or isinstance(tiling, Tiled)) and chip.capability < (8, 0):
        pytest.skip("needs Ampere")
    reference.poison_free_memory((rows, packed.out_features), dtype, CUDA)
    return products.product(spec, tiling)


@each_tiling
@pytest.mark.parametrize(
    ("shape", "dtype", "step_dtype"),
    [
        ((512, 4096, 128), HALF, HALF),
        ((331, 1184, 32), BFLOAT, HALF),
        ((70, 584, 584), HALF, BFLOAT),
        ((200, 576, 48), BFLOAT, BFLOAT),
    ],
    ids=["even", "odd", "per-channel", "narrow-spans"],
)
def test_product(tiling, shape, dtype, step_dtype):
    weight = random_weight(*shape, step_dtype, device=CUDA)
    packed, bias = kernels.prepare(weight, CUDA), torch.randn(shape[0], device=CUDA)
    for rows in (1, tiling.rows, 2 * tiling.rows + 3):
        x = torch.randn(rows, shape[1], device=CUDA).to(dtype)
        actual = build(packed, rows, dtype, tiling)(x, packed, bias)
        assert_matches(actual, reference.product(x, weight, bias), dtype)


@each_tiling
def test_more_tiles_than_the_chip_holds_and_the_same_result_each_time(tiling):
    weight, rows = random_weight(4100, 640, 128, device=CUDA), 19 * tiling.rows - 1
    packed, x = kernels.prepare(weight, CUDA), torch.randn(rows, 640, device=CUDA).half()
    multiply = build(packed, rows, HALF, tiling)
    first = multiply(x, packed, None)
    assert_matches(first, reference.product(x, weight), HALF)
    assert all(torch.equal(first, multiply(x, packed, None)) for _ in range(5))


@each_tiling
def test_experts(tiling):
    counts = torch.randint(0, 2 * tiling.rows + 2, (70,)) * (torch.rand(70) < 0.5)
    bounds = [3, *(3 + counts.cumsum(0)).tolist()]
    weights = [random_weight(72, 512, 64, device=CUDA) for _ in counts]
    joined = kernels.stack([kernels.prepare(weight, CUDA) for weight in weights]).joined
    x = torch.randn(bounds[-1] + 2, 512, device=CUDA).half()
    multiply = build(joined, len(x), HALF, tiling, len(counts))
    actual = multiply(x, joined, torch.tensor(bounds, device=CUDA))
    assert_matches(actual, reference.grouped_product(x, weights, bounds), HALF)


@each_tiling
def test_a_chain_in_a_graph_waits_for_its_inputs(tiling):
    packed = kernels.prepare(random_weight(1024, 1024, 128, device=CUDA), CUDA)
    multiply = build(packed, tiling.rows, HALF, tiling)

    def chain(x):
        for _ in range(3):
            x = multiply(multiply(x, packed, None), packed, None).tanh()
        return x

    x, graph = torch.randn(tiling.rows, 1024, device=CUDA).half(), torch.cuda.CUDAGraph()
    chain(x)
    with torch.cuda.graph(graph):
        result = chain(x)
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(result, chain(x))


@pytest.mark.parametrize("shape", [(6144, 4096, 128), (4096, 14336, 128), (28672, 1024, 64)])
def test_the_chosen_settings_at_real_sizes(shape):
    weight = random_weight(*shape, device=CUDA)
    packed = kernels.prepare(weight, CUDA)
    for rows in (1, 2, 5, 9, 31, 45, 64, 90, 100, 150, 190, 257, 1500):
        x = torch.randn(rows, shape[1], device=CUDA).half()
        assert_matches(kernels.linear(x, packed), reference.product(x, weight), HALF)
