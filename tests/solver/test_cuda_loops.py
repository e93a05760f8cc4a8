"""The CUDA loops against their PyTorch definition. Without a GPU, threads run their source."""

import ctypes
import functools
import re
import subprocess
from pathlib import Path

import pytest
import torch

from saliq.core.cuda import compiler
from saliq.schemes.affine import Affine
from saliq.schemes.floats import Fp8, Fp8Block, Mxfp4, Nvfp4
from saliq.schemes.ggml import TYPES
from saliq.schemes.integer import Int4ForFp8, Int8, IntegerScheme
from saliq.solver import rounding
from saliq.solver.hessian import Hessian
from saliq.solver.loops import loops_for, reference
from saliq.solver.statistics import Statistics

pytest.importorskip("triton")
from saliq.solver.loops import gpu_cuda as cuda

GPU = torch.cuda.is_available()
pytestmark = pytest.mark.gpu if GPU else pytest.mark.slow


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    @functools.cache
    def built(name, macros):
        library = tmp_path_factory.mktemp(name) / "kernel.so"
        header = Path(__file__).with_name("emulated_cuda.h").read_text()
        ending = f"LAUNCHER(saliq_{name}, {cuda.THREADS}, {cuda.SHARED_BYTES})"
        command = ["c++", "-std=c++20", "-w", "-shared", "-fPIC", "-xc++", "-", "-o", library]
        source = header + cuda.source_of(macros) + ending
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library).launch

    return lambda name, macros, _, blocks: functools.partial(built(name, macros), blocks)


def rounded(weight, moments, scheme):
    hessian = Hessian(Statistics(torch.ones(()), moments.clone(), moments[..., 0], None))
    return rounding.round_with_feedback(weight, hessian, scheme)


@pytest.mark.parametrize(
    ("scheme", "shape"),
    [
        (IntegerScheme(4, 128), (256, 40)),
        (IntegerScheme(4, 64, steps_fit_bfloat16=True), (2, 192, 33)),
        (IntegerScheme(4, 24), (2, 168, 33)),
        (Affine(4, 32), (2, 416, 40)),
        (Int4ForFp8(), (256, 40)),
        (Nvfp4(global_scale=1024), (2, 144, 40)),
        (Mxfp4(), (160, 40)),
        (Fp8(), (136, 40)),
        (Fp8(), (2, 176, 40)),
        (Int8(), (48, 40)),
        (Fp8Block(global_scale=1024), (128, 40)),
        (TYPES["Q3_K"], (256, 40)),
        (TYPES["IQ4_XS"], (256, 40)),
    ],
    ids=lambda value: getattr(value, "name", None) or type(value).__name__,
)
def test_a_weight_is_rounded_as_in_pytorch(emulated, monkeypatch, scheme, shape):
    weight = torch.randn(shape) / 50
    weight[..., 0] = 0
    weight[..., 1] /= 1000  # Its steps are float16's subnormals.
    inputs = torch.randn(*shape[:-1], shape[-2]) @ torch.randn(shape[-2], 500)
    moments = inputs @ inputs.mT
    monkeypatch.setattr(rounding, "loops_for", lambda *_: reference)
    expected = rounded(weight, moments, scheme)

    monkeypatch.setattr(rounding, "loops_for", lambda *_: cuda)
    monkeypatch.setattr(cuda, "_STRETCH", 2 * cuda.SWEEP_WIDTH)
    if GPU:
        weight, moments = weight.cuda(), moments.cuda()
        assert loops_for(weight.device) is cuda
    else:
        monkeypatch.setattr(cuda, "launcher", emulated)
        monkeypatch.setattr(cuda, "refit", reference.refit)
    found = rounded(weight, moments, scheme).mapped(torch.Tensor.cpu)
    # A tie that falls the other way changes the rest of its output.
    is_same = (found.dequantize() == expected.dequantize()).all(-1)
    assert is_same[..., :2].all() and is_same.float().mean() > 0.9


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_120"])
def test_the_kernels_compile_without_spills(architecture):
    try:
        compiler.nvrtc()
    except OSError:
        pytest.skip("needs NVRTC")
    nonlinear = TYPES["IQ4_XS"]
    schemes = IntegerScheme(), Nvfp4(), nonlinear, nonlinear
    for macros in map(cuda.macros_of, schemes, (128, 16, None, 32)):
        _, log = compiler.compile_source(cuda.source_of(macros), architecture, "--ptxas-options=-v")
        assert re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log) == ["0", "0"]
