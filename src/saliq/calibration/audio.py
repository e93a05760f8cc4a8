"""Audio files to clips of one rate, decoded with PyAV."""

import itertools
import os
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from saliq.calibration.notes import Notes
from saliq.core.errors import CalibrationError, SettingsError
from saliq.core.files import file_digest
from saliq.core.text import counted

_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".aif", ".aiff"),
    *(".webm", ".mp4", ".mka", ".mkv", ".wma"),
)
# FFmpeg also reads playlists, which would make it open the files and addresses that they name.
_OPTIONS = {
    "format_whitelist": "wav,flac,mp3,ogg,mov,aac,aiff,matroska,asf",
    "protocol_whitelist": "none",
}
_SHORTEST_SECONDS = 0.25
WANTED = "Give --calib a folder of recordings like those that it will hear; they need no text."


@dataclass(frozen=True)
class Clip:
    sound: Tensor  # mono, in 16-bit integers
    digest: str  # Of its file and place, so that another version of a decoder is the same job.


def _files(data: object) -> list[Path]:
    names: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise CalibrationError(f"This model is calibrated on audio files. {WANTED}")
    files = []
    for path in (Path(os.path.expanduser(name)) for name in names):  # noqa: PTH111 (never raises)
        if not os.path.exists(path):  # noqa: PTH110 (as above)
            raise CalibrationError(f"{str(path)[:200]}: no such file or folder. {WANTED}")
        inner = (file.relative_to(path) for file in path.rglob("*") if file.is_file())
        audio = (name for name in inner if name.suffix.lower() in _SUFFIXES)
        visible = (name for name in audio if not any(part[0] == "." for part in name.parts))
        files += [path / name for name in sorted(visible)] if path.is_dir() else [path]
    return files


def _sounds(file: Path, rate: int, length: int) -> Iterator[np.ndarray]:
    """`length` samples at a time, and then the rest."""
    try:
        import av
    except ImportError:
        raise SettingsError(
            f"{file} needs an audio decoder. In saliq's clone: pip install '.[audio]'."
        ) from None
    resampler, pieces, count = av.AudioResampler("s16", "mono", rate), [np.zeros(0, np.int16)], 0
    try:
        with (
            file.open("rb") as stream,
            av.open(stream, "r", options=_OPTIONS, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise CalibrationError(f"{file} has no sound track.")
            for frame in itertools.chain(container.decode(audio=0), [None]):
                for part in resampler.resample(frame):
                    pieces.append(part.to_ndarray()[0])
                    count += part.samples
                while count >= length:
                    whole = np.concatenate(pieces)
                    pieces, count = [whole[length:]], count - length
                    yield whole[:length]
    except CalibrationError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise CalibrationError(f"{file} is damaged, or is not an audio file.") from error
    yield np.concatenate(pieces)


def _clips(file: Path, rate: int, length: int) -> Generator[Clip, None, None]:
    digest = None
    for index, sound in enumerate(_sounds(file, rate, length)):
        if len(sound) >= _SHORTEST_SECONDS * rate and sound.any():
            digest = digest or file_digest(file)
            name = xxhash.xxh3_128_hexdigest(f"{digest} {index}".encode())
            yield Clip(torch.from_numpy(sound.copy()), name)


def _in_turns(files: Sequence[Path], rate: int, length: int, failures: list[str]) -> Iterator[Clip]:
    """Every file's first clip before any second one, so no long recording crowds out the rest."""
    waiting = deque(_clips(file, rate, length) for file in files)
    while waiting:
        try:
            clip = next(clips := waiting.popleft())
        except StopIteration:
            continue
        except CalibrationError as error:
            failures.append(str(error))
            continue
        waiting.append(clips)
        yield clip


def read_clips(
    data: object, count: int, rate: int, length: int, seed: int, notes: Notes
) -> list[Clip]:
    """At most `count`, all different, of at most `length` samples each."""
    files, failures = _files(data), list[str]()
    Random(f"audio {seed}").shuffle(files)
    clips: dict[str, Clip] = {}
    for clip in _in_turns(files, rate, length, failures):
        clips[clip.digest] = clip
        if len(clips) == count:
            break
    if len(clips) < 2:
        problem = "Two clips with sound are needed at least, as one is held out."
        raise CalibrationError(f"{failures[0] if failures else problem} {WANTED}")
    if failures:
        notes.add(f"Skipped {counted(len(failures), 'file')}. {failures[0]}")
    return list(clips.values())
