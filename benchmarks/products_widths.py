"""Each kind of weight beside the dense one: µs for an 8B block on a GPU, or ms a layer on a CPU.

python benchmarks/products_widths.py --rows 1 16 64 256 2048

The methods are those of products_peers.py and products_cpu.py. Rounding the inputs is included.
"""

import argparse
from functools import partial

import products
import products_cpu
import torch
from products_peers import block_microseconds

from saliq.evaluation.kernel_check import GPU_SCHEMES, INTEGERS, random_weight

CUDA = torch.device("cuda")


def on_gpu(options):
    shapes, dtype = products.BLOCKS["8B"] * products.COPIES, getattr(torch, options.dtype)
    made, separator = {}, torch.zeros(1, device=CUDA).neg_
    for scheme in (*INTEGERS, *GPU_SCHEMES):
        weights = [random_weight(outputs, inputs, scheme, CUDA) for inputs, outputs in shapes]
        made[scheme] = [products.saliq_product(weight, dtype) for weight in weights]
    made["dense"] = [products.dense_product(weight, dtype) for weight in weights]
    columns = []
    for rows in options.rows:
        inputs = [torch.randn(rows, width, device=CUDA, dtype=dtype) for width, _ in shapes]
        each = [[lambda x: None] * len(shapes), *made.values()]
        timers = [partial(block_microseconds, own, inputs, separator) for own in each]
        alone, *times = products.in_turns(timers, options.rest)
        columns.append([f"{time - alone:.1f}" for time in times])
    for label, cells in zip(made, zip(*columns, strict=True), strict=True):
        products.print_row(label, cells)


def on_cpu(options):
    torch.set_num_threads(1)
    for label in (*INTEGERS, "dense"):
        is_dense = label == "dense"
        weight = random_weight(8192, 2048, "int4" if is_dense else label, torch.device("cpu"))
        make = products_cpu.dense_product if is_dense else products_cpu.saliq_product
        products_cpu.measure(label, make, weight, torch.float32, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--rest", type=float, default=0.05, help="seconds before each GPU figure")
    parser.add_argument("--megabytes", type=int, default=256, help="of weights to rotate through")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each figure")
    options = parser.parse_args()
    products.print_row("Rows", options.rows)
    products.print_row("---", ["---"] * len(options.rows))
    (on_gpu if torch.cuda.is_available() else on_cpu)(options)


if __name__ == "__main__":
    main()
