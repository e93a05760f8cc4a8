"""The AMX kernel: on the tiles where the processor has them, and otherwise on emulated ones."""

from pathlib import Path

import pytest
import torch

from saliq import kernels
from saliq.core import native
from saliq.kernels import choice
from saliq.kernels.cpu import amx
from saliq.kernels.spec import MatmulSpec

from . import reference
from .reference import BFLOAT, FLOAT, HALF, assert_matches, random_weight

CPU = torch.device("cpu")
EMULATED = Path(__file__).with_name("emulated")


@pytest.fixture(scope="module")
def library():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", f"cc -I'{EMULATED}' -D__AMX_BF16__ -D__AVX512BF16__")
        return amx.library() or native._load(amx.SOURCE)


def multiply(library, x, weight, bias=None):
    packed = kernels.prepare(weight, CPU)
    reference.poison_free_memory((len(x), weight.out_features), x.dtype, CPU)
    return amx.product(library, MatmulSpec.of(packed, len(x), x.dtype))(x, packed, bias)


# Patches that end within a group, two slabs, two bands, and outputs that end within a tile.
@pytest.mark.parametrize(
    ("shape", "rows"),
    [((64, 32, 8), 1), ((67, 1056, 96), 33), ((530, 64, 32), 32), ((40, 544, 544), 290)],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "step_dtype"), [(BFLOAT, HALF), (FLOAT, BFLOAT), (HALF, HALF)])
def test_product(library, shape, rows, dtype, step_dtype):
    weight, bias = random_weight(*shape, step_dtype), torch.randn(shape[0])
    x = torch.randn(shape[1], rows).to(dtype).T
    actual = multiply(library, x, weight, bias)
    assert_matches(actual, reference.product(x, weight, bias), dtype, reference.TOLERANCE[BFLOAT])
    rounded = reference.dense(weight).bfloat16().double()
    assert_matches(actual, x.bfloat16().double() @ rounded.T + bias, dtype)


def test_a_row_depends_on_neither_its_batch_nor_the_threads(library):
    weight, x = random_weight(200, 576, 64), torch.randn(70, 576).bfloat16()
    x[1, 7], x[2, 40], x[3] = torch.nan, -torch.inf, x[3] * 1e30
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    together = multiply(library, x, weight)
    torch.set_num_threads(before)
    assert not together[1:3].isfinite().any()
    assert_matches(together[3:], reference.product(x[3:], weight), BFLOAT)
    for rows in (slice(1), slice(3, 40)):
        assert torch.equal(together[rows], multiply(library, x[rows], weight))


def test_it_takes_many_rows_but_never_narrows_exact_ones(library, monkeypatch):
    monkeypatch.setattr(amx, "library", lambda: library)

    def is_chosen(inputs, rows, dtype):
        packed = kernels.prepare(random_weight(512, inputs, inputs), CPU)
        return choice.choose.__wrapped__(MatmulSpec.of(packed, rows, dtype)).name == "cpu-amx"

    assert is_chosen(512, 40, FLOAT) and is_chosen(64, 40, BFLOAT)
    assert not (is_chosen(512, 4, BFLOAT) or is_chosen(520, 40, BFLOAT) or is_chosen(64, 40, FLOAT))
    with kernels.exact():
        assert is_chosen(512, 40, BFLOAT) and not is_chosen(512, 40, FLOAT)
