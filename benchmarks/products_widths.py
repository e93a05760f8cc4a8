"""One product at each width, beside the dense one: µs a block on a GPU, or ms a layer on a CPU.

python benchmarks/products_widths.py --rows 1 4 16 256

The methods are those of products.py and products_cpu.py.
"""

import argparse

import products
import products_cpu
import torch

from saliq.schemes import WIDTHS
from saliq.schemes.weight import QuantizedWeight


def random_weight(inputs, outputs, group, bits, device):
    grid = (outputs, inputs // group)
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8, device=device)
    steps = (0.03 * (1 + torch.rand(grid, device=device)) / (1 << bits)).half()
    return QuantizedWeight(codes, steps, codes.new_full(grid, 1 << bits - 1), bits)


def on_gpu(label, bits, make, options):
    shapes = products.BLOCKS["8B"] * products.COPIES
    weights = [random_weight(*shape, options.group, bits, "cuda") for shape in shapes]
    made = [make(weight, torch.float16) for weight in weights]
    times = [products.block_microseconds(made, weights, n, torch.float16) for n in options.rows]
    products.print_row(label, [f"{value:.1f}" for value in times])


def on_cpu(label, bits, make, options):
    weight = random_weight(2048, 8192, options.group, bits, "cpu")
    products_cpu.measure(label, make, weight, torch.float32, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 256])
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--megabytes", type=int, default=256, help="of weights to rotate through")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each figure")
    options = parser.parse_args()
    torch.set_num_threads(1)
    measure, method = (on_gpu, products) if torch.cuda.is_available() else (on_cpu, products_cpu)
    products.print_row("Rows", options.rows)
    products.print_row("---", ["---"] * len(options.rows))
    for bits in WIDTHS:
        measure(f"{bits} bits", bits, method.saliq_product, options)
    measure("dense", 4, method.dense_product, options)


if __name__ == "__main__":
    main()
