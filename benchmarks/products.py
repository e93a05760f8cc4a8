"""Microseconds on a GPU for the four products of a block, beside cuBLAS and PyTorch's int4 product.

python benchmarks/products.py --rows 1 16 64 256 2048

A round's figure is the median of 25 replays of a CUDA graph. The graph runs four blocks of distinct
weights, so that the L2 cache does not help. Large products drive a GPU to its power limit, which
slows whatever follows, so the products take turns with a rest before each.
"""

import argparse
import statistics
import time
from functools import partial

import torch

from saliq import kernels
from saliq.evaluation.kernel_check import replay_microseconds
from saliq.schemes.weight import QuantizedWeight

# Inputs and outputs of qkv, o, gate with up, and down.
BLOCKS = {
    "8B": [(4096, 6144), (4096, 4096), (4096, 28672), (14336, 4096)],
    "70B": [(8192, 10240), (8192, 8192), (8192, 57344), (28672, 8192)],
    "1.7B": [(2048, 6144), (2048, 2048), (2048, 16384), (8192, 2048)],
}
COPIES, ROUNDS, REST_SECONDS = 4, 3, 0.2


def random_weight(inputs, outputs, group, device="cuda"):
    groups = (outputs, inputs // group)
    return QuantizedWeight(
        torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=device),
        (0.002 + 0.002 * torch.rand(groups, device=device)).half(),
        torch.randint(6, 10, groups, dtype=torch.uint8, device=device),
    )


def saliq_product(weight, dtype):
    return partial(kernels.linear, weight=kernels.prepare(weight, weight.codes.device))


def chained_product(weight, dtype):
    return kernels.chained()(saliq_product(weight, dtype))


def dense_product(weight, dtype):
    return partial(torch.nn.functional.linear, weight=weight.dequantize().to(dtype))


def torch_int4_product(weight, dtype):
    codes = torch._convert_weight_to_int4pack(weight.codes[:, ::2] << 4 | weight.codes[:, 1::2], 8)
    steps = weight.steps.float()
    table = torch.stack((steps.T, ((8 - weight.zeros.float()) * steps).T), dim=2).bfloat16()
    group = weight.group_width
    return lambda x: torch._weight_int4pack_mm(x, codes, group, table)


def block_microseconds(products, weights, rows, dtype, between=None):
    inputs = [torch.randn(rows, w.in_features, device="cuda", dtype=dtype) for w in weights]
    expected = inputs[0].float() @ weights[0].dequantize().T
    error = (products[0](inputs[0]) - expected).norm() / expected.norm()
    if not error < 0.02:
        raise SystemExit(f"A product is wrong at {rows} rows: its relative error is {error:.3g}.")

    def run():
        for product, x in zip(products, inputs, strict=True):
            product(x)
            if between:
                between()

    return replay_microseconds(run) / COPIES


def in_turns(timers, rest=REST_SECONDS):
    """The median of each timer's rounds."""
    rounds = [[time.sleep(rest) or timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def ceilings():
    """Bytes and floating-point operations in a microsecond."""
    source = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    large = source.repeat(8, 1)
    target = torch.empty_like(large)
    runs = partial(torch.neg, large, out=target), partial(torch.mm, source, source)
    copy, product = in_turns([partial(replay_microseconds, run, 5) for run in runs])
    return 2 * large.nbytes / copy, 2 * 8192**3 / product


def host_microseconds(product, x, calls=200):
    """What a call costs the host when no graph is used."""
    product(x)
    start = time.perf_counter()
    for _ in range(calls):
        product(x)
    return (time.perf_counter() - start) / calls * 1e6


def print_row(label, cells):
    print(f"| {label} | " + " | ".join(map(str, cells)) + " |", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block", choices=BLOCKS, default="8B")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    options = parser.parse_args(arguments)
    dtype, shapes = getattr(torch, options.dtype), BLOCKS[options.block]
    weights = [random_weight(*shape, options.group) for shape in shapes * COPIES]
    bandwidth, rate = ceilings()
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e6:.2f} TB/s, {rate / 1e6:.0f} TFLOP/s")
    print_row("Rows", options.rows)
    print_row("---", ["---"] * len(options.rows))

    # An ordinary kernel after each product, as in a model, keeps products from overlapping.
    separator = torch.zeros(1, device="cuda").neg_
    timers = {}
    for label, make, kind, between in (
        ("saliq", chained_product, dtype, None),
        (f"cuBLAS {options.dtype}", dense_product, dtype, None),
        ("torch int4, bfloat16", torch_int4_product, torch.bfloat16, None),
        ("saliq, separated", saliq_product, dtype, separator),
        ("cuBLAS, separated", dense_product, dtype, separator),
    ):
        products = [make(weight, kind) for weight in weights]
        timers[label] = partial(block_microseconds, products, weights, dtype=kind, between=between)
    columns = [in_turns([partial(timer, n) for timer in timers.values()]) for n in options.rows]
    for label, times in zip(timers, zip(*columns, strict=True), strict=True):
        print_row(label, [f"{value:.1f}" for value in times])

    packed = [kernels.prepare(weight, weight.codes.device) for weight in weights[: len(shapes)]]
    size = sum(tensor.nbytes for weight in packed for tensor in weight.tensors)
    work = 2 * sum(inputs * outputs for inputs, outputs in shapes)
    print_row("Floor", [f"{max(size / bandwidth, n * work / rate):.1f}" for n in options.rows])
    names = [sorted({kernels.kernel_name(w, n, dtype) for w in packed}) for n in options.rows]
    print_row("Kernels", map(", ".join, names))
    x = torch.randn(1, weights[0].in_features, device="cuda", dtype=dtype)
    for label, make in (("saliq", saliq_product), ("cuBLAS", dense_product)):
        print(f"Host time a call, {label}: {host_microseconds(make(weights[0], dtype), x):.1f} µs")


if __name__ == "__main__":
    main()
