"""A kernel that cannot be built costs speed and one notice, and nothing else."""

import pytest
import torch

from saliq import kernels
from saliq.core import native
from saliq.kernels import choice
from saliq.kernels.cuda import building

from . import reference
from .reference import FLOAT, HALF, assert_matches, random_weight


@pytest.fixture(autouse=True)
def nothing_built(monkeypatch, tmp_path):
    monkeypatch.setenv("SALIQ_CACHE", str(tmp_path / "cache"))
    caches = (choice.choose, choice.choose_expand, native.load_library)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def kernels_used(device, dtype):
    """Checks products and a gradient at three sizes, and names the kernels that did them."""
    weight = random_weight(128, 256, 128, device=device)
    packed, names = kernels.prepare(weight, torch.device(device)), []
    for rows in (1, 16, 512):
        x = torch.randn(rows, 256, device=device).to(dtype).requires_grad_()
        result = kernels.linear(x, packed)
        assert_matches(result, reference.product(x, weight), dtype)
        result.backward(result.detach())
        assert_matches(x.grad, result.double() @ reference.dense(weight), dtype)
        names.append(kernels.kernel_name(packed, rows, dtype))
    return names


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false", "true", "'unclosed"])
def test_no_working_c_compiler(monkeypatch, caplog, compiler):
    monkeypatch.setenv("CC", compiler)
    assert kernels_used("cpu", FLOAT) == ["portable"] * 3
    assert len(caplog.records) == 1 and "Could not build matmul.c" in caplog.text


@pytest.mark.parametrize("fault", ["damaged", "unwritable"])
def test_a_bad_cache_is_worked_around(tmp_path, monkeypatch, caplog, fault):
    source = tmp_path / "answer.c"
    source.write_text("int answer(void) { return 42; }")
    if fault == "damaged":
        monkeypatch.setenv("SALIQ_CACHE", str(tmp_path / "first"))
        native._load(source)
        (built,) = (tmp_path / "first").iterdir()
        (tmp_path / "cache").mkdir()
        (tmp_path / "cache" / built.name).write_text("not a library")
        monkeypatch.setenv("SALIQ_CACHE", str(tmp_path / "cache"))
    else:
        (tmp_path / "cache").write_text("a file in the folder's place")
    assert native.load_library(source).answer() == 42
    assert not caplog.records


def fail(*_arguments):
    raise OSError("not installed")


@pytest.mark.gpu
@pytest.mark.parametrize("has_triton", [True, False])
def test_no_nvrtc(monkeypatch, caplog, has_triton):
    monkeypatch.setattr(choice, "_broken", set())  # Later tests must not inherit the fault.
    monkeypatch.setattr(building, "function", fail)
    if not has_triton:
        monkeypatch.setattr(choice, "_try_triton", fail)
    expected = ["triton", "triton", "triton-dequant"] if has_triton else ["portable"] * 3
    assert kernels_used("cuda", HALF) == expected
    assert [record.args[0] for record in caplog.records] == ["CUDA", "Triton"][: 2 - has_triton]
