"""The C kernels, built for every instruction set that this processor can run."""

import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from saliq import kernels
from saliq.core import native, torch_compat
from saliq.kernels.cpu import matmul
from saliq.kernels.spec import MatmulSpec
from saliq.schemes.weight import QuantizedWeight

from . import reference
from .reference import BFLOAT, FLOAT, HALF, assert_matches, random_weight

CPU = torch.device("cpu")
# Each build leaves out more of the processor's features, and is pointless without the one named.
BUILDS = {
    "native": ("", ""),
    "avx512": ("-mno-avx512vnni", "avx512_vnni"),
    "avx-vnni": ("-mno-avx512f", "avx_vnni"),
    "avx2": ("-mno-avx512f -mno-avxvnni", "avx512f"),
    "generic": ("-mno-avx2", "avx2"),
}
# Every tile height, and the edges of a band.
ROWS = [1, 2, 3, 4, 7, 32, 33, 70]
TWICE_ROUNDED = 1e-4


def build(name, *defines):
    flags, feature = BUILDS[name]
    if flags and (platform.machine() != "x86_64" or feature not in native._processor().split()):
        pytest.skip(f"needs {feature}")
    with pytest.MonkeyPatch.context() as patch:
        if flags:
            patch.setenv("CC", f"cc {flags}")
        return native._load(matmul.SOURCE, defines)


@pytest.fixture(scope="module", params=BUILDS)
def library(request):
    return build(request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def multiply(library, x, weight, bias=None, rounded=False):
    if rounded and not matmul.can_round(library):
        pytest.skip("needs AVX2")
    packed = kernels.prepare(weight, CPU)
    reference.poison_free_memory((len(x), weight.out_features), x.dtype, CPU)
    return matmul.product(library, MatmulSpec.of(packed, len(x), x.dtype), rounded)(x, packed, bias)


def to_eight_bits(x):
    """Loud blocks are rounded twice, which is exact to within `TWICE_ROUNDED`."""
    blocks = x.float().unflatten(1, (-1, matmul.BLOCK))
    largest = blocks.abs().amax(2, keepdim=True)
    levels = (blocks * (torch.tensor(127.0) / largest)).round().nan_to_num()
    is_loud = largest > 1.25 * largest.mean(1, keepdim=True)
    return torch.where(is_loud, blocks, levels.double() * largest / 127).flatten(1)


@pytest.mark.parametrize("shape", [(128, 256, 128), (67, 72, 24), (200, 96, 96)], ids=str)
@pytest.mark.parametrize(("dtype", "step_dtype"), [(FLOAT, HALF), (BFLOAT, BFLOAT), (HALF, HALF)])
def test_exact_product(library, shape, dtype, step_dtype):
    weight, bias = random_weight(*shape, step_dtype), torch.randn(shape[0])
    for rows in ROWS:
        x = torch.randn(rows, shape[1]).to(dtype)
        assert_matches(
            multiply(library, x, weight, bias), reference.product(x, weight, bias), dtype
        )


@pytest.mark.parametrize("shape", [(128, 256, 128), (67, 96, 32), (200, 320, 320)], ids=str)
@pytest.mark.parametrize(("dtype", "step_dtype"), [(FLOAT, HALF), (BFLOAT, BFLOAT), (HALF, HALF)])
def test_rounded_product(library, shape, dtype, step_dtype):
    weight, bias = random_weight(*shape, step_dtype), torch.randn(shape[0])
    for rows in ROWS:
        x = torch.randn(rows, shape[1]).to(dtype)
        x[0, :32] = 0
        x[1::3, -5] *= 50
        actual = multiply(library, x, weight, bias, rounded=True)
        tolerance = max(TWICE_ROUNDED, reference.TOLERANCE[dtype])
        assert_matches(actual, reference.product(to_eight_bits(x), weight, bias), dtype, tolerance)
        assert_matches(actual, reference.product(x, weight, bias), dtype, tolerance=0.012)


@pytest.mark.parametrize("size", [1.0, -1e30, 1e-30])
def test_the_largest_integers_do_not_overflow(library, size):
    zeros = torch.zeros(64, 1, dtype=torch.uint8)
    weight = QuantizedWeight(zeros.expand(64, 128) + 15, torch.ones(64, 1).half(), zeros)
    x = torch.full((5, 128), size)
    assert_matches(multiply(library, x, weight, rounded=True), reference.product(x, weight), FLOAT)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bits"), [("avx2", 5), ("avx512", 6)])
def test_nor_do_those_of_wider_codes_without_a_dot_product(name, bits):
    zeros = torch.zeros(64, 1, dtype=torch.uint8)
    codes = zeros.expand(64, 128) + (1 << bits) - 1
    weight, x = QuantizedWeight(codes, torch.ones(64, 1).half(), zeros, bits), torch.ones(5, 128)
    actual = multiply(build(name, f"BITS={bits}"), x, weight, rounded=True)
    assert_matches(actual, reference.product(x, weight), FLOAT)


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT, BFLOAT])
def test_a_row_does_not_depend_on_its_batch(library, rounded, dtype):
    weight, x = random_weight(128, 256, 64), torch.randn(39, 256).to(dtype)
    x[1, 7], x[2, 40] = torch.nan, -torch.inf
    together = multiply(library, x, weight, rounded=rounded)
    assert not together[1:3].isfinite().any()
    for rows in (slice(1), slice(3, 5), slice(36, 39)):
        assert torch.equal(together[rows], multiply(library, x[rows], weight, rounded=rounded))


