"""Milliseconds for `cpu-amx` and for the kernel that would run without it, as JSON.

python benchmarks/products_amx.py [--threads 8]

The two alternate, each through more weights than the caches hold.
"""

import argparse
import json
import statistics
from dataclasses import replace
from functools import partial

import torch
from products import random_weight
from products_cpu import CPU, milliseconds

from saliq import kernels
from saliq.kernels.cpu import amx, matmul
from saliq.kernels.spec import MatmulSpec


def compare(copies, rows, dtype):
    spec = MatmulSpec.of(copies[0], rows, dtype)
    built = [candidate.build() for one in (amx, matmul) for candidate in one.candidates(spec)]
    x = torch.randn(rows, spec.in_features).to(dtype)
    results = [kernel.multiply(x, copies[0], None).float() for kernel in built]
    if not (results[0] - results[-1]).norm() < 0.02 * results[-1].norm():
        raise SystemExit("The kernels disagree.")
    times = {kernel.name: [] for kernel in built}
    for _ in range(3):
        for kernel in built:
            products = [partial(_product, kernel, weight) for weight in copies]
            times[kernel.name].append(milliseconds(products, x, 0.05))
    return {name: round(statistics.median(ms), 3) for name, ms in times.items()}


def _product(kernel, weight, x):
    return kernel.multiply(x, weight, None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, default=[2048, 8192], metavar=("IN", "OUT"))
    parser.add_argument("--rows", type=int, nargs="+", default=[17, 32, 64, 128, 256])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    packed = kernels.prepare(random_weight(*options.shape, 128, CPU), CPU)
    copies = [replace(packed, tensors=tuple(map(torch.clone, packed.tensors))) for _ in range(32)]
    result = vars(options) | {"has_amx": amx.library() is not None}
    for dtype in torch.bfloat16, torch.float32:
        result[str(dtype)] = {rows: compare(copies, rows, dtype) for rows in options.rows}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
