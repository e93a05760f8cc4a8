"""Which of transformers' model types take the fast path, and whether it changes their logits.

python -m benchmarks.speed_families [TYPE ...]

Each is the census's tiny float32 model. It generates from a padded batch, past its window.
"""

import logging
import sys
import warnings
from collections import defaultdict

import torch
import transformers

from census.configs import tiny_config
from census.specimens import build
from census.subjects import all_subjects
from saliq.core.devices import resolve_device
from saliq.engine.generation import speed_up
from saliq.engine.runners.fused import fast_path, obstacle_to_speed

TOLERANCE = 1e-3


def logits(model):
    ids = torch.randint(8, 190, (2, 21), generator=torch.manual_seed(0)).to(model.device)
    mask = torch.ones_like(ids)
    mask[0, :5] = 0
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "use_cache": True}
    seen = []

    def note(_, scores):
        seen.append(scores.clone())
        return scores

    model.generate(input_ids=ids, attention_mask=mask, logits_processor=[note], **settings)
    return torch.stack(seen).nan_to_num().clamp(min=-1e4)


def outcome(subject):
    try:
        model = build(subject.auto_class, tiny_config(subject.model_type)).to(resolve_device(None))
        expected = logits(model)
    except Exception:
        return "does not generate in transformers itself"
    speed_up(model)
    try:
        error = (logits(model) - expected).abs().max() / expected.std()
    except Exception as failure:
        return f"WRONG: {failure!r}"
    if not error < TOLERANCE:
        return f"WRONG by {error:.2g}"
    if (path := fast_path(model)) is None:
        return f"ordinary: {obstacle_to_speed(model)}"
    fused = "fused attention" if path.fused["FusedAttention"] else "its own attention code"
    return f"fast{', CUDA graphs' * path.has_graphs}, {fused}"


def main(wanted):
    transformers.logging.set_verbosity_error()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    outcomes = defaultdict(list)
    for subject in all_subjects():
        if subject.model_type in wanted or not wanted:
            outcomes[outcome(subject)].append(subject.model_type)
    for name, types in sorted(outcomes.items()):
        print(f"{len(types):4} {name}: {' '.join(types)}")


if __name__ == "__main__":
    main(sys.argv[1:])
