"""Microseconds on a GPU for the four products of a block, beside other projects' 4-bit kernels.

python benchmarks/products_peers.py results.json --rows 1 16 64 256 2048

Marlin and Machete need the `vllm` package, and Humming needs `humming-kernels`. A kernel that is
missing, fails or is wrong is recorded as such, and the others go on. The file is rewritten after
each row count.

Timing is as in products.py. An ordinary small kernel follows each product, as in a model, and the
time of a graph of those alone is subtracted.
"""

import argparse
import importlib.metadata
import json
import traceback
from functools import cache, partial
from pathlib import Path
from typing import ClassVar
from unittest import mock

import torch
from products import (
    BLOCKS,
    COPIES,
    ceilings,
    dense_product,
    in_turns,
    print_row,
    random_weight,
    replay_microseconds,
    saliq_product,
)

from saliq import kernels
from saliq.formats import awq_gemm, bitstream
from saliq.kernels import dequant_matmul
from saliq.kernels.choice import choose_expand
from saliq.kernels.cuda import building, tuning
from saliq.kernels.cuda import products as cuda_products
from saliq.kernels.cuda.tilings import Chip
from saliq.kernels.spec import MatmulSpec

PACKAGES = ("torch", "triton", "vllm", "humming-kernels")
LARGEST_ERROR = 0.01
A100_SHARED_BYTES = 166912


class AmpereChip(Chip):
    """Is tuned and launched as an A100, but gets code that this GPU can load."""

    # It takes the source's branches for Ampere, which do without Hopper's copy engine.
    macros: ClassVar = {"__CUDA_ARCH__": 800}

    @property
    def architecture(self):
        return "sm_{}{}".format(*torch.cuda.get_device_capability())


def ampere_chip():
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    return AmpereChip((8, 0), processors, A100_SHARED_BYTES)


def product_on(chip, spec, tiling):
    macros = tiling.macros(spec) | getattr(chip, "macros", {})
    with (
        mock.patch.object(building, "chip_of", lambda _: chip),
        mock.patch.object(type(tiling), "macros", lambda *_: macros),
    ):
        return cuda_products.product(spec, tiling)


def forced_product(build, weight, dtype):
    packed = kernels.prepare(weight, weight.codes.device)
    multiply = cache(lambda rows: build(MatmulSpec.of(packed, rows, dtype)))
    return lambda x: multiply(len(x))(x, packed, None)


def build_for_ampere(spec):
    return product_on(ampere_chip(), spec, tuning.best(spec, ampere_chip()))


def build_dequant(spec):
    return partial(dequant_matmul.multiply, choose_expand(spec))


def marlin_product(weight, dtype):
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils
    from vllm.scalar_type import scalar_types

    device, inputs, outputs = weight.codes.device, weight.in_features, weight.out_features
    steps, zeros = weight.steps.T.to(dtype).contiguous(), weight.zeros.T.int().contiguous()
    no_order = marlin_utils.marlin_make_empty_g_idx(device)
    words = bitstream.pack(weight.codes, 4).T.contiguous()
    return partial(
        marlin_utils.apply_gptq_marlin_linear,
        weight=ops.gptq_marlin_repack(words, no_order, inputs, outputs, 4),
        weight_scale=marlin_utils.marlin_permute_scales(steps, inputs, outputs, weight.group_width),
        weight_zp=marlin_utils.marlin_zero_points(zeros, len(zeros), outputs, 4),
        g_idx=no_order,
        g_idx_sort_indices=no_order,
        workspace=marlin_utils.marlin_make_workspace_new(device),
        wtype=scalar_types.uint4,
        output_size_per_partition=outputs,
        input_size_per_partition=inputs,
        is_k_full=True,
    )


def machete_product(weight, dtype):
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    steps = weight.steps.T.to(dtype).contiguous()
    words = bitstream.pack(weight.codes, 4).contiguous().T
    return partial(
        ops.machete_mm,
        b_q=ops.machete_prepack_B(words, dtype, scalar_types.uint4, dtype),
        b_type=scalar_types.uint4,
        b_group_scales=steps,
        b_group_zeros=(-steps * weight.zeros.T).contiguous(),
        b_group_size=weight.group_width,
    )


