"""From tiles to the features that take the place of tokens."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from saliq.checkpoint.vila import VilaLayout
from saliq.checkpoint.weights import Checkpoint
from saliq.vision.vila.projector import Projector
from saliq.vision.vila.settings import Settings
from saliq.vision.vila.tower import Tower, fill, refuse_damaged, stored_keys

_FRAMES_AT_ONCE = 8


class MediaEncoder(nn.Module):
    """The tower and the projector. They have no weights before `load`."""

    def __init__(self, layout: VilaLayout, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.tower = Tower(settings, layout.tower)
        width = settings.tower.hidden_size * max(1, len(settings.scales))
        with torch.device("meta"):
            self.projector = Projector(settings.projector_type, width, settings.llm_width)
        self._folders = {self.tower: layout.tower, self.projector: layout.projector}

    def check(self) -> None:
        """Refuse now whatever `load` would."""
        for module, folder in self._folders.items():
            if module.state_dict():
                checkpoint = Checkpoint(folder)
                refuse_damaged(checkpoint.read(stored_keys(module, checkpoint).values()), folder)

    def load(self, dtype: torch.dtype, device: torch.device) -> "MediaEncoder":
        for module, folder in self._folders.items():
            fill(module, folder, dtype, device)
        return self

    def forward(self, pixel_values: Tensor, media_layout: Tensor) -> Tensor:
        """`[features, width]`. A row of `media_layout` is (tiles, is a video, rows, columns)."""
        items = media_layout.tolist()
        parts = []
        for pixels, (_, is_video, rows, columns) in zip(
            pixel_values.split([item[0] for item in items]), items, strict=True
        ):
            if rows:
                parts.append(self._multiscale(pixels, rows, columns))
                continue
            frames = torch.cat([self._untiled(some) for some in pixels.split(_FRAMES_AT_ONCE)])
            pools = self.settings.video.pools if is_video else [(1, 1, 1)]
            parts += [_pooled(frames, *pool).flatten(0, 1) for pool in pools]
        return torch.cat(parts)

    def _untiled(self, pixels: Tensor) -> Tensor:
        """Under dynamic S2, the one scale stands in for all."""
        return self.projector(self.tower(pixels).repeat(1, 1, max(1, len(self.settings.scales))))

    def _multiscale(self, pixels: Tensor, rows: int, columns: int) -> Tensor:
        """Dynamic S2: every scale's map is resized to one, and they are joined by channel."""
        features = self.tower(pixels)
        grids = [*((side, side) for side in self.settings.scales[:-1]), (rows, columns)]
        by_scale = features.split([down * across for down, across in grids])
        maps = [_stitched(part, *grid) for part, grid in zip(by_scale, grids, strict=True)]
        size = maps[self.settings.output_scale].shape[:2]
        resized = [interpolate(m.permute(2, 0, 1)[None].float(), size, mode="area") for m in maps]
        joined = torch.cat(resized, dim=1)[0].permute(1, 2, 0).to(features.dtype)
        grid = self.settings.output_grid(rows, columns)
        return _stitched(self.projector(_unstitched(joined, *grid)), *grid).flatten(0, 1)


def _stitched(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """`[tiles, patches, channels]` to one map `[height, width, channels]`."""
    side = math.isqrt(tiles.shape[1])
    split = tiles.reshape(rows, columns, side, side, -1)
    return split.transpose(1, 2).reshape(rows * side, columns * side, -1)


def _unstitched(whole: Tensor, rows: int, columns: int) -> Tensor:
    side = len(whole) // rows
    split = whole.reshape(rows, side, columns, side, -1)
    return split.transpose(1, 2).reshape(rows * columns, side * side, -1)


def _pooled(frames: Tensor, time: int, height: int, width: int) -> Tensor:
    """Means over windows of `[frames, patches, channels]`. The last frame fills the last window."""
    filled = torch.cat([frames, frames[-1:].expand(-len(frames) % time, -1, -1)])
    means = filled.unflatten(0, (-1, time)).mean(1)
    if height == width == 1:
        return means
    side = math.isqrt(means.shape[1])
    windows = means.unflatten(1, (side // height, height, side // width, width))
    return windows.mean((2, 4)).flatten(1, 2)


def embed(llm: Any, ids: Tensor, mask: Tensor, features: Tensor) -> Tensor:
    """The language model's input, with `features` at the positions of `mask`."""
    embedded = llm.get_input_embeddings()(ids)
    return embedded.masked_scatter(mask[..., None].bool(), features.to(embedded.dtype))
