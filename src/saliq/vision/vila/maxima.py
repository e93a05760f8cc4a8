"""How large the activations in a VILA tower get."""

import os
from collections.abc import Iterable

import torch
from torch import Tensor

from saliq.calibration.media import kind_of
from saliq.checkpoint.vila import VilaLayout
from saliq.core.errors import SettingsError
from saliq.vision.images import read_image
from saliq.vision.smoothing import recording_maxima
from saliq.vision.vila.tower import Tower, fill
from saliq.vision.vila.viewer import VilaViewer


@torch.no_grad()
def tower_maxima(tower: Tower, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """For every layer, those after the one whose output is used among them."""
    with recording_maxima(tower) as maxima:
        for pixels in batches:
            tower(pixels, depth=len(tower.vision_model.encoder.layers))
    return maxima


def media_maxima(
    layout: VilaLayout, paths: Iterable[str | os.PathLike[str]], device: torch.device
) -> dict[str, Tensor]:
    """Over image and video files, under the names that llm-awq's `--smooth_scale` saves."""
    viewer = VilaViewer(layout)
    tower = Tower(viewer.settings, layout.tower)
    if tower.is_int8:
        raise SettingsError(f"{layout.tower} is already int8. Start from the original model.")
    fill(tower, layout.tower, torch.float32, device)

    def pixels(path: str | os.PathLike[str]) -> Tensor:
        is_image = kind_of(os.fspath(path)) == "image"
        media = read_image(path) if is_image else viewer.read_video(path)
        return viewer.encode_raw([media]).extras["pixel_values"]

    if not (maxima := tower_maxima(tower, map(pixels, paths))):
        raise SettingsError("Smoothing a tower needs at least one image or video.")
    return {f"vision_tower.{name}": largest for name, largest in maxima.items()}
