"""Seconds per block on a GPU, with reading, packing and writing, on random weights in real shapes.

python benchmarks/gpu_blocks.py 8B --blocks 8
python benchmarks/gpu_blocks.py 8B --efforts standard best --options '{"samples": null}'
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import torch
from random_models import SHAPES, random_rows, write_model

import saliq

MOST_DEFAULT_ROWS = 256


def measure(source, out, effort, device, options):
    options = {"samples": 64} | options
    rows = random_rows((options["samples"] or MOST_DEFAULT_ROWS) + 2)
    shutil.rmtree(out, ignore_errors=True)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    report = saliq.quantize(
        source, out, effort=effort, calib=rows, device=device, progress=False, **options
    )
    whole = time.perf_counter() - started
    blocks = report["block_seconds"]
    return {
        "effort": effort,
        "whole run / blocks": round(whole / len(blocks), 3),
        "mean after the first": round(sum(blocks[1:]) / max(1, len(blocks) - 1), 3),
        "blocks": blocks,
        "kl": report["held_out"]["kl"],
        "peak GiB": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--efforts", nargs="+", default=["standard", "awq"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--options", type=json.loads, default={}, help="for saliq.quantize")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, out = Path(scratch, "source"), Path(scratch, "out")
        write_model(source, args.shape, args.blocks, args.device)
        for effort in args.efforts:
            print(json.dumps(measure(source, out, effort, args.device, args.options)), flush=True)


if __name__ == "__main__":
    main()
