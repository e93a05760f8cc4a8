"""Compiles Triton kernels for a GPU that is not here: unpacking, rounding and the delta rule.

A process of its own, since the tests' Triton only interprets, and accepts what would not compile.
"""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from saliq.kernels.fused_ops import DeltaSpec, gpu_delta
from saliq.kernels.triton import matmul, rounding

POINTERS = {"records": "*u8", "divisors": "*fp32", "row_steps": "*fp32", "global_scale": "fp32"}
POINTERS |= dict.fromkeys(("x", "out", "dense"), "*fp16")


def build(kernel, pointers=(), chip=90, num_warps=4, **constants):
    kinds = POINTERS | dict(pointers) | dict.fromkeys(constants, "constexpr")
    signature = {name: kinds.get(name, "i32") for name in kernel.arg_names}
    source = ASTSource(kernel, signature, constants)
    built = triton.compile(source, GPUTarget("cuda", chip, 32), {"num_warps": num_warps})
    print(built.asm["cubin"][1:4].decode())
    return built


INTEGERS = {"divisors": None, "IS_FLOAT": False, "SPAN": 128, "STEP_BYTES": 2}
build(matmul._expand, BITS=3, BFLOAT_STEPS=True, **INTEGERS)
build(matmul._expand, BITS=4, IS_FLOAT=True, SPAN=16, STEP_BYTES=1, BFLOAT_STEPS=False)
build(rounding._round, KIND=1, GROUPS=1, GROUP=512, OVERLAPS=True)
build(rounding._round, KIND=2, GROUPS=8, GROUP=16, OVERLAPS=False)

for chip, dtype, kind in (75, torch.float16, "*fp16"), (90, torch.bfloat16, "*bf16"):
    tensors = ("wide", "narrow", "out", "convolution", "log_rates", "step_biases", "gains")
    kinds = dict.fromkeys(tensors, kind) | dict.fromkeys(("firsts", "spans", "pages"), "*i64")
    spec = DeltaSpec(16, 32, 128, 128, 4, dtype, page_elements=1 << 21)
    given = gpu_delta.constants(spec, is_interleaved=chip == 75, is_fp8=False)
    built = build(
        gpu_delta._recur, kinds | {"epsilon": "fp32"}, chip, 8, overlaps=chip == 90, **given
    )
    assert built.metadata.shared <= 64 << 10, built.metadata.shared
