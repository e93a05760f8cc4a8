"""A few frames from a video file, an animated picture, or a folder of frames."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from saliq.calibration.media import kind_of
from saliq.core.errors import SettingsError
from saliq.vision import images
from saliq.vision.files import MediaError, MediaFile, name_of, opened

DEFAULT_FRAMES = 8
MAX_FRAMES_TAKEN = 2048
MAX_BYTES = 8 << 30
MAX_FRAMES_STORED = 500_000
# Every frame of an animation is decoded to reach the next.
MAX_ANIMATION_PIXELS = 1 << 31

_FRAME_PIXELS = 1 << 20
_VIDEO_PIXELS = 1 << 27
_FOLDER_FPS = 1.0
_USUAL_FRAME_MILLISECONDS = 100


class NoDecoder(SettingsError):
    """PyAV is not installed."""


@dataclass(frozen=True)
class Video:
    """`frames` are of one size, and stand at `indices` among the `length` of the whole video."""

    frames: list[Image.Image]
    indices: list[int]
    length: int
    fps: float


@dataclass(frozen=True)
class _Frames:
    length: int
    fps: float
    frames_at: Callable[[Sequence[int]], Iterator[Image.Image]]


def check_frames(frames: int) -> None:
    if not 1 <= frames <= MAX_FRAMES_TAKEN:
        raise SettingsError(f"--frames must be from 1 to {MAX_FRAMES_TAKEN}, not {frames}.")


def read_video(source: MediaFile, frames: int = DEFAULT_FRAMES, fps: float = 0) -> Video:
    """`frames` spread evenly from first to last; or, with `fps`, at most that many at that rate."""
    check_frames(frames)
    name = name_of(source, "video")
    if not isinstance(source, bytes) and os.path.isdir(name):  # noqa: PTH112 (never raises)
        return _sample(_folder_frames(Path(name)), frames, 0)
    with opened(source, "video", MAX_BYTES) as stream, images.explained(name):
        if (picture := images.identify(stream)) is not None:
            return _sample(_animation_frames(picture, name), frames, fps)
        return _sample_file(stream, name, frames, fps)


def _sample(video: _Frames, frames: int, fps: float) -> Video:
    if fps:
        seconds = np.arange(frames) / fps
        indices = [int(index) for index in seconds * video.fps if index < video.length]
    else:
        indices = np.linspace(0, video.length - 1, frames).round().astype(int).tolist()
    distinct = sorted(set(indices))
    pixels = min(_FRAME_PIXELS, _VIDEO_PIXELS // len(indices))
    small = [images.at_most(frame, pixels) for frame in video.frames_at(distinct)]
    # A stream may change its size midway.
    found = {i: frame.resize(small[0].size) for i, frame in zip(distinct, small, strict=True)}
    return Video([found[index] for index in indices], indices, video.length, video.fps)


def _folder_frames(folder: Path) -> _Frames:
    def by_number(path: Path) -> list[str]:
        return [part.zfill(20) for part in re.split(r"(\d+)", path.name)]

    paths = sorted((p for p in folder.glob("[!.]*") if kind_of(p.name) == "image"), key=by_number)
    if not paths:
        raise MediaError(f"{folder} is a folder with no pictures to take as frames.")
    return _Frames(len(paths), _FOLDER_FPS, lambda at: (images.read_image(paths[i]) for i in at))


def _animation_frames(picture: Image.Image, name: str) -> _Frames:
    images.check_size(*picture.size, name)
    length = getattr(picture, "n_frames", 1)
    if length * picture.width * picture.height > MAX_ANIMATION_PIXELS:
        raise MediaError(f"{name} has more than {MAX_ANIMATION_PIXELS:,} pixels in all its frames.")

    def frames_at(indices: Sequence[int]) -> Iterator[Image.Image]:
        for index in indices:
            picture.seek(index)
            yield images.as_shown(picture, name)

    picture.load()  # WebP tells a frame's duration only then.
    milliseconds = picture.info.get("duration") or _USUAL_FRAME_MILLISECONDS
    return _Frames(length, 1000 / milliseconds, frames_at)


def _sample_file(stream: BinaryIO, name: str, frames: int, fps: float) -> Video:
    try:
        from saliq.vision.video_files import VideoFile
    except ImportError:
        raise NoDecoder(
            f"{name} needs a video decoder. In saliq's clone: pip install '.[video]'."
        ) from None
    file = VideoFile(stream, name, MAX_FRAMES_STORED)
    return _sample(_Frames(file.length, file.fps, file.frames_at), frames, fps)
