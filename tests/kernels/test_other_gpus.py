"""The choices made for GPUs that are not at hand, from what PyTorch would report of them."""

from types import SimpleNamespace

import pytest
import torch
from runs import quantize
from tiny import save_tiny, tiny_model

from saliq.core import devices
from saliq.core.errors import VariantError
from saliq.kernels import choice
from saliq.kernels.cuda import building, products
from saliq.kernels.spec import MatmulSpec
from saliq.runtime.dtypes import default_dtype

GPU, HALF, BFLOAT = torch.device("cuda:0"), torch.float16, torch.bfloat16
T4 = {"major": 7, "minor": 5, "multi_processor_count": 40, "shared_memory_per_block_optin": 65536}
A100 = T4 | {"major": 8, "minor": 0}
MI300 = {"major": 9, "minor": 4, "multi_processor_count": 304}


@pytest.fixture
def plug_in(monkeypatch):
    caches = building.chip_of, devices.warn_of_slow_bfloat16

    def plug_in(properties):
        found = SimpleNamespace(**properties)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        monkeypatch.setattr(torch.version, "hip", "7.0" if properties is MI300 else None)
        for cache in caches:
            cache.cache_clear()

    yield plug_in
    for cache in caches:
        cache.cache_clear()


def spec(dtype, rows=1):
    return MatmulSpec(GPU, HALF, "records-uint4-float16", 256, 256, 128, rows, dtype)


def toolchains(dtype):
    return [candidate.toolchain for candidate in choice._gpu_candidates(spec(dtype))]


def result_of(model, folder):
    quantize(save_tiny(folder / "source", model=model), folder / "out", effort="rtn", device="cpu")
    return folder / "out"


def test_a_t4_runs_in_float16_what_the_report_saw_fit(tmp_path, plug_in, caplog):
    out = result_of(tiny_model(dtype=BFLOAT), tmp_path)
    caplog.clear()
    plug_in(T4)
    assert default_dtype(BFLOAT, GPU, out) == HALF
    assert default_dtype(torch.float32, GPU, out) == torch.float32
    assert toolchains(HALF) == ["CUDA", "Triton"]
    assert "slow kernels" not in caplog.text
    plug_in(A100)
    assert default_dtype(BFLOAT, GPU, out) == BFLOAT


@pytest.mark.parametrize("loud", ["model.layers.0.input_layernorm", "model.norm"])
def test_a_t4_keeps_bfloat16_for_what_overflows(tmp_path, plug_in, caplog, loud):
    """The first makes the activations overflow. The second is a weight that does."""
    model = tiny_model(dtype=BFLOAT)
    model.get_submodule(loud).weight.data.fill_(1e5 if loud == "model.norm" else 5e4)
    out = result_of(model, tmp_path)
    plug_in(T4)
    assert default_dtype(BFLOAT, GPU, out) == BFLOAT
    assert toolchains(BFLOAT) == []
    assert caplog.text.count("no bfloat16 arithmetic") == 1


@pytest.mark.parametrize("report", [None, "", "[]", "{}", '{"warnings": 3}'])
def test_without_a_sound_report_nothing_is_assumed(tmp_path, plug_in, caplog, report):
    if report is not None:
        (tmp_path / "saliq-report.json").write_text(report)
    plug_in(T4)
    assert default_dtype(BFLOAT, GPU, tmp_path) == BFLOAT
    assert "slow kernels" in caplog.text


def test_bfloat16_that_was_asked_for_has_a_notice_too(plug_in, caplog):
    plug_in(T4)
    assert toolchains(BFLOAT) == toolchains(BFLOAT) == []
    assert caplog.text.count("slow kernels") == 1


def test_a_variant_that_does_not_build_turns_off_only_itself(plug_in, monkeypatch, caplog):
    pytest.importorskip("triton")

    def product(spec, _tiling):
        if spec.rows == 1:
            raise VariantError("too many registers")

    plug_in(A100)
    monkeypatch.setattr(products, "product", product)
    monkeypatch.setattr(choice, "_try_triton", lambda *_: None)
    names = [next(choice.built(spec(HALF, rows))).name for rows in (1, 16, 1)]
    assert names == ["triton", "cuda-mma", "triton"]
    assert caplog.text.count("too many registers") == 1


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_rocm_takes_the_triton_kernels(plug_in, monkeypatch, dtype):
    ops = pytest.importorskip("saliq.kernels.fused_ops.gpu")
    plug_in(MI300)
    monkeypatch.setattr(choice, "_try_triton", lambda *_: None)
    for rows, name in (1, "triton"), (512, "triton-dequant"):
        assert [one.build().name for one in choice._gpu_candidates(spec(dtype, rows))] == [name]
    on_rocm = vars(ops.TritonOps(GPU))
    plug_in(A100)
    assert on_rocm == vars(ops.TritonOps(GPU))
