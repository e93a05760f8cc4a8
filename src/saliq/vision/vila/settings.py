"""What a VILA checkpoint's configuration says about images and video, checked."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PretrainedConfig

from saliq.checkpoint.vila import VilaLayout
from saliq.core.errors import ModelError
from saliq.core.files import read_json
from saliq.core.names import CONFIG_FILE
from saliq.hf.config import read_config
from saliq.vision.videos import DEFAULT_FRAMES, MAX_FRAMES_TAKEN
from saliq.vision.vila.projector import fold_of

_CLASS_TOKENS = {"siglip_vision_model": 0, "clip_vision_model": 1}
_ENCODERS = {"image": ("BasicImageEncoder",), "video": ("BasicVideoEncoder", "TSPVideoEncoder")}
_MOST_TILES = 256
_NO_POOLING = ((1, 1, 1),)


class UnsupportedVision(ModelError):
    """The language model can still be quantized, and run on text."""


@dataclass(frozen=True)
class Framing:
    """Text around the features of each image or frame, and windows to average a video over."""

    start: str | None
    end: str | None
    separator: str | None
    pools: tuple[tuple[int, ...], ...]  # (time, height, width)


@dataclass(frozen=True)
class Settings:
    tower: PretrainedConfig
    depth: int
    drops_first_token: bool
    projector_type: str
    llm_width: int
    aspect: str
    scales: tuple[int, ...]
    """Sides in tiles under dynamic S2, rising; otherwise empty."""
    output_scale: int
    min_tiles: int
    max_tiles: int
    video_max_tiles: int
    video_frames: int
    video_fps: float
    image: Framing
    video: Framing

    @property
    def patches(self) -> int:
        """Features that the tower gives for one tile."""
        grid = (self.tower.image_size // self.tower.patch_size) ** 2
        return grid + _CLASS_TOKENS[self.tower.model_type] - self.drops_first_token

    @property
    def tile_tokens(self) -> int:
        fold = fold_of(self.projector_type)
        return self.patches if fold == 1 else math.ceil(math.isqrt(self.patches) / fold) ** 2

    @property
    def pools_space(self) -> bool:
        return any(pool[1:] != (1, 1) for pool in self.video.pools)

    def output_grid(self, rows: int, columns: int) -> tuple[int, int]:
        """In tiles, for an image whose largest scale is `rows` by `columns`."""
        if self.output_scale == len(self.scales) - 1:
            return rows, columns
        return self.scales[self.output_scale], self.scales[self.output_scale]


def read_settings(layout: VilaLayout) -> Settings:
    given = {name: value for name, value in layout.config.items() if value is not None}
    tower = _tower_config(layout, given)
    projector_type = str(read_json(layout.projector / CONFIG_FILE).get("mm_projector_type"))
    llm_width = read_json(layout.llm / CONFIG_FILE).get("hidden_size")
    try:
        settings = _parse(
            given, tower, projector_type, _whole(llm_width, "hidden_size", 1, 1 << 20)
        )
        _check_fit(settings)
    except (TypeError, ValueError) as error:
        raise ModelError(f"{layout.root / CONFIG_FILE} is not valid: {error}.") from error
    return settings


def _tower_config(layout: VilaLayout, given: Mapping[str, Any]) -> PretrainedConfig:
    kind = read_json(layout.tower / CONFIG_FILE).get("model_type")
    if given.get("ps3") or str(kind) not in _CLASS_TOKENS:
        raise UnsupportedVision(
            f"{layout.tower} is a {kind!r} tower. Only SigLIP and CLIP towers can be run."
        )
    if given.get("s2") and not given.get("dynamic_s2"):
        raise UnsupportedVision(f"{layout.root} uses static S2. Only dynamic S2 can be run.")
    return read_config(layout.tower)


def _whole(value: Any, name: str, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return value


def _parse(
    given: Mapping[str, Any], tower: PretrainedConfig, projector_type: str, llm_width: int
) -> Settings:
    def number(name: str, default: int, least: int, most: int) -> int:
        return _whole(given.get(name, default), name, least, most)

    states = tower.num_hidden_layers + 1
    feature = given.get("mm_vision_select_feature", "patch")
    if feature not in ("patch", "cls_patch"):
        raise ValueError(f"mm_vision_select_feature is {feature!r}, not 'patch' or 'cls_patch'")
    scales = _scales(given.get("s2_scales"), tower.image_size) if given.get("dynamic_s2") else ()
    last = len(scales) - 1
    output_scale = (
        number("s2_resize_output_to_scale_idx", 0, -1, last) % len(scales) if scales else 0
    )
    if not 0 <= (fps := float(given.get("fps", 0))) < math.inf:
        raise ValueError(f"fps cannot be {fps}")
    return Settings(
        tower=tower,
        depth=number("mm_vision_select_layer", -2, -states, states - 1) % states,
        drops_first_token=feature == "patch",
        projector_type=projector_type,
        llm_width=llm_width,
        aspect=str(given.get("image_aspect_ratio", "")),
        scales=scales,
        output_scale=output_scale,
        min_tiles=number("min_tiles", 1, 1, _MOST_TILES),
        max_tiles=number("max_tiles", 12, 1, _MOST_TILES),
        video_max_tiles=number("video_max_tiles", 1, 1, _MOST_TILES),
        video_frames=number("num_video_frames", DEFAULT_FRAMES, 1, MAX_FRAMES_TAKEN),
        video_fps=fps,
        image=_framing("image", given.get("image_encoder", {})),
        video=_framing("video", given.get("video_encoder", {})),
    )


def _scales(entry: Any, tile: int) -> tuple[int, ...]:
    sides = sorted(map(int, entry.split(",") if isinstance(entry, str) else entry or ()))
    if sides[:1] != [tile] or (sides[-1] // tile) ** 2 > _MOST_TILES:
        raise ValueError(f"s2_scales must go up from the tower's {tile} pixels, but is {entry!r}")
    return tuple(side // tile for side in sides)


def _framing(kind: str, entry: Any) -> Framing:
    encoder = dict(json.loads(entry) if isinstance(entry, str) else entry)
    name = str(encoder.get("_target_", _ENCODERS[kind][0])).rpartition(".")[2]
    if name not in _ENCODERS[kind]:
        raise UnsupportedVision(f"VILA's {kind} encoder {name!r} cannot be run.")
    pools = tuple(
        tuple(_whole(size, "a pool size", 1, MAX_FRAMES_TAKEN) for size in pool)
        for pool in encoder.get("pool_sizes") or _NO_POOLING
    )
    if any(len(pool) != 3 for pool in pools):
        raise ValueError("each of pool_sizes must give a time, a height and a width")
    texts = encoder.get("start_tokens"), encoder.get("end_tokens", "\n"), encoder.get("sep_tokens")
    start, end, separator = (None if text is None else str(text) for text in texts)
    return Framing(start, end, separator, pools)


def _check_fit(settings: Settings) -> None:
    needs_grid = fold_of(settings.projector_type) > 1 or settings.scales or settings.pools_space
    if needs_grid and math.isqrt(settings.patches) ** 2 != settings.patches:
        raise ValueError(
            f"mm_vision_select_feature leaves {settings.patches} features, which is no square grid"
        )
    side = math.isqrt(settings.tile_tokens)
    if any(side % size for pool in settings.video.pools for size in pool[1:]):
        raise ValueError(f"pool_sizes do not divide a frame's {side} by {side} features")
    if settings.aspect == "dynamic_s2" and not settings.scales:
        raise ValueError("image_aspect_ratio is 'dynamic_s2', but dynamic_s2 is off")
    least = settings.scales[-1] ** 2 if settings.aspect == "dynamic_s2" else 1
    if settings.max_tiles < least:
        raise ValueError(f"max_tiles is less than the {least} tiles of the largest of s2_scales")
