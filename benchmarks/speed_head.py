"""What reading the head from an 8-bit copy changes in a model's predictions, on a CPU.

python benchmarks/speed_head.py ORIGINAL_MODEL text.txt [more.txt ...]
"""

import argparse
from pathlib import Path

import torch
import transformers

from saliq.engine.runners.fused.modules import FloatLinear, int8_head
from saliq.kernels.fused_ops import fused_ops_for
from saliq.kernels.fused_ops.gpu import TritonOps


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=512, help="from each text")
    parser.add_argument("--triton", action="store_true", help="a GPU's way; TRITON_INTERPRET=1")
    options = parser.parse_args()
    # In float32, so that no other rounding is counted.
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    head = model.get_output_embeddings()
    narrow = head.weight.bfloat16()
    quicker = int8_head(FloatLinear(fused_ops_for(model.device, narrow.dtype), narrow, head.bias))
    if options.triton:
        quicker.head.ops = TritonOps(model.device)
    for path in options.texts:
        ids = tokenizer(
            path.read_text("utf-8")[: 8 * options.tokens], return_tensors="pt"
        ).input_ids
        hidden = model.get_decoder()(ids[:, : options.tokens]).last_hidden_state[0]
        exact = head(hidden).log_softmax(-1)
        found = torch.cat([quicker(rows) for rows in hidden.split(8)]).log_softmax(-1)
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        changed = (exact.argmax(-1) != found.argmax(-1)).sum()
        print(f"{path.name}: {divergence:.6f} nats, and {changed} likeliest tokens changed")


if __name__ == "__main__":
    main()
