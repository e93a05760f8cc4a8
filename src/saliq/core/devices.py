"""Devices: the one that the user means, what it can do, and running out of its memory."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from saliq.core import torch_compat
from saliq.core.errors import ResourceError, SettingsError
from saliq.core.text import counted

_logger = logging.getLogger("saliq")


def resolve_device(device: str | int | torch.device | None) -> torch.device:
    """`None` and "auto" mean the current GPU if there is one, and else the CPU."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise SettingsError(f"Unknown device {str(device)!r}. Use auto, cpu, cuda or cuda:N.")
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if (chosen.index or 0) >= count:
        raise SettingsError(
            f"Device {str(device)!r} is not available: PyTorch sees "
            f"{counted(count, 'CUDA GPU')}. "
            "Use --device cpu, or leave the device out."
        )
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def gpu_id(device: torch.device) -> str | None:
    """The same for all processes that use this GPU, whatever index they see it at."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


@functools.cache
def warn_of_slow_bfloat16(device: torch.device) -> None:
    _logger.warning(
        "%s has no bfloat16 arithmetic, so this model runs on slow kernels. --dtype float32 is "
        "faster. --dtype float16 is the fastest, but some models overflow it.",
        device,
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch_compat.cpu_has_bfloat16()


@contextmanager
def explain_out_of_memory(activity: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ResourceError(
            f"The GPU ran out of memory while {activity}. Try a 16-bit dtype, or the CPU."
        ) from error
