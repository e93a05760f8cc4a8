"""Comparing the results of vision-language models."""

import torch
from pictures import picture

from saliq.core.divergence import Comparison
from saliq.engine.prompt import Prompter
from saliq.runtime.loading import SavedModel

CPU = torch.device("cpu")


def contents(folder):
    """Without the report, which holds timings."""
    files = (path for path in folder.rglob("*") if path.is_file() and "report" not in path.name)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@torch.no_grad()
def logits(folder, device=CPU):
    """On pictures that no test calibrates on."""
    model, prompter = SavedModel(folder).load(torch.float32, device), Prompter(folder)
    prompts = [
        prompter.encode_turn([picture(90 + i), "What is it?"], None, False) for i in range(4)
    ]
    return torch.cat([model(**prompt.inputs(model)).logits[0] for prompt in prompts]).cpu()


def divergence(original, quantized, device=CPU):
    comparison = Comparison()
    comparison.add(logits(original), logits(quantized, device))
    return comparison.kl
