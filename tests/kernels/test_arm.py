"""The C kernels as Arm's processors run them, under qemu-user."""

import functools
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from saliq import kernels
from saliq.kernels.cpu import matmul
from saliq.kernels.spec import MatmulSpec

from .reference import BFLOAT, FLOAT, HALF, TOLERANCE, assert_matches, product, random_weight
from .test_cpu import ROWS, TWICE_ROUNDED, to_eight_bits

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason="needs qemu-user"),
]
# Graviton 2 has dot products, and a Raspberry Pi 4 has none.
CASES = [("neoverse-n1", 4), ("neoverse-n1", 3), ("cortex-a72", 4), ("cortex-a72", 2)]
CASES += [("neoverse-n1", 5), ("cortex-a72", 6)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(processor, bits):
        program = tmp_path_factory.mktemp("arm") / "product"
        source = Path(__file__).with_name("emulated") / "one_product.c"
        flags = [
            "-O3",
            "-static",
            f"-mcpu={processor}",
            f"-DBITS={bits}",
            f"-I{matmul.SOURCE.parent}",
        ]
        subprocess.run([COMPILER, *flags, source, "-o", program], check=True)
        return [EMULATOR, "-cpu", processor, program]

    return build


def multiply(command, x, weight, bias, rounded):
    packed = kernels.prepare(weight, torch.device("cpu"))
    plan = matmul._plan(MatmulSpec.of(packed, len(x), x.dtype), rounded)
    tensors = (*packed.tensors, x, bias, x.new_zeros(len(x), weight.out_features))
    parts = [bytes(plan), *(t.contiguous().view(torch.uint8).numpy().tobytes() for t in tensors)]
    given = b"".join(struct.pack("<q", len(part)) + part for part in parts)
    done = subprocess.run(command, input=given, capture_output=True, check=True)
    return torch.frombuffer(bytearray(done.stdout), dtype=x.dtype).view(len(x), -1)


@pytest.mark.parametrize(("processor", "bits"), CASES)
@pytest.mark.parametrize(("dtype", "step_dtype"), [(FLOAT, HALF), (BFLOAT, BFLOAT)])
def test_both_products(built, processor, bits, dtype, step_dtype):
    torch.manual_seed(0)
    weight, bias = random_weight(67, 192, 96, step_dtype, bits=bits), torch.randn(67)
    for rows in ROWS:
        x = torch.randn(rows, 192).to(dtype)
        x[:, 40] *= 30
        exact, rounded = (multiply(built(processor, bits), x, weight, bias, r) for r in (0, 1))
        assert_matches(exact, product(x, weight, bias), dtype)
        tolerance = max(TWICE_ROUNDED, TOLERANCE[dtype])
        assert_matches(rounded, product(to_eight_bits(x), weight, bias), dtype, tolerance)


def test_a_row_with_nan_gives_nan_and_spares_the_others(built):
    weight = random_weight(64, 64, 32)
    (x := torch.randn(2, 64))[0, 5] = torch.nan
    result = multiply(built(*CASES[0]), x, weight, torch.zeros(64), rounded=True)
    assert result[0].isnan().all() and result[1].isfinite().all()


def test_the_dot_product_instruction_is_used(built):
    listing = subprocess.run(
        [COMPILER.replace("gcc", "objdump"), "-d", built(*CASES[0])[-1]], capture_output=True
    )
    assert listing.stdout.count(b"sdot") > 100
