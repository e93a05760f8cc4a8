"""Tokens a second for random weights in Qwen3.5's shapes, with and without the delta rule fused.

python benchmarks/speed_hybrid.py 0.8B --device cpu --batches 1 8

Rounds alternate between the two, so that a busy machine slows both.
"""

import argparse
import copy
import functools
import statistics
from unittest import mock

import torch
import transformers
from products import print_row, random_weight
from transformers.initialization import no_init_weights

from saliq.core.devices import has_fast_bfloat16
from saliq.engine.runners.fused import building, fast_path
from saliq.evaluation.timing import Workload, measure
from saliq.layers.linear import PackedLinear

GROUP, NARROWEST_PACKED = 128, 128
NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
NAMES += ("num_key_value_heads", "linear_num_value_heads")
SHAPES = {"0.8B": (1024, 3584, 24, 8, 2, 16), "9B": (4096, 12288, 32, 16, 4, 32)}


@torch.no_grad()
def random_model(shape, device):
    dtype = torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
    sizes = dict(zip(NAMES, SHAPES[shape], strict=True))
    config = transformers.Qwen3_5TextConfig(**sizes, tie_word_embeddings=True)
    with no_init_weights(), device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.tie_weights()
    weight_of = functools.cache(
        lambda outputs, inputs: random_weight(inputs, outputs, GROUP, device)
    )
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear) and module.out_features >= NARROWEST_PACKED:
            layer = PackedLinear(module.in_features, module.out_features, None, dtype)
            layer.hold(weight_of(*module.weight.shape), device)
            model.model.layers.set_submodule(name, layer)
    for name, parameter in model.named_parameters():
        if not name.endswith(("A_log", "dt_bias", "norm.weight")):
            parameter.copy_(parameter.normal_(std=0.05).bfloat16())
    return model.eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = random_model(options.shape, options.device)
    models = {"The kernel": model, "Their own code": copy.deepcopy(model)}
    assert fast_path(model).layout.recurrent
    with mock.patch.object(building, "has_delta_rule", return_value=False):
        assert fast_path(models["Their own code"]).layout.has_opaque_states
    workload = Workload(options.prompt_tokens, options.new_tokens, options.batches, 1)
    rounds = [
        [measure(one, workload).rates for one in models.values()] for _ in range(options.rounds)
    ]
    print_row("Recurrent layers", ["Batch", "Decode", "Prefill"])
    for name, own in zip(models, zip(*rounds, strict=True), strict=True):
        for batch, rates in zip(options.batches, zip(*own, strict=True), strict=True):
            kinds = [one.decode for one in rates], [one.prefill for one in rates]
            print_row(name, [batch, *(f"{statistics.median(kind):.1f}" for kind in kinds)])


if __name__ == "__main__":
    main()
