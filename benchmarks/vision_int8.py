"""What W8A8 does to a SigLIP tower.

python benchmarks/vision_int8.py error    # on SmolVLM's real tower
python benchmarks/vision_int8.py speed    # on random layers in the shape of NVILA's
"""

import argparse
import copy
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from vision_pictures import CALIBRATION, EVALUATION, photographs, unsplit_model

from saliq.core.devices import resolve_device
from saliq.core.replaying import Replayed
from saliq.engine.prompt import Prompter
from saliq.runtime.int8_tower import through_fused_layers, use_kernels
from saliq.runtime.loading import SavedModel
from saliq.vision.drawn import drawn_picture
from saliq.vision.images import read_image
from saliq.vision.int8 import to_int8
from saliq.vision.smoothing import recording_maxima, smooth

PICTURES = 4


def measure_error(device):
    with tempfile.TemporaryDirectory() as work:
        folder = unsplit_model(Path(work))
        model = SavedModel(folder).load(torch.float32, device).model
        prompter = Prompter(folder)

        def pixels(images):
            return [prompter.encode_raw([image]).extras["pixel_values"][0] for image in images]

        unseen = pixels(map(read_image, photographs(EVALUATION[:PICTURES])))
        smoothing = {
            "nothing": [],
            "drawn pictures": pixels(map(drawn_picture, range(PICTURES))),
            "photographs": pixels(map(read_image, photographs(CALIBRATION[:PICTURES]))),
        }

    def features(tower, batches):
        return [model.connector(tower(batch.to(device)).last_hidden_state) for batch in batches]

    expected = torch.cat(features(model.vision_model, unseen))
    for name, batches in smoothing.items():
        tower = copy.deepcopy(model.vision_model)
        if batches:
            with recording_maxima(tower) as maxima:
                features(tower, batches)
            smooth(tower, maxima)
        to_int8(tower.encoder)
        error = (torch.cat(features(tower, unseen)) - expected).norm() / expected.norm()
        print(json.dumps({"smoothed on": name, "error": round(float(error), 4)}), flush=True)


def milliseconds(run, device, repeats):
    """The best of `repeats`. On a CPU, the time that its cores worked."""
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    times = []
    for _ in range(repeats + 1):
        started = clock()
        run().sum().item()
        times.append(clock() - started)
    return round(1000 * min(times), 2)


def measure_speed(device):
    on_gpu = device.type == "cuda"
    dtype, layers, repeats = (torch.bfloat16, 26, 10) if on_gpu else (torch.float32, 1, 3)
    config = transformers.SiglipVisionConfig(
        hidden_size=1152, intermediate_size=4304, num_attention_heads=16, num_hidden_layers=layers
    )
    with device:
        floats = transformers.SiglipVisionModel(config).encoder.to(dtype).eval()
    ints = copy.deepcopy(floats)
    to_int8(ints)
    runs = {str(dtype): lambda x: floats(x)[0], "w8a8 in PyTorch": lambda x: ints(x)[0]}
    if on_gpu:  # A loaded int8 tower runs fused and replayed.
        use_kernels(packed := copy.deepcopy(ints), dtype)
        runs["w8a8 on the kernels"] = lambda x: packed(x)[0]
        runs["w8a8 fused"] = lambda x: through_fused_layers(packed, x, layers)
        runs |= {f"{name}, replayed": Replayed(run, ints) for name, run in runs.items()}
    for tiles in (1, 8) if on_gpu else (1,):
        hidden = torch.randn(tiles, 1024, 1152, device=device, dtype=dtype)
        times = {
            f"{name} ms": milliseconds(partial(run, hidden), device, repeats)
            for name, run in runs.items()
        }
        print(json.dumps({"layers": layers, "tiles": tiles, **times}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["error", "speed"])
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    with torch.no_grad():
        measure = measure_error if arguments.what == "error" else measure_speed
        measure(resolve_device(arguments.device))