def humming_product(weight, dtype):
    from humming.layer import HummingLayer

    layer = HummingLayer(
        shape_n=weight.out_features,
        shape_k=weight.in_features,
        weight_config={"quant_method": "awq", "bits": 4, "group_size": weight.group_width},
        torch_dtype=dtype,
    ).cuda()
    layer.load_from_tensors(awq_gemm.encode(weight))
    layer.transform()
    return layer


KERNELS = {
    "saliq": saliq_product,
    "saliq-ampere": partial(forced_product, build_for_ampere),
    "saliq-dequant": partial(forced_product, build_dequant),
    "cublas": dense_product,
    "marlin": marlin_product,
    "machete": machete_product,
    "humming": humming_product,
}


def worst_error(products, weights, inputs):
    errors = []
    for product, weight, x in zip(products, weights, inputs, strict=True):
        expected = x.float() @ weight.dequantize().T
        errors.append((product(x) - expected).norm() / expected.norm())
    return torch.stack(errors).max().item()


def block_microseconds(products, inputs, separator):
    def run():
        for product, x in zip(products, inputs, strict=True):
            product(x)
            separator()

    return replay_microseconds(run) / COPIES


def attempt(work, failures, label):
    """What `work` returns, or None once its error is recorded."""
    try:
        return work()
    except Exception as error:  # Each project has errors of its own.
        traceback.print_exc()
        failures[label] = repr(error)
        return None


def checked_timer(products, weights, inputs, separator):
    error = worst_error(products, weights, inputs)
    if not error < LARGEST_ERROR:
        raise ValueError(f"Its relative error is {error:.3g}.")
    timer = partial(block_microseconds, products, inputs, separator)
    timer()  # A kernel that cannot be captured fails here, and not during the others' turns.
    return timer, error


def measure(made, weights, rows, dtype, failures):
    inputs = [torch.randn(rows, w.in_features, device="cuda", dtype=dtype) for w in weights]
    separator = torch.zeros(1, device="cuda").neg_
    timers, errors = {}, {}
    for name, products in made.items():
        check = partial(checked_timer, products, weights, inputs, separator)
        if checked := attempt(check, failures, f"{name} at {rows} rows"):
            timers[name], errors[name] = checked
    no_products = [lambda x: None] * len(inputs)
    separators = partial(block_microseconds, no_products, inputs, separator)
    alone, *times = in_turns([separators, *timers.values()])
    return {
        "microseconds": {name: round(t - alone, 2) for name, t in zip(timers, times, strict=True)},
        "subtracted_microseconds": round(alone, 2),
        "relative_errors": errors,
    }


def describe_run(options):
    installed = {found.name.replace("_", "-") for found in importlib.metadata.distributions()}
    bandwidth, rate = ceilings()
    return {
        "gpu": torch.cuda.get_device_name(),
        "terabytes_a_second": round(bandwidth / 1e6, 2),
        "teraflops": round(rate / 1e6),
        "commit": options.commit,
        "versions": {p: importlib.metadata.version(p) for p in PACKAGES if p in installed},
        "cuda": torch.version.cuda,
        "block": options.block,
        "group": options.group,
        "dtype": options.dtype,
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--only", nargs="+", choices=KERNELS, default=list(KERNELS))
    parser.add_argument("--block", choices=BLOCKS, default="8B")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--commit", help="of saliq, to record with the results")
    options = parser.parse_args(arguments)
    dtype = getattr(torch, options.dtype)
    weights = [random_weight(*shape, options.group) for shape in BLOCKS[options.block] * COPIES]
    columns, failures, made = {}, {}, {}
    results = describe_run(options) | {"rows": columns, "failures": failures}
    for name in options.only:
        making = map(partial(KERNELS[name], dtype=dtype), weights)
        if products := attempt(partial(list, making), failures, name):
            made[name] = products
    for rows in options.rows:
        columns[rows] = measure(made, weights, rows, dtype, failures)
        options.output.write_text(json.dumps(results, indent=2) + "\n")

    print_row("Rows", options.rows)
    print_row("---", ["---"] * len(options.rows))
    for name in options.only:
        print_row(name, [column["microseconds"].get(name, "failed") for column in columns.values()])


if __name__ == "__main__":
    main()
