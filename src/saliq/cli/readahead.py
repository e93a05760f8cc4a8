"""Pulling a model's files into the system's cache while PyTorch is still being imported."""

import contextlib
import os
import threading
from pathlib import Path

from saliq.core.host_memory import free_host_memory

_READERS = 4
_PIECE = 8 << 20


def _read(files: list[Path]) -> None:
    buffer = bytearray(_PIECE)
    # Whatever is wrong with a file is reported by those who really read it.
    with contextlib.suppress(OSError):
        for file in files:
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass


def start_reading(folder: Path) -> None:
    """As many shards as the cache can keep. A single core has no time to spare for this."""
    if (os.cpu_count() or 1) == 1:
        return
    files, spare_bytes = [], free_host_memory() // 2
    with contextlib.suppress(OSError, ValueError):
        for file in sorted(folder.glob("*.safetensors")):
            if not file.is_file():
                continue
            spare_bytes -= file.stat().st_size
            if spare_bytes > 0:
                files.append(file)
    for first in range(min(_READERS, len(files))):
        threading.Thread(target=_read, args=(files[first::_READERS],), daemon=True).start()