@pytest.mark.parametrize("step_dtype", [HALF, BFLOAT])
@pytest.mark.parametrize("dtype", [FLOAT, BFLOAT])
def test_expanding_rounds_only_once(library, step_dtype, dtype):
    weight = random_weight(67, 96, 24, step_dtype)
    weight.steps[:4, 0] = torch.tensor([6e-8, -3e-5, 0, 6e4])
    actual = matmul.expand(library, kernels.prepare(weight, CPU), dtype)
    assert torch.equal(actual, reference.dense(weight).to(dtype))


@pytest.fixture(params=["as built", "without OpenMP"])
def torch_build(request, monkeypatch):
    if request.param == "without OpenMP":
        monkeypatch.setattr(torch._C, "__file__", "no-such-library")
        assert torch_compat.openmp_parallel() is None
    matmul.team.cache_clear()
    yield
    matmul.team.cache_clear()


@pytest.mark.parametrize("rows", [4, 70])
def test_threads_change_nothing(threads, torch_build, rows):
    library = native.load_library(matmul.SOURCE)
    weight, x = random_weight(1100, 512, 128), torch.randn(rows, 512)
    results = []
    for count in (1, 3):
        threads(count)
        dense = matmul.expand(library, kernels.prepare(weight, CPU), FLOAT)
        results.append((multiply(library, x, weight, rounded=matmul.can_round(library)), dense))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_large_weights_round_their_inputs_unless_told_not_to():
    if not matmul.can_round(native.load_library(matmul.SOURCE)):
        pytest.skip("needs AVX2")
    weight, x = random_weight(512, 512, 128), torch.randn(2, 512)
    packed = kernels.prepare(weight, CPU)
    with kernels.exact():
        assert [kernels.kernel_name(packed, n, FLOAT) for n in (2, 512)] == [
            "cpu-exact",
            "cpu-dequant",
        ]
        assert_matches(kernels.linear(x, packed), reference.product(x, weight), FLOAT)
        with ThreadPoolExecutor(1) as other:
            assert other.submit(kernels.kernel_name, packed, 2, FLOAT).result() == "cpu-int8"
    expected = reference.product(to_eight_bits(x), weight)
    assert_matches(kernels.linear(x, packed), expected, FLOAT, TWICE_ROUNDED)


@pytest.mark.parametrize("dtype", [FLOAT, BFLOAT])
def test_many_blocks_to_expand(dtype):
    weight, bias = random_weight(1100, 2048, 128), torch.randn(1100)
    x = torch.randn(130, 2048).to(dtype).requires_grad_()
    with kernels.exact():
        result = kernels.linear(x, kernels.prepare(weight, CPU), bias)
    assert_matches(result, reference.product(x, weight, bias), dtype)
    result.backward(result.detach())
    assert_matches(x.grad, result.double() @ reference.dense(weight), dtype)
