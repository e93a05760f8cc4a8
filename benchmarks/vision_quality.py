"""KL of a quantized SmolVLM on the original's answers about photographs that it never saw.

python benchmarks/vision_quality.py WORK_FOLDER
"""

import argparse
import json
from pathlib import Path

import torch
import xxhash
from vision_pictures import CALIBRATION, EVALUATION, photographs, unsplit_model

import saliq
from saliq.core.divergence import Comparison
from saliq.engine.prompt import Prompt, Prompter
from saliq.runtime.loading import SavedModel
from saliq.vision.images import read_image

QUESTIONS = ("Can you describe this image?", "What might this picture be used for, and why?")
REPLY_TOKENS = 48


def load(folder, seen):
    """Every model here has the same tower, so each picture goes through one only once."""
    model = SavedModel(folder).load(torch.float32, torch.device("cpu"))
    tower = model.model.vision_model
    forward = tower.forward

    def remembered(pixel_values, **options):
        key = xxhash.xxh3_128_hexdigest(pixel_values.numpy().tobytes())
        if key not in seen:
            seen[key] = forward(pixel_values, **options)
        return type(seen[key])(last_hidden_state=seen[key].last_hidden_state)

    tower.forward = remembered
    return model


def reply(model, prompt):
    options = {"max_new_tokens": REPLY_TOKENS, "do_sample": False}
    return model.generate(**prompt.inputs(model), **options)[0, len(prompt.ids) :].tolist()


def reply_logits(model, prompt, tokens):
    whole = Prompt(prompt.ids + tokens[:-1], prompt.extras)
    return model(**whole.inputs(model), logits_to_keep=len(tokens)).logits[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--seq-len", type=int, default=256)
    arguments = parser.parse_args()
    source = unsplit_model(arguments.work / "source")
    recipes = {
        "rtn": {"effort": "rtn"},
        "pictures": {"calib": photographs(CALIBRATION)},
        "text": {},
    }
    prompter, seen = Prompter(source), {}
    prompts = [
        prompter.encode_turn([read_image(path), question], None, False)
        for path in photographs(EVALUATION)
        for question in QUESTIONS
    ]
    original = load(source, seen)
    replies = [reply(original, prompt) for prompt in prompts]
    expected = [reply_logits(original, *pair) for pair in zip(prompts, replies, strict=True)]
    print(json.dumps({"recipe": "original", "says": prompter.tokenizer.decode(replies[2])}))
    del original

    for name, recipe in recipes.items():
        out = arguments.work / name
        sizes = {"samples": arguments.samples, "seq_len": arguments.seq_len}
        report = saliq.quantize(source, out, device="cpu", **sizes, **recipe)
        model = load(out, seen)
        scores = [Comparison() for _ in prompts]
        for score, prompt, tokens, logits in zip(scores, prompts, replies, expected, strict=True):
            score.add(logits, reply_logits(model, prompt, tokens))
        total = sum(scores, Comparison())
        result = {
            "recipe": name,
            "group size": report["recipe"]["group_size"],
            "calibration tokens": report["calibration"]["tokens"],
            "kl": round(total.kl, 4),
            "top1": round(total.top1, 3),
            "tokens": total.tokens,
            "kl by prompt": [round(score.kl, 3) for score in scores],
            "says": prompter.tokenizer.decode(reply(model, prompts[2])),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
