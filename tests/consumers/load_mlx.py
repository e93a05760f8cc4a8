"""Runs in mlx-lm's environment: loads folders, and can quantize them as mlx-lm does."""

from pathlib import Path

import mlx.core as mx
import numpy
import torch
from jobs import in_this_process, serve
from mlx_lm import convert
from mlx_lm.utils import load_model


def observe(folder, ids, quantized_from=None):
    if quantized_from:
        convert(quantized_from, folder, quantize=True, q_group_size=32)
    model, _ = load_model(Path(folder))
    dtype = str(model(mx.array([ids[:1]])).dtype)
    model.set_dtype(mx.float32)  # On a CPU, it also sums in 16 bits.
    logits = torch.from_numpy(numpy.array(model(mx.array([ids]))))
    return {"logprobs": logits[0, :-1].log_softmax(-1), "dtype": dtype}


if __name__ == "__main__":
    serve(observe, in_this_process)
