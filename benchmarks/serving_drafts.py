"""What drafts and a reused prompt save, in CPU seconds of one thread, or in seconds on a GPU.

python benchmarks/serving_drafts.py MODEL [--draft SMALL_MODEL]

The model edits a function, which it mostly copies, and then writes freely. The prompts are
model-written.
"""

import argparse
import json
import time

import torch

from saliq.cli.drafts import DraftChoice
from saliq.core.devices import resolve_device
from saliq.engine.core import Engine, run_request
from saliq.engine.prompt import Prompter
from saliq.engine.request import Request
from saliq.engine.sampling import SamplingParams
from saliq.runtime.loading import SavedModel

FUNCTION = '''def summarize(orders, tax_rate):
    """Add up the orders of each customer."""
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        amount += amount * tax_rate
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for customer, total in ranked:
        print(f"{customer}: {total:.2f}")
    return totals
'''
TASKS = {
    "edit": f"Rename `amount` to `cost`. Reply with the whole function.\n```python\n{FUNCTION}```",
    "prose": "Explain why the sky is blue.",
}
REPLY_TOKENS, LONG_PROMPT = 128, 2000


def timed(engine, request, clock):
    """Seconds to the first token and from there to the last, and the reply."""
    start, times = clock(), []
    for output in run_request(engine, request):
        times.append(clock())
        reply = output.reply
    return times[0] - start, times[-1] - times[0], reply.tokens


def compare_drafts(model, prompter, drafters, clock):
    for task, text in TASKS.items():
        prompt, usual = prompter.encode_turn([text], None, raw=False).ids, None
        for name, drafter in drafters.items():
            engine = Engine(model, prompter.tokenizer, drafter=drafter)
            request = Request(prompt, SamplingParams(REPLY_TOKENS, 0), LONG_PROMPT)
            _, seconds, tokens = timed(engine, request, clock)
            usual = usual or tokens
            yield {
                "task": task,
                "draft": name,
                "tokens/s": round((len(tokens) - 1) / seconds, 1),
                "tokens": len(tokens),
                "accepted": f"{engine.num_accepted} of {engine.num_drafted}",
                "same reply": tokens == usual,
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft")
    options = parser.parse_args()
    torch.set_num_threads(1)
    saved, device = SavedModel(options.model), resolve_device(None)
    clock = time.process_time if device.type == "cpu" else time.perf_counter
    model, prompter = saved.load(None, device), Prompter(saved.root)
    names = filter(None, ("none", "lookup", options.draft))
    drafters = {name: DraftChoice(name, saved).load(model) for name in names}
    engine = Engine(model, prompter.tokenizer)
    timed(engine, Request([9] * 20, SamplingParams(4, 0), LONG_PROMPT), clock)
    for result in compare_drafts(model, prompter, drafters, clock):
        print(json.dumps(result), flush=True)
    prompt = torch.randint(100, 1000, (LONG_PROMPT,)).tolist()
    requests = [Request(prompt, SamplingParams(1, 0), 2 * LONG_PROMPT) for _ in range(2)]
    first, again = (round(timed(engine, request, clock)[0], 3) for request in requests)
    print(json.dumps({"prompt": LONG_PROMPT, "first": first, "again": again}))


if __name__ == "__main__":
    main()
