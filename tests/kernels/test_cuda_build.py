"""What needs no GPU: the CUDA kernels compile for every chip, with settings that fit it."""

import itertools
import os
import re

import pytest
import torch

from saliq import kernels
from saliq.core.cuda import compiler
from saliq.core.errors import VariantError
from saliq.kernels.cuda import building, rounding, tuning
from saliq.kernels.cuda.tilings import Chip, Wgmma
from saliq.kernels.records import LAYOUTS
from saliq.kernels.spec import Fusion, MatmulSpec
from saliq.kernels.weight import prepare_records
from saliq.schemes.inputs import Fp8Inputs, Int8Inputs

from .reference import BFLOAT, HALF, random_weight

CHIPS = {
    "T4": Chip((7, 5), 40, 65536),
    "A100": Chip((8, 0), 108, 166912),
    "RTX-3090": Chip((8, 6), 82, 101376),
    "RTX-4090": Chip((8, 9), 128, 101376),
    "H100": Chip((9, 0), 132, 232448),
    "B200": Chip((10, 0), 148, 232448),
    "RTX-5090": Chip((12, 0), 170, 101376),
}


def spec_of(
    rows, outputs=4096, inputs=4096, width=128, dtype=HALF, experts=0, kind="uint4-float16"
):
    layout = f"records-{kind}"
    described = LAYOUTS[layout].step_dtype, layout, outputs, inputs, width
    return MatmulSpec(torch.device("cuda"), *described, rows, dtype, experts)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    try:
        compiler.nvrtc()
    except OSError:
        pytest.skip("needs NVRTC")
    monkeypatch.setenv("SALIQ_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def built(spec, chip):
    tiling = tuning.best(spec, chip)
    source = building.source_of(tiling.name, tiling.macros(spec))
    return compiler.machine_code(tiling.name, source, chip.architecture)


@pytest.mark.parametrize(
    "name", [one if one == "H100" else pytest.param(one, marks=pytest.mark.slow) for one in CHIPS]
)
def test_the_kernels_compile(cache, name):
    chip = CHIPS[name]
    dtype = BFLOAT if chip.capability >= (8, 0) else HALF
    specs = [spec_of(1), spec_of(32, width=32, dtype=dtype), spec_of(8, experts=64)]
    if chip.is_hopper:
        specs += [spec_of(2048), spec_of(512, dtype=dtype, experts=8)]
    for spec in specs:
        assert built(spec, chip).startswith(b"\x7fELF")
    assert len(list(cache.iterdir())) == len(specs)


@pytest.mark.parametrize("is_chained", [False, True])
@pytest.mark.parametrize("name", CHIPS)
def test_every_choice_fits_the_chip(name, is_chained):
    chip = CHIPS[name]
    sizes = [(3, 96), (576, 1536), (4096, 14336), (28672, 4096), (152064, 8192)]
    counts = [1, 2, 5, 9, 17, 33, 64, 100, 256, 700, 40000]
    kinds = [(128, "uint4-float16"), (32, "uint2-float16"), (16, "fp8-float32")]
    for rows, size, (width, kind), experts in itertools.product(counts, sizes, kinds, [0, 128]):
        spec = spec_of(rows, *size, width, experts=experts, kind=kind)
        spec = spec._replace(is_chained=is_chained)
        if (tiling := tuning.best(spec, chip)) is None:
            assert name == "T4" and spec.typical_rows > tuning.TURING_ROWS
            continue
        launch = tiling.launch(spec, chip)
        assert launch.shared_bytes <= chip.shared_bytes and 0 < launch.blocks < 2**31
        if isinstance(tiling, Wgmma):
            # A block with no chunk, or a ring of one stage, would never finish.
            assert chip.is_hopper and tiling.split <= min(spec.chunks, 8) and tiling.stages >= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", CHIPS)
def test_registers_hold_everything(cache, name):
    """For an 8B block's attention and MLP, from one client's token to a prompt."""
    chip = CHIPS[name]
    dtype = BFLOAT if chip.capability >= (8, 0) else HALF
    shapes = itertools.product([1, 16, 32, 64, 2048], [6144, 28672])
    specs = [spec_of(rows, outputs, dtype=dtype) for rows, outputs in shapes]
    specs[1::2] = [spec._replace(fusion=Fusion(activation=0)) for spec in specs[1::2]]
    specs += [spec._replace(is_chained=True) for spec in specs]
    for tiling, spec in {tuning.best(spec, chip): spec for spec in specs}.items():
        if tiling is None:
            continue
        source = building.source_of(tiling.name, tiling.macros(spec))
        _, log = compiler.compile_source(source, chip.architecture, "--ptxas-options=-v")
        assert re.findall(r"(\d+) bytes spill stores", log) == ["0"], tiling
        registers = int(re.search(r"Used (\d+) registers", log)[1])
        assert tiling.least_registers <= registers <= 65536 // tiling.launch(spec, chip).threads


@pytest.mark.slow
@pytest.mark.parametrize("name", CHIPS)
def test_each_kind_of_weight_compiles_without_waiting_on_itself(cache, name):
    """The compiler only says so when it makes asynchronous products wait for each other."""
    chip = CHIPS[name]
    kinds = [(128, "uint3-float16", None), (16, "fp4-float8_e4m3fn", None)]
    kinds += [(128, "int4-float32", Fp8Inputs()), (4096, "int8-float32", Int8Inputs())]
    for width, kind, inputs in kinds:
        spec = spec_of(128, width=width, kind=kind)._replace(inputs=inputs)
        tiling = tuning.best(spec, chip)
        least = (8, 9) if isinstance(inputs, Fp8Inputs) else (8, 0)
        assert tiling.takes_bytes == (inputs is not None and chip.capability >= least)
        for kernel in (tiling.name, "sums")[: 1 + (tiling.name == "tiled")]:
            source = building.source_of(kernel, tiling.macros(spec))
            code, log = compiler.compile_source(source, chip.architecture, "--ptxas-options=-v")
            assert code.startswith(b"\x7fELF") and "serialized" not in log
        if tiling.takes_bytes:
            macros = rounding.macros(spec, rounding.Prelude(True, 1, True))
            source = building.source_of("rounding", macros)
            _, log = compiler.compile_source(source, chip.architecture, "--ptxas-options=-v")
            assert re.findall(r"(\d+) bytes spill stores", log) == ["0"]


def test_source_that_does_not_compile_is_the_fault_of_its_variant(cache):
    with pytest.raises(VariantError, match="no_such_type"):
        compiler.compile_source("no_such_type x;", "sm_80")


def test_the_cache_is_used_and_repaired(cache):
    arguments = spec_of(1), CHIPS["A100"]
    code = built(*arguments)
    (stored,) = cache.iterdir()
    stored.write_bytes(code[:1000])
    assert built(*arguments) == code
    os.utime(stored, (0, 0))
    assert built(*arguments) == code
    assert stored.stat().st_mtime == 0  # Compiling again would have replaced it.


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file in the folder's place")
    assert built(spec_of(1), CHIPS["A100"]).startswith(b"\x7fELF")


def test_tiles_are_for_an_early_start_only_where_that_is_asked_and_possible():
    weight = prepare_records(random_weight(64, 128, 128))
    with kernels.chained():
        assert MatmulSpec.of(weight, 1, HALF).is_chained
    assert not MatmulSpec.of(weight, 1, HALF).is_chained
    for name, chip in CHIPS.items():
        alone, chained = (tuning.best(spec_of(1)._replace(is_chained=c), chip) for c in (0, 1))
        assert (chained.stages > alone.stages) == (name in ("H100", "B200", "RTX-5090"))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [256, 1024, 2048])
def test_experts_tiles_of_several_heights_do_not_wait_on_themselves(cache, tokens):
    spec = spec_of(8 * tokens, 1536, 2048, dtype=BFLOAT, experts=128)._replace(fusion=Fusion(0))
    macros = tuning.best(spec, CHIPS["H100"]).macros(spec)
    source = building.source_of("wgmma", macros)
    _, log = compiler.compile_source(source, "sm_90a", "--ptxas-options=-v")
    assert "," in macros["HEIGHTS"] and "serialized" not in log
