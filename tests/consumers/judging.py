"""Comparing what an engine computes with what `saliq.load` does."""

import shlex
from pathlib import Path

import torch

import saliq
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe
from saliq.runtime.loading import SavedModel

PROMPTS = torch.randint(8, 200, (32, 40), generator=torch.Generator().manual_seed(1)).tolist()
IDS = PROMPTS[0]
QUESTION = "What is the capital of France?"
# bfloat16 alone moves these models by up to 0.03. Plain rounding to 4 bits moves them by 0.2.
TOLERANCE = 0.05
# Between the logits of two experts. bfloat16 tips the choice at 0.004, and the usual gap is 0.5.
CLEAR_GAP = 0.03


def reference(folder):
    if SavedModel(folder).packed is None:
        return SavedModel(folder).load(torch.float32, torch.device("cpu"))
    return saliq.load(folder, torch.float32, "cpu")


@torch.no_grad()
def expected_logprobs(folder, ids=IDS):
    return reference(folder)(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)


@torch.no_grad()
def untied_prompt(folder):
    """For Llama 4, whose tokens cannot all take both experts: one where every choice is clear."""
    model, gaps = reference(folder), []

    def note_gap(_router, _inputs, scores_and_logits):
        first, second = scores_and_logits[1].topk(2).values.T
        gaps.append((first - second).min())

    for name, module in model.named_modules():
        if name.endswith(".router"):
            module.register_forward_hook(note_gap)
    for ids in PROMPTS:
        gaps.clear()
        model(torch.tensor([ids]))
        if min(gaps) > CLEAR_GAP:
            return ids
    raise AssertionError("Every prompt has a token that is torn between two experts.")


def distances(seen, expected):
    """At each position, as a share of the log-probabilities' spread. `seen` may have gaps."""
    expected = expected.where(seen.isfinite(), torch.nan)
    seen, expected = (each - each.nanmean(-1, keepdim=True) for each in (seen, expected))
    shares = (seen - expected).square().nansum(-1) / expected.square().nansum(-1)
    return shares.sqrt().nan_to_num(torch.inf)


def outcome(engine, folder, ids=IDS, **options):
    """`right`, `stops: <the error>` or `wrong: <how>`."""
    seen = engine.observe(folder, ids, **options)
    if "error" in seen:
        return f"stops: {seen['error']}"
    if seen.get("missing"):
        return f"wrong: it made up {seen['missing'][0]}"
    distance = distances(seen["logprobs"], expected_logprobs(folder, ids)).square().mean().sqrt()
    return "right" if distance < TOLERANCE else f"wrong: off by {distance:.3f}"


def verdict(folder, engine):
    return inspect(folder, Recipe(), False)["engines"][engine]


def mended(folder, engine):
    """The result of the `saliq convert` that inspect proposes, if it proposes one."""
    fixes = [each["fix"] for each in verdict(folder, engine)["findings"] if each["fatal"]]
    if not fixes or not (fixes[0] or "").startswith("saliq convert"):
        return None
    _, _, source, destination, _, format, *target = shlex.split(fixes[0])
    saliq.convert(source, destination, format, target=target[1] if target else None)
    return Path(destination)
