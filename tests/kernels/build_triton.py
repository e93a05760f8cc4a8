"""Compiles the Triton kernels that unpack records and round inputs, for a GPU that is not here.

A process of its own, since the tests' Triton only interprets, and accepts what would not compile.
"""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from saliq.kernels.triton import matmul, rounding

POINTERS = {"records": "*u8", "divisors": "*fp32", "row_steps": "*fp32", "global_scale": "fp32"}
POINTERS |= dict.fromkeys(("x", "out", "dense"), "*fp16")


def build(kernel, pointers=(), **constants):
    kinds = POINTERS | dict(pointers) | dict.fromkeys(constants, "constexpr")
    signature = {name: kinds.get(name, "i32") for name in kernel.arg_names}
    source = ASTSource(kernel, signature, constants)
    print(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"][1:4].decode())


INTEGERS = {"divisors": None, "IS_FLOAT": False, "SPAN": 128, "STEP_BYTES": 2}
build(matmul._expand, BITS=3, BFLOAT_STEPS=True, **INTEGERS)
build(matmul._expand, BITS=4, IS_FLOAT=True, SPAN=16, STEP_BYTES=1, BFLOAT_STEPS=False)
build(rounding._round, {"out": "*fp8e4nv"}, KIND=1, GROUPS=1, GROUP=512, OVERLAPS=True)
build(rounding._round, row_steps=None, KIND=2, GROUPS=8, GROUP=16, OVERLAPS=False)
