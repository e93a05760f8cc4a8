"""KL of a quantized SmolVLM on the original's answers about photographs that it never saw.

python benchmarks/vision_quality.py WORK_FOLDER standard:text awq:photographs

Each run names an effort, and what it calibrates on: default, text or photographs.
"""

import argparse
import json
from pathlib import Path

import torch
import xxhash
from default_rows import default_rows
from transformers import AutoTokenizer
from vision_pictures import CALIBRATION, EVALUATION, MODEL, photographs, unsplit_model

import saliq
from saliq.checkpoint.hub.resolving import model_folder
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
    parser.add_argument("runs", nargs="+", metavar="EFFORT:CALIBRATION")
    parser.add_argument("--options", type=json.loads, default={}, help="for saliq.quantize")
    parser.add_argument("--tiles", action="store_true", help="up to 17 to a picture, as published")
    arguments = parser.parse_args()
    source = model_folder(MODEL) if arguments.tiles else unsplit_model(arguments.work / "source")
    text = default_rows(AutoTokenizer.from_pretrained(source))
    data = {"default": None, "text": text, "photographs": photographs(CALIBRATION)}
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

    for name in arguments.runs:
        effort, calibration = name.split(":")
        out = arguments.work / f"{effort}-{calibration}"
        recipe = {"effort": effort, "calib": data[calibration]} | arguments.options
        report = saliq.quantize(source, out, device="cpu", **recipe)
        model = load(out, seen)
        scores = [Comparison() for _ in prompts]
        for score, prompt, tokens, logits in zip(scores, prompts, replies, expected, strict=True):
            score.add(logits, reply_logits(model, prompt, tokens))
        total = sum(scores, Comparison())
        result = {
            "recipe": name,
            "group size": report["recipe"]["group_size"],
            "calibration tokens": report["calibration"]["tokens"],
            "held-out kl": round(report["held_out"]["kl"], 4),
            "kl": round(total.kl, 4),
            "top1": round(total.top1, 3),
            "tokens": total.tokens,
            "kl by prompt": [round(score.kl, 3) for score in scores],
            "says": prompter.tokenizer.decode(reply(model, prompts[2])),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
