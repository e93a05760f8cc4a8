"""What `saliq bench` measures, on packed random weights in a real model's shapes.

python benchmarks/speed.py 8B [--bfloat16] [--profile]
"""

import argparse
from collections import Counter

import torch
from serving_random import BLOCKS_AND_VOCABULARY, random_config, random_model
from torch.profiler import ProfilerActivity, profile

from saliq.cli.bench import rows
from saliq.cli.summaries import show
from saliq.core.devices import resolve_device
from saliq.engine.sampling import SamplingParams
from saliq.evaluation.timing import Workload, measure

SETTINGS = {
    "greedy": SamplingParams(temperature=0),
    "top-k and top-p": SamplingParams(temperature=0.7, top_p=0.9, top_k=50),
    "top-p alone": SamplingParams(temperature=0.7, top_p=0.9, top_k=0),
}


def show_profile(model, batch, tokens=16):
    """A kernel that starts early to fetch its weights is timed from the end of the one before."""
    ids = torch.randint(1000, (batch, 128), device=model.device)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        model.generate(ids, max_new_tokens=tokens + 2, do_sample=False)
    events = [one for one in profiler.events() if one.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda one: one.time_range.end)
    choices = [at for at, one in enumerate(events) if "MaxOps" in one.name]
    times, counts, end = Counter(), Counter(), events[choices[1]].time_range.end
    for one in events[choices[1] + 1 : choices[-1] + 1]:
        times["idle"] += max(one.time_range.start - end, 0)
        times[one.name] += one.time_range.end - max(one.time_range.start, end)
        counts[one.name] += 1
        end = one.time_range.end
    print(f"\nA step for {batch}: {times.total() / tokens:.0f} us")
    for name, time in times.most_common(12):
        print(f"{time / tokens:8.1f} us {counts[name] / tokens:6.1f} times  {name[:90]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=list(BLOCKS_AND_VOCABULARY))
    parser.add_argument("--bfloat16", action="store_true", help="Leave the weights unpacked.")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = random_model(random_config(options.shape), resolve_device(None), not options.bfloat16)
    for name, settings in SETTINGS.items():
        show([("Choice", name), *rows(measure(model, Workload(128, 128, (1, 16), 3, settings)))])
    if options.profile:
        for batch in (1, 16):
            show_profile(model, batch)


if __name__ == "__main__":
    main()
