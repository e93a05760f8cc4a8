"""SmolVLM, and the public-domain and CC0 photographs that ship inside scikit-image."""

import importlib.util
import json
import sys
from pathlib import Path

from saliq.checkpoint.hub.resolving import model_folder

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CALIBRATION = (
    *("hubble_deep_field.jpg", "clock_motion.png", "retina.jpg", "ihc.png"),
    *("brick.png", "grass.png", "gravel.png", "cell.png"),
)
EVALUATION = (
    *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"),
    *("camera.png", "coins.png", "horse.png", "text.png"),
)


def photographs(names):
    if (package := importlib.util.find_spec("skimage")) is None:
        sys.exit("The photographs come with scikit-image: pip install --no-deps scikit-image")
    return [Path(package.origin).parent / "data" / name for name in names]


def unsplit_model(folder):
    """The model with one tile to a picture instead of up to 17, which a CPU can afford."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in filter(Path.is_file, model_folder(MODEL).iterdir()):
        (folder / path.name).unlink(missing_ok=True)
        if path.name == "preprocessor_config.json":
            settings = json.loads(path.read_text()) | {"do_image_splitting": False}
            (folder / path.name).write_text(json.dumps(settings))
        else:
            (folder / path.name).symlink_to(path)
    return folder
