"""What `--target-bits` could gain, by the sensitivities that its Fisher pass measures.

python benchmarks/width_gains.py MODEL

Each figure is a predicted KL, as a share of that of 4 bits everywhere. Nothing is quantized.
"""

import argparse
import json
import math
import tempfile
from collections import Counter
from unittest import mock

import saliq
from saliq.formats.vllm_names import as_run
from saliq.quantization.plan import widths
from saliq.schemes import GPTQ_WIDTHS, WIDTHS

TARGETS = (3.3, 3.8, 4.3125, 4.8, 5.3)


def measured(model):
    """Each layer's sensitivity and shape, and the group size."""
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(widths, "with_widths", side_effect=KeyboardInterrupt) as stop,
    ):
        try:
            saliq.quantize(model, out, target_bits=4, device="cpu")
        except KeyboardInterrupt:
            if not stop.called:
                raise
    _, plan, _, sensitivity, _ = stop.call_args.args
    return sensitivity, plan.packed, plan.scheme.group_size


def predicted(damages, sizes, options, group, target):
    claims = [
        widths.Claim(
            [int(sizes[name] * (bits + (16 + bits) / group) / 8) for bits in options],
            [damage * (15 / (2**bits - 1)) ** 2 for bits in options],
        )
        for name, damage in damages.items()
    ]
    ways = widths.allocate(claims, int(target * sizes.total() / 8))
    left = sum(claim.damages[way] for claim, way in zip(claims, ways, strict=True))
    return round(left / damages.total(), 2)


def bound(damages, sizes):
    """With any fraction of a bit for each layer, against one width of the same size."""
    logarithms = sum(size * math.log(damages[name] / size) for name, size in sizes.items())
    return round(math.exp(logarithms / sizes.total()) * sizes.total() / damages.total(), 2)


def report(sensitivity, shapes, group):
    for name, unit in (("fused", as_run), ("apart", str)):
        damages, sizes = Counter(), Counter()
        for layer, damage in sensitivity.items():
            damages[unit(layer)] += damage
            sizes[unit(layer)] += math.prod(shapes[layer])
        for options in (GPTQ_WIDTHS, WIDTHS):
            found = {
                target: predicted(damages, sizes, options, group, target) for target in TARGETS
            }
            print(
                json.dumps(
                    {"layers": name, "widths": options, "bound": bound(damages, sizes)} | found
                )
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    report(*measured(parser.parse_args().model))
