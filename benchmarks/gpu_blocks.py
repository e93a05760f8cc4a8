"""Seconds per block on a GPU, with reading, packing and writing, on random weights in real shapes.

python benchmarks/gpu_blocks.py 8B --efforts standard fast --schemes int4 nvfp4 q4_k_m
python benchmarks/gpu_blocks.py 8B --efforts best --options '{"samples": 256}'
"""

import argparse
import itertools
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from random_models import SHAPES, random_rows, write_model

import saliq
from saliq.quantization.sensitivity.fisher_pass import FisherPass

MOST_DEFAULT_ROWS = 256
OTHER_SCHEMES = {"int4": {}, "mlx": {"format": "mlx"}, "fp8-cache": {"kv_cache": "fp8"}}


def measure(source, out, blocks, device, options):
    rows = random_rows((options.get("samples") or MOST_DEFAULT_ROWS) + 2)
    shutil.rmtree(out, ignore_errors=True)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    passes, untimed = [], FisherPass.run

    def timed(fisher_pass):
        started = time.perf_counter()
        untimed(fisher_pass)
        passes.append(time.perf_counter() - started)

    started = time.perf_counter()
    with mock.patch.object(FisherPass, "run", timed):
        report = saliq.quantize(source, out, calib=rows, device=device, progress=False, **options)
    whole, seconds = time.perf_counter() - started, report["block_seconds"][:blocks]
    return {
        "whole run / blocks": round(whole / blocks, 3),
        "Fisher pass / blocks": round(sum(passes) / blocks, 3),
        "mean after the first": round(sum(seconds[1:]) / max(1, blocks - 1), 3),
        "median": round(statistics.median(seconds), 3),
        "blocks": [round(own, 2) for own in seconds],
        "kl": round(report["held_out"]["kl"], 5),
        "peak GiB": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--efforts", nargs="+", default=["standard", "awq"])
    parser.add_argument("--schemes", nargs="+", default=["int4"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--options", type=json.loads, default={}, help="for saliq.quantize")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        write_model(source, args.shape, args.blocks, args.device)
        for effort, scheme in itertools.product(args.efforts, args.schemes):
            options = {"effort": effort} | OTHER_SCHEMES.get(scheme, {"scheme": scheme})
            found = measure(source, out, args.blocks, args.device, options | args.options)
            print(json.dumps({"effort": effort, "scheme": scheme} | found), flush=True)


if __name__ == "__main__":
    main()
