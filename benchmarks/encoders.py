"""An embedding model and an encoder-decoder against plain rounding, on their own kinds of task.

python benchmarks/encoders.py TEXT WORK

TEXT is English prose, and WORK a folder for the results. Stock transformers does the scoring, on
dense copies of them.
"""

import json
import re
import sys
from pathlib import Path

import torch
import transformers

import saliq

SENTENCES, PROMPTS, ANSWER_TOKENS = 256, 48, 32
TASKS = ("Translate to German: {}", "Summarize: {}", "Write a question about this: {}")


def sentences_in(file, count):
    found = re.findall(r"(?<=\. )[A-Z][^.\n<@]{40,240}\.", Path(file).read_text("utf-8"))
    return found[:: len(found) // count][:count]


def embedding_error(name, folders, text):
    """One less the cosine between the mean-pooled embeddings."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(sentences_in(text, SENTENCES), padding=True, return_tensors="pt")

    def embedded(folder):
        hidden = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
        return (hidden * inputs.attention_mask[..., None]).sum(1)

    original = embedded(name)
    return [1 - torch.cosine_similarity(original, embedded(each)).mean() for each in folders]


def answer_error(name, folders, text):
    """KL on the original's own greedy answers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [TASKS[n % 3].format(each) for n, each in enumerate(sentences_in(text, PROMPTS))]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    original, *others = map(transformers.AutoModelForSeq2SeqLM.from_pretrained, (name, *folders))
    answers = original.generate(**inputs, max_new_tokens=ANSWER_TOKENS)
    is_token = answers[:, 1:] != tokenizer.pad_token_id

    def predicted(model):
        return model(**inputs, decoder_input_ids=answers[:, :-1]).logits[is_token].log_softmax(-1)

    expected = predicted(original)
    return [(expected.exp() * (expected - predicted(each))).sum(1).mean() for each in others]


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": embedding_error,
    "google/flan-t5-small": answer_error,
}


def dense_result(name, effort, work):
    packed, dense = (work / f"{Path(name).name}-{effort}{end}" for end in ("", "-dense"))
    saliq.quantize(name, packed, effort=effort, progress=False)
    saliq.convert(packed, dense, "dense", dtype="float32", overwrite=True)
    return dense


if __name__ == "__main__":
    for name, score in MODELS.items():
        folders = [dense_result(name, effort, Path(sys.argv[2])) for effort in ("standard", "rtn")]
        with torch.no_grad():
            ours, plain = map(float, score(name, folders, sys.argv[1]))
        print(json.dumps({"model": name, "saliq": ours, "rtn": plain, "ratio": ours / plain}))
