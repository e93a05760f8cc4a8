"""Runs through the engine, and what transformers generates alone, to compare them with."""

import torch

from saliq.engine.request import Request
from saliq.engine.sampling import SamplingParams

CONTEXT = 200


def random_prompt(length, seed=0):
    random = torch.Generator().manual_seed(seed + length)
    return torch.randint(8, 200, (length,), generator=random).tolist()


def greedy(prompt, tokens, context=CONTEXT, **options):
    return Request(prompt, SamplingParams(tokens, temperature=0, logprobs=0), context, **options)


def run(engine, arrivals, departures=None):
    """Both map requests to the step at which they come or are cancelled."""
    written = {request: [] for request in arrivals}
    step = 0
    while step <= max(arrivals.values()) or not engine.is_idle:
        for request in arrivals:
            if arrivals[request] == step:
                engine.add(request)
            if (departures or {}).get(request) == step:
                engine.cancel(request)
        for request, outcome in engine.step():
            if isinstance(outcome, Exception):
                raise outcome
            written[request].append(outcome)
        step += 1
    return written


def assert_as_generated(model, request, outputs):
    ids = torch.tensor([request.prompt], device=model.device)
    expected = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        **{name: one.to(model.device) for name, one in request.media.items()},
        max_new_tokens=len(outputs),
        do_sample=False,
        num_beams=1,
        use_cache=True,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = expected.sequences[0, -len(outputs) :]
    assert [output.token for output in outputs] == tokens.tolist()
    logprobs = torch.cat(expected.logits).log_softmax(-1)[range(len(tokens)), tokens]
    found = torch.tensor([output.logprobs.chosen for output in outputs])
    torch.testing.assert_close(found, logprobs.cpu(), atol=3e-4, rtol=0)


def assert_a_crowd_matches_single_runs(engine, model):
    requests = [
        greedy(random_prompt(n), tokens) for n, tokens in [(5, 16), (30, 6), (12, 9), (1, 7)]
    ]
    written = run(engine, dict(zip(requests, (0, 2, 3, 9), strict=True)), {requests[2]: 7})
    for request, outputs in written.items():
        if outputs:
            assert_as_generated(model, request, outputs)


def assert_turns_match_single_runs(engine, model):
    """The second turn goes on from the first. The third rewrites the second's reply."""
    first = greedy(random_prompt(25), 3)
    reply = [output.token for output in run(engine, {first: 0})[first]]
    second = greedy(first.prompt + reply + random_prompt(20), 3)
    assert_as_generated(model, second, run(engine, {second: 0})[second])
    third = greedy(second.prompt[:-2] + random_prompt(7), 3)
    assert_as_generated(model, third, run(engine, {third: 0})[third])
    return second.reused, third.reused
