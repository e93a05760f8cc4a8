"""C kernels, compiled for this processor at first use and cached."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from saliq.core.errors import first_line

logger = logging.getLogger(__name__)

# On Arm, only -mcpu tells Clang of the processor's dot products.
_NATIVE = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
# Neither errno nor traps are used, and both stop loops from being vectorized.
_FLAGS = ("-O3", _NATIVE, "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC")
_COMPILE_SECONDS = 120


def cache_folder() -> Path:
    if chosen := os.environ.get("SALIQ_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "saliq"


def _processor() -> str:
    """Part of the cache key: a home folder may be shared by unlike machines."""
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
            return next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return platform.node() + platform.processor()


def is_amd() -> bool:
    return bool(re.search(r"\bsse4a\b|AuthenticAMD", _processor()))


def _compile_and_load(compiler: list[str], source: Path, library: Path) -> ctypes.CDLL:
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch, library.name)
        command = [*compiler, *_FLAGS, str(source), "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, timeout=_COMPILE_SECONDS)
        built.replace(library)
    return ctypes.CDLL(str(library))


def _load(source: Path, defines: tuple[str, ...] = ()) -> ctypes.CDLL:
    words = shlex.split(os.environ.get("CC") or "cc", posix=os.name != "nt")  # Paths have `\`.
    compiler = [word.strip('"') for word in words] + [f"-D{each}" for each in defines]
    text = b"".join(file.read_bytes() for file in (source, *sorted(source.parent.glob("*.h"))))
    key = hashlib.sha256(text + repr((compiler, _FLAGS, _processor())).encode())
    name = f"{source.stem}-{key.hexdigest()[:16]}.so"
    try:
        return ctypes.CDLL(str(cache_folder() / name))
    except OSError:
        pass  # Not built yet, or damaged.
    try:
        return _compile_and_load(compiler, source, cache_folder() / name)
    except (OSError, subprocess.CalledProcessError):
        # The cache may be read-only or full.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return _compile_and_load(compiler, source, Path(scratch, name))


@functools.cache
def load_library(source: Path, *defines: str) -> ctypes.CDLL | None:
    """The compiled `source`, or `None` and one notice where it cannot be built.

    `defines` are macros, each `NAME=VALUE`.
    """
    try:
        return _load(source, defines)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        logger.warning(
            "Could not build %s (%s), so slower PyTorch code is used. A C compiler would help.",
            source.name,
            first_line(error),
        )
        return None


@functools.cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="saliq-kernel")


def run_split(work: Callable[[int, int], None], count: int, multiple: int = 1) -> None:
    """Call `work(start, stop)` over `range(count)` on as many threads as PyTorch uses.

    Every `start` is a multiple of `multiple`. Calls through ctypes release the GIL.
    """
    threads = torch.get_num_threads()
    share = max(1, -(-count // (threads * multiple))) * multiple
    others = [
        _pool(threads - 1).submit(work, start, min(start + share, count))
        for start in range(share, count, share)
    ]
    try:
        work(0, min(share, count))
    finally:
        # The caller's buffers must outlive every thread that writes to them.
        for other in others:
            other.result()
