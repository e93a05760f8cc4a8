"""Runs in an engine's environment: loads folders with stock transformers."""

import importlib.util

import torch
import transformers
from jobs import in_this_process, serve


def reply(folder, model, question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :])


def first_output(folder, auto, inputs):
    """Of a model that is not causal, as the class `auto` loads it."""
    model, report = getattr(transformers, auto).from_pretrained(folder, output_loading_info=True)
    output = model(**{name: torch.tensor([ids]) for name, ids in inputs.items()})[0][0]
    return {"missing": sorted(report["missing_keys"]), "output": output.float()}


@torch.no_grad()
def observe(folder, ids, question=None, widened=False, auto=None, shown=None, **inputs):
    """If `widened`, it computes in float32, once a first call has expanded the weights.

    `shown` are all the inputs of a prompt with a picture, in place of `ids`.
    """
    if auto:
        return first_output(folder, auto, inputs | ({"input_ids": ids} if ids else {}))
    config = transformers.AutoConfig.from_pretrained(folder)
    is_vlm = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if is_vlm else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    if widened:
        model(torch.tensor([ids[:2]]))
        torch.nn.Module.float(model)
    given = {name: torch.tensor(rows) for name, rows in (shown or {"input_ids": [ids]}).items()}
    return {
        "missing": sorted(report["missing_keys"]),
        "logprobs": model(**given).logits[0, :-1].float().log_softmax(-1),
        "reply": question and reply(folder, model, question),
    }


if __name__ == "__main__":
    engines = list(filter(importlib.util.find_spec, ("gptqmodel", "compressed_tensors")))
    assert len(engines) == 1, engines
    serve(observe, in_this_process)
