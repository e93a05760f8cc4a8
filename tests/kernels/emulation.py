"""Runs all CUDA kernels but Hopper's on a CPU, from their own source and launchers."""

import contextlib
import ctypes
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from saliq.core.cuda import compiler
from saliq.kernels.cuda import building
from saliq.kernels.cuda.tilings import Chip

CHIP = Chip((8, 0), 4, 166912)
_BUILT_IN = {
    "__CUDA_ARCH__": 800,
    "__forceinline__": "inline",
    **dict.fromkeys(("__device__", "__global__", "__shared__", "__grid_constant__"), ""),
    **dict.fromkeys(("__align__(n)", "__launch_bounds__(...)"), ""),
}


class _Function:
    registers = 255

    def __init__(self, folder, name, macros):
        files, emulated = building.files_of(name), Path(__file__).parent / "emulated"
        files = [files[0], emulated / "instructions.h", *files[2:], emulated / "launch.h"]
        source = compiler.with_macros(_BUILT_IN | macros | {"KERNEL": f"saliq_{name}"}, *files)
        path = folder / f"{hash(source)}.so"
        flags = "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-xc++", "-"
        if not path.exists():
            subprocess.run(["g++", *flags, "-o", path], input=source, text=True, check=True)
        self._launch = ctypes.CDLL(str(path)).launch
        self._launch.restype = ctypes.c_bool

    def launcher(self, blocks, threads, shared_bytes, *_):
        def launch(arguments):
            assert self._launch(arguments, blocks, threads, shared_bytes)

        return launch


@contextlib.contextmanager
def emulated(folder):
    """Kernels that are built meanwhile run on the CPU."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("needs g++ on x86 Linux")

    def function(name, _device, *macros):
        return _Function(folder, name, dict(macros))

    with mock.patch.multiple(building, chip_of=lambda _: CHIP, function=function):
        yield
