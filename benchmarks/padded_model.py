"""A Llama padded with zeros until 128 divides every width. Its logits stay the same.

python benchmarks/padded_model.py MODEL OUT

It lets schemes with blocks of 128 be scored on a model that is small enough to run every tool on.
"""

import argparse
import copy
import math

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BLOCK = 128


def rounded_up(count, unit):
    return -(-count // unit) * unit


def padded(model):
    config, old = copy.deepcopy(model.config), model.config
    config.intermediate_size = rounded_up(old.intermediate_size, BLOCK)
    heads = rounded_up(old.num_key_value_heads, BLOCK // math.gcd(BLOCK, old.head_dim))
    config.num_attention_heads = heads * old.num_attention_heads // old.num_key_value_heads
    config.num_key_value_heads = heads
    config.hidden_size = rounded_up(old.hidden_size, math.lcm(BLOCK, config.num_attention_heads))
    # A norm takes its mean over the zeros too.
    thinning = old.hidden_size / config.hidden_size
    config.rms_norm_eps *= thinning
    wider = AutoModelForCausalLM.from_config(config, dtype=model.dtype)
    for name, values in model.state_dict().items():
        place = wider.get_parameter(name).data.zero_()
        factor = thinning**0.5 if values.ndim == 1 else 1
        place[tuple(map(slice, values.shape))] = values * factor
    return wider


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    wider, ids = padded(model), torch.arange(64)[None]
    torch.testing.assert_close(wider(ids).logits, model(ids).logits, atol=1e-2, rtol=0)
    wider.bfloat16().save_pretrained(args.out)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.out)


if __name__ == "__main__":
    main()
