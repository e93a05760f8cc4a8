"""Tokens a second on a CPU, for random weights in SmolLM2-1.7B's shapes, beside transformers.

python benchmarks/speed_cpu.py --threads 1 2

Rounds alternate between the engines, so that a busy machine slows both.
"""

import argparse
import functools
import statistics

import torch
import transformers
from products import print_row, random_weight
from transformers.initialization import no_init_weights

from saliq.core.devices import has_fast_bfloat16
from saliq.engine.generation import speed_up
from saliq.evaluation.timing import Workload, measure
from saliq.layers.linear import PackedLinear

CPU, GROUP = torch.device("cpu"), 128
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24}


@functools.cache
def weight_of(outputs, inputs):
    """Layers of one shape get copies of one weight, since drawing 1.7B numbers is slow."""
    return random_weight(inputs, outputs, GROUP, CPU)


@functools.cache
def dense_of(outputs, inputs):
    return weight_of(outputs, inputs).dequantize().bfloat16()


@torch.no_grad()
def random_model(is_packed):
    dtype = torch.float32 if is_packed and not has_fast_bfloat16(CPU) else torch.bfloat16
    config = transformers.LlamaConfig(**SIZES, vocab_size=49152, tie_word_embeddings=True)
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    model.lm_head.weight.copy_(dense_of(8192, 2048).repeat(6, 1))
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear) and is_packed:
            layer = PackedLinear(module.in_features, module.out_features, None, dtype)
            layer.hold(weight_of(*module.weight.shape), CPU)
            model.model.layers.set_submodule(name, layer)
        elif isinstance(module, torch.nn.Linear):
            module.weight.copy_(dense_of(*module.weight.shape))
    if is_packed:
        speed_up(model)
    return model.eval()


def spread(values):
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    # Dense decoding is slow, and only its prefill is a rival.
    engines = {
        "saliq": (random_model(True), Workload(256, 32, [1], 1)),
        "transformers bfloat16": (random_model(False), Workload(256, 5, [1], 1)),
    }
    print_row("Engine", ["Threads", "Decode", "Prefill", "Kernels"])
    print_row("---", ["---"] * 4)
    for threads in options.threads:
        torch.set_num_threads(threads)
        measure(*engines["saliq"])  # Builds the kernels.
        rounds = [
            [measure(*engine).rates[0] for engine in engines.values()]
            for _ in range(options.rounds)
        ]
        for name, rates in zip(engines, zip(*rounds, strict=True), strict=True):
            figures = spread([one.decode for one in rates]), spread([one.prefill for one in rates])
            chosen = ", ".join(rates[0].decode_kernels + rates[0].prefill_kernels)
            print_row(name, [threads, *figures, chosen])


if __name__ == "__main__":
    main()
