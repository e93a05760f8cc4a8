"""What the CPU graph and the 8-bit head each gain in decoding one sequence, as JSON.

python benchmarks/speed_cpu_parts.py [QUANTIZED_MODEL]

Without a model, it has random weights in SmolLM2-1.7B's shapes. Rounds alternate between the
variants, and one thread is timed in CPU time, which other programs disturb less.
"""

import argparse
import json
import math
import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from serving_random import word_tokenizer
from speed_cpu import random_model

import saliq
from saliq.engine.core import Engine, run_request
from saliq.engine.request import Request
from saliq.engine.runners.fused import graphs, modules
from saliq.engine.runners.fused.building import forget
from saliq.engine.sampling import SamplingParams

VARIANTS = {
    "both": nullcontext(),
    "no CPU graph": patch.object(graphs, "_CPU_GRAPH_ROWS", 0),
    "no 8-bit head": patch.object(modules, "INT8_HEAD_WEIGHTS", math.inf),
}


def milliseconds_a_token(engine, tokens):
    sampling = SamplingParams(tokens + 1, temperature=0, logit_bias={0: -100, 2: -100})
    times = [time.thread_time() for _ in run_request(engine, Request([9, 99, 999], sampling, 2048))]
    return round(1000 * (times[-1] - times[0]) / tokens, 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()
    torch.set_num_threads(1)
    # Only a bfloat16 model gets an 8-bit head.
    if options.model:
        model = saliq.load(options.model, "bfloat16", "cpu")
    else:
        model = random_model(is_packed=True).bfloat16()
    tokenizer, engines = word_tokenizer(model.config.vocab_size), {}
    for name, variant in VARIANTS.items():
        forget(model)
        with variant:
            engines[name] = Engine(model, tokenizer)
            milliseconds_a_token(engines[name], 3)  # Builds the kernels, and records the graph.
    rounds = {name: [] for name in VARIANTS}
    for _ in range(options.rounds):
        for name, variant in VARIANTS.items():
            with variant:
                rounds[name].append(milliseconds_a_token(engines[name], options.tokens))
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].splitlines()[0]
    result = {
        "model": Path(options.model).name if options.model else "random, SmolLM2-1.7B's shapes",
        "processor": processor.strip("\t: "),
        "torch": torch.__version__,
        "median_ms_a_token": {name: statistics.median(ms) for name, ms in rounds.items()},
        "rounds_ms_a_token": rounds,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
