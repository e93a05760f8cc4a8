"""Compiles the Triton kernels that unpack each of the given widths, for a GPU that is not here.

A process of its own, since the tests' Triton only interprets, and accepts what would not compile.
"""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from saliq.kernels.triton import few_rows, matmul

POINTERS = {"codes": "*i32", "words": "*i32", "bounds": "*i32", "zeros": "*u8"}
POINTERS |= dict.fromkeys(("x", "steps", "bias", "result", "dense"), "*fp16")


def built(kernel, **constants):
    kinds = POINTERS | dict.fromkeys(constants, "constexpr")
    signature = {name: kinds.get(name, "i32") for name in kernel.arg_names}
    source = ASTSource(kernel, signature, constants)
    return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]


for bits in map(int, sys.argv[1:]):
    rows = built(few_rows._product, STRIPS=1, BLOCKS=8, EXPERTS=8, GROUP=128, BITS=bits)
    dense = built(matmul._expand, BITS=bits, SPAN=128, BFLOAT_STEPS=False)
    print(bits, rows[1:4].decode(), dense[1:4].decode())
