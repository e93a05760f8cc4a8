"""CUDA C++ to machine code, with the NVRTC that comes with PyTorch, and a cache on disk."""

import contextlib
import ctypes
import functools
import hashlib
import sys
import tempfile
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from saliq.core.errors import VariantError
from saliq.core.native import cache_folder

_DIGEST_BYTES = hashlib.sha256().digest_size


def _libraries() -> Iterator[Path]:
    """Where NVRTC may be: in NVIDIA's wheels, in PyTorch's own folder, or with the system."""
    major = (torch.version.cuda or "*").split(".")[0]
    name = f"nvrtc64_{major}0_0.dll" if sys.platform == "win32" else f"libnvrtc.so.{major}"
    for folder in sys.path:
        yield from sorted(Path(folder).glob(f"nvidia/*/lib/{name}"))
    yield from Path(torch.__file__).parent.glob(f"lib/{name}")
    yield Path(name)


@functools.cache
def nvrtc() -> ctypes.CDLL:
    path = next(_libraries())
    if path.is_absolute():
        # NVRTC opens this by name alone, which works once it is loaded.
        for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(path))


def _version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    nvrtc().nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def _output(program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    getattr(nvrtc(), f"nvrtcGet{kind}Size")(program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc(), f"nvrtcGet{kind}")(program, buffer)
    return buffer.raw


def compile_source(source: str, architecture: str, *more: str) -> tuple[bytes, str]:
    """The machine code, and what the compiler said. `more` are options."""
    words = ("--std=c++17", f"--gpu-architecture={architecture}", *more)
    program, options = c_void_p(), (c_char_p * len(words))(*(word.encode() for word in words))
    if nvrtc().nvrtcCreateProgram(byref(program), source.encode(), b"saliq.cu", 0, None, None):
        raise RuntimeError("NVRTC could not start.")
    try:
        has_failed = nvrtc().nvrtcCompileProgram(program, len(words), options)
        log = _output(program, "ProgramLog").decode(errors="replace").strip("\0")
        if has_failed:
            raise VariantError(log)
        return _output(program, "CUBIN"), log
    finally:
        nvrtc().nvrtcDestroyProgram(byref(program))


def with_macros(macros: dict[str, int | str], *files: Path) -> str:
    definitions = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return definitions + "".join(file.read_text("utf-8") for file in files)


def machine_code(name: str, source: str, architecture: str) -> bytes:
    """A cache that is damaged or cannot be written only costs time."""
    key = hashlib.sha256(repr((source, architecture, _version())).encode()).hexdigest()
    path = cache_folder() / f"{name}-{key[:16]}.cubin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code, digest = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
        # The driver takes no length, so it would read past the end of a short file.
        if hashlib.sha256(code).digest() == digest:
            return code
    code, _ = compile_source(source, architecture)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            written = Path(scratch, path.name)
            written.write_bytes(code + hashlib.sha256(code).digest())
            written.replace(path)
    return code
