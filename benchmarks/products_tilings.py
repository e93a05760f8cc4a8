"""Microseconds on a GPU for every tiling that the CUDA kernels could take, as JSON lines.

python benchmarks/products_tilings.py OUT.jsonl --schemes int4 w8a8 --rows 1 16 256 [--ampere]
python benchmarks/products_tilings.py OUT.jsonl --experts --rows 1 16 256

`kernels/cuda/tuning.py` follows these for experts, and for chips before Hopper. Timing is as in
products_peers.py, one shape at a time, and only times of one shape can be compared. With
`--experts`, rows are tokens, in Qwen3-30B-A3B's shapes.
"""

import argparse
import contextlib
import functools
import itertools
import json
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from products import BLOCKS
from products_peers import ampere_chip, product_on

from saliq import kernels
from saliq.core.cuda import compiler
from saliq.core.errors import VariantError
from saliq.evaluation.kernel_check import random_weight
from saliq.kernels.cuda import building, tuning
from saliq.kernels.cuda.tilings import Mma
from saliq.kernels.spec import Fusion, MatmulSpec

CUDA = torch.device("cuda", 0)
EXPERTS, CHOSEN, EXPERT_SHAPES = 128, 8, [(2048, 1536), (768, 2048)]
# Weights take turns until so many bytes have passed, so that the L2 cache does not help.
ROTATED_BYTES, LEAST_COPIES, REPLAYS = 150e6, 4, 3


def choices(spec, chip):
    rows, found = spec.typical_rows, []
    if rows <= 32:
        heights = {1} if spec.repeats else {tuning._mma(spec, chip).rows, 16 if rows > 8 else 8}
        heights = heights if spec.experts else [min(heights)]
        found += itertools.starmap(
            Mma, itertools.product(heights, (2, 4), (2, 4, 8, 16), (2, 3, 4))
        )
    if not chip.is_hopper:
        found += tuning.tiled_choices(spec, chip) if rows > 8 else []
    elif rows > 8 or (spec.experts and not spec.repeats):
        found = found[: len(found) * (not tuning.suits_bytes(spec, chip))]
        found += tuning.wgmma_choices(spec, chip)
    most = 1 if rows > 512 else 8
    return [t for t in found if tuning._fits(t, spec, chip) and getattr(t, "split", 1) <= most]


@functools.cache
def lasting_graph():
    """All others share its memory."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device=CUDA)
    graph.capture_end()
    return graph


def microseconds(calls, separator):
    """`torch.cuda.graph` would collect garbage each time, which takes longer than the timing."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(lasting_graph().pool())
    for call in calls:
        call()
        separator()
    graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return (
        1000
        * statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
        / len(calls)
    )


def copies_of(weight, count=1):
    packed = kernels.stack([kernels.prepare(weight, CUDA)] * count).joined
    needed = max(LEAST_COPIES, int(ROTATED_BYTES / packed.tensors[0].nbytes))
    return [
        replace(packed, tensors=tuple(t.clone() for t in packed.tensors)) for _ in range(needed)
    ]


def dense_cases(scheme, options):
    for inputs, outputs in BLOCKS[options.block]:
        copies = copies_of(random_weight(outputs, inputs, scheme, CUDA))
        for rows in options.rows:
            x = torch.randn(rows, inputs, device=CUDA).to(options.dtype)
            yield MatmulSpec.of(copies[0], rows, x.dtype), [(x, w, None) for w in copies]


def expert_cases(scheme, options):
    for is_down, (inputs, outputs) in enumerate(EXPERT_SHAPES):
        copies = copies_of(random_weight(outputs, inputs, scheme, CUDA), EXPERTS)
        for tokens, is_sorted in itertools.product(options.rows, (False, True)):
            if not is_sorted and (tokens > 64 or is_down):  # Unsorted, down sums too.
                continue
            repeats = 0 if is_sorted else CHOSEN
            fusion, calls = Fusion(None if is_down else 0, repeats), []
            x = torch.randn(tokens * CHOSEN, inputs, device=CUDA).to(options.dtype)
            for weight in copies * (4 if tokens < 8 else 1):
                routes = torch.rand(tokens, EXPERTS, device=CUDA).topk(CHOSEN).indices.flatten()
                if is_sorted:
                    each = torch.arange(EXPERTS + 1, device=CUDA)
                    routes = torch.searchsorted(routes.sort().values, each).int()
                calls.append((x, weight, routes))
            yield MatmulSpec.of(copies[0], len(x), x.dtype, EXPERTS)._replace(fusion=fusion), calls


def build_ahead(cases, chip):
    sources = {
        (
            tiling.name,
            building.source_of(tiling.name, tiling.macros(spec) | getattr(chip, "macros", {})),
        )
        for spec, _ in cases
        for tiling in choices(spec, chip)
    }

    def build(variant):
        with contextlib.suppress(VariantError):
            compiler.machine_code(*variant, chip.architecture)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, sources))


def timed(spec, calls, chip, separator):
    alone, first = microseconds([lambda: None] * len(calls), separator), None
    for tiling in choices(spec, chip):
        multiply = product_on(chip, spec, tiling)
        result = multiply(*calls[0]).float()
        first = result if first is None else first
        time = microseconds([lambda m=multiply, c=call: m(*c) for call in calls], separator)
        yield {
            "shape": (spec.in_features, spec.out_features),
            "rows": spec.rows,
            "experts": spec.experts,
            "fusion": spec.fusion,
            "kernel": tiling.name,
            "tiling": tiling,
            "microseconds": round(time - alone, 2),
            "difference": round(float((result - first).norm() / first.norm()), 4),
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--schemes", nargs="+", default=["int4"])
    parser.add_argument("--block", choices=BLOCKS, default="8B")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float16)
    parser.add_argument("--ampere", action="store_true", help="with an A100's instructions")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--build-only", action="store_true")
    options = parser.parse_args()
    chip = ampere_chip() if options.ampere else building.chip_of(CUDA)
    with torch.cuda.stream(torch.cuda.Stream()), options.output.open("a") as file:
        separator = torch.zeros(1, device=CUDA).neg_
        separator()
        for scheme in options.schemes:
            cases = list((expert_cases if options.experts else dense_cases)(scheme, options))
            build_ahead(cases, chip)
            for case in () if options.build_only else cases:
                for found in timed(*case, chip, separator):
                    label = {"scheme": scheme, "ampere": options.ampere}
                    print(json.dumps(label | found), file=file, flush=True)


if __name__ == "__main__":
    main()
