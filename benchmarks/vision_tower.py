"""The error of SmolVLM's packed tower, on photographs that no calibration saw.

python benchmarks/vision_tower.py WORK_FOLDER

Only the tower counts, so most of the language model stays float.
"""

import argparse
import json
from pathlib import Path

import torch
from vision_pictures import CALIBRATION, EVALUATION, photographs, unsplit_model

import saliq
from saliq import kernels
from saliq.runtime.loading import SavedModel
from saliq.vision.images import read_image
from saliq.vision.viewers import open_viewer

CPU = torch.device("cpu")
RECIPES = {
    "int4, plain rounding": {"vision": "int4", "effort": "rtn"},
    "int4": {"vision": "int4", "calib": True},
    "int4, drawn pictures": {"vision": "int4"},
    "int8": {"vision": "int8", "calib": True},
}


@torch.no_grad()
def features(folder):
    model, viewer = SavedModel(folder).load(torch.float32, CPU), open_viewer(folder, False)
    found = []
    for path in photographs(EVALUATION):
        pixels = viewer.encode_raw([read_image(path)]).inputs_on(CPU, torch.float32)["pixel_values"]
        found += model.get_image_features(pixels).pooler_output
    return torch.cat(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    work = parser.parse_args().work
    source = unsplit_model(work / "source")
    expected = features(source)
    skip = ["text_model.*.mlp", "text_model.*.self_attn.[qkv]_proj"]
    for index, (name, recipe) in enumerate(RECIPES.items()):
        options = recipe | ({"calib": photographs(CALIBRATION)} if "calib" in recipe else {})
        out = work / str(index)
        saliq.quantize(source, out, device="cpu", samples=8, seq_len=128, skip=skip, **options)
        with kernels.exact():
            error = (features(out) - expected).square().sum() / expected.square().sum()
        print(json.dumps({"recipe": name, "squared error": float(f"{error:.3g}")}), flush=True)


if __name__ == "__main__":
    main()
