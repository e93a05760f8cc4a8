"""Each kind of weight beside the dense one: µs for an 8B block on a GPU, or ms a layer on a CPU.

python benchmarks/products_widths.py --rows 1 16 64 256 2048

The methods are those of products_peers.py and products_cpu.py. Rounding the inputs is included.
`--humming` times that project's kernels too, each on its own rounding of the same weights.
"""

import argparse
from functools import partial

import products
import products_cpu
import torch
from products_peers import attempt, block_microseconds, worst_error

from saliq.evaluation.kernel_check import GPU_SCHEMES, INTEGERS, random_weight

CUDA = torch.device("cuda")
_FP4, _FP8 = {"dtype": "float4e2m1"}, {"dtype": "float8e4m3"}
# Its settings for weights and for inputs.
IN_HUMMING = {
    **{
        name: ({"dtype": f"uint{bits}", "group_size": 128, "has_zero_point": True}, {})
        for name, bits in INTEGERS.items()
    },
    "nvfp4a16": (
        _FP4 | {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
        {},
    ),
    "mxfp4": (_FP4 | {"group_size": 32, "scale_dtype": "float8e8m0"}, {}),
    "fp8": (_FP8, _FP8),
    "w8a8": ({"dtype": "int8"}, {"dtype": "int8"}),
    "w4afp8": ({"dtype": "int4", "group_size": 128}, _FP8),
}


def humming_products(scheme, weights, dtype):
    from humming.layer import HummingLayer

    layers = []
    for weight in weights:
        shape, settings = weight.codes.shape, map(dict, IN_HUMMING[scheme])
        layers.append(HummingLayer(*shape, *settings, torch_dtype=dtype).cuda())
        layers[-1].load_from_unquantized(weight.dequantize().to(dtype))
        layers[-1].transform()
    x = torch.randn(16, weights[0].in_features, device=CUDA, dtype=dtype)
    if not (error := worst_error(layers[:1], weights[:1], [x])) < 0.5:
        raise ValueError(f"Its relative error is {error:.3g}.")
    return layers


def on_gpu(options):
    shapes, dtype = products.BLOCKS["8B"] * products.COPIES, getattr(torch, options.dtype)
    made, separator = {}, torch.zeros(1, device=CUDA).neg_
    for scheme in options.schemes:
        weights = [random_weight(outputs, inputs, scheme, CUDA) for inputs, outputs in shapes]
        made[scheme] = [products.saliq_product(weight, dtype) for weight in weights]
        making = partial(humming_products, scheme, weights, dtype)
        if options.humming and (layers := attempt(making, {}, scheme)):
            made[f"{scheme}, Humming"] = layers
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
    parser.add_argument("--schemes", nargs="+", default=[*INTEGERS, *GPU_SCHEMES], help="on a GPU")
    parser.add_argument("--humming", action="store_true")
    parser.add_argument("--rest", type=float, default=0.05, help="seconds before each GPU figure")
    parser.add_argument("--megabytes", type=int, default=256, help="of weights to rotate through")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each figure")
    options = parser.parse_args()
    products.print_row("Rows", options.rows)
    products.print_row("---", ["---"] * len(options.rows))
    (on_gpu if torch.cuda.is_available() else on_cpu)(options)


if __name__ == "__main__":
    main()
