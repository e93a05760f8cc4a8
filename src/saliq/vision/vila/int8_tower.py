"""Smoothing a VILA tower and rounding it to int8."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from saliq.calibration import Calibration
from saliq.checkpoint.weights import Checkpoint
from saliq.vision.drawn import drawn_picture
from saliq.vision.int8 import to_int8
from saliq.vision.rows import ShownRow
from saliq.vision.smoothing import ALPHA, smooth
from saliq.vision.vila.maxima import tower_maxima
from saliq.vision.vila.tower import INT8_FORMAT_VERSION, INT8_METHOD, Tower, fill, stored_keys
from saliq.vision.vila.viewer import VilaViewer

INT8_CONFIG = {
    "quantization_config": {"quant_method": INT8_METHOD, "format_version": INT8_FORMAT_VERSION}
}
_DRAWN_PICTURES = 8
_CHECKED_PICTURES = 2
# Maxima settle quickly, so more would only cost time.
_MOST_ROWS = 32
_TILES_OF_A_ROW = 4


def _pixels(rows: list[ShownRow], seeds: range, viewer: VilaViewer) -> Iterator[Tensor]:
    """Drawn pictures stand in where there are no rows."""
    for row in rows[:_MOST_ROWS]:
        pixels = row.prompt().extras["pixel_values"]
        yield pixels[:: -(-len(pixels) // _TILES_OF_A_ROW)]
    if not rows:
        yield viewer.pixels([drawn_picture(seed) for seed in seeds])


@torch.no_grad()
def quantize_tower(
    viewer: VilaViewer, calibration: Calibration, device: torch.device
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store, and what was measured on pictures that the smoothing did not see."""
    folder = viewer.layout.tower
    checkpoint = Checkpoint(folder)
    tower = Tower(viewer.settings, folder)
    keys = stored_keys(tower, checkpoint)
    fill(tower, folder, torch.float32, device)
    rows = [row for row in calibration.rows if isinstance(row, ShownRow)]
    spare = [row for row in calibration.media_rows[len(rows) :] if isinstance(row, ShownRow)]
    if not rows:  # Plain rounding draws no rows but those held out.
        rows, spare = spare, []
    seeds = range(_DRAWN_PICTURES + _CHECKED_PICTURES)
    unseen = torch.cat(list(_pixels(spare, seeds[_DRAWN_PICTURES:], viewer)))
    expected = tower(unseen)

    encoder = tower.vision_model.encoder
    smooth(encoder, tower_maxima(tower, _pixels(rows, seeds[:_DRAWN_PICTURES], viewer)))
    to_int8(encoder)

    # Norms stay in float32: rounding them would undo part of the smoothing's balance.
    changed = {n: t.cpu() for n, t in tower.state_dict().items() if ".encoder." in n}
    superseded = {key for name, key in keys.items() if ".encoder." in name}
    measured = {
        "smoothing": ALPHA,
        "smoothed_on": "calibration media" if rows else "drawn pictures",
        "feature_error": float((tower(unseen) - expected).norm() / expected.norm()),
    }
    return checkpoint.read(checkpoint.tensors.keys() - superseded) | changed, measured
