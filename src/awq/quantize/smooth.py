"""Smoothing a VILA model's vision tower."""

import os
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from torch import Tensor, nn

from saliq.checkpoint.hub.resolving import model_folder
from saliq.checkpoint.vila import find_vila
from saliq.core.devices import resolve_device
from saliq.core.errors import ModelError, SettingsError, first_line
from saliq.core.files import format_bytes
from saliq.vision.smoothing import smooth

MAX_DOWNLOAD_BYTES = 1 << 30
_TIMEOUT_SECONDS = 60


def _local(media: str | os.PathLike[str], stem: Path) -> Path:
    """llm-awq's own example gives its video as a URL."""
    address = os.fspath(media)
    if not address.startswith(("http://", "https://")):
        return Path(media)
    try:
        file = stem.with_suffix(Path(urlsplit(address).path).suffix)
        with (
            urllib.request.urlopen(address, timeout=_TIMEOUT_SECONDS) as reply,
            file.open("wb") as out,
        ):
            while out.tell() <= MAX_DOWNLOAD_BYTES and (chunk := reply.read(1 << 20)):
                out.write(chunk)
    except (OSError, ValueError, HTTPException) as error:
        raise SettingsError(f"{address} cannot be fetched: {first_line(error)}") from error
    if file.stat().st_size > MAX_DOWNLOAD_BYTES:
        raise SettingsError(f"{address} is larger than {format_bytes(MAX_DOWNLOAD_BYTES)}.")
    return file


def get_smooth_scale(
    model_path: str | os.PathLike[str], media: Sequence[str | os.PathLike[str]]
) -> dict[str, Tensor]:
    """The largest input in each channel of each of the tower's linears, over images and videos."""
    from saliq.vision.vila.maxima import media_maxima

    if (layout := find_vila(model_folder(model_path))) is None:
        raise ModelError(f"{model_path} is not the root of a VILA checkpoint.")
    given = [media] if isinstance(media, str | os.PathLike) else media or []
    with tempfile.TemporaryDirectory() as scratch:
        files = [_local(item, Path(scratch, str(index))) for index, item in enumerate(given)]
        return media_maxima(layout, files, resolve_device(None))


def smooth_lm(model: nn.Module, scales: Mapping[str, Tensor], alpha: float = 0.5) -> None:
    smooth(model, scales, alpha)
