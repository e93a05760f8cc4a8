"""Runs `first_use.py` with what macOS or Windows lacks taken from saliq, and from nothing else.

Usage: pretending.py darwin|win32. Other packages keep Linux: they have builds of their own there.
"""

import builtins
import contextlib
import importlib
import os
import pkgutil
import re
import sys
import types
from pathlib import Path

import psutil

SYSTEM = sys.argv[1]
IS_WINDOWS = SYSTEM == "win32"
_NO_MODULES = {"triton", *(("fcntl", "resource", "termios", "pwd", "grp", "tty") * IS_WINDOWS)}
_NOT_ON_MACOS = r"sched_\w+|posix_f\w+|O_(DIRECT|TMPFILE)|memfd\w+|MADV_\w*HUGE\w+|TCP_USER\w+"
_NOT_ON_WINDOWS = (
    r"fork|get(e?[ug]id|pgid|loadavg)|killpg|setsid|sysconf|statvfs|uname|p(read|write)v?|"
    r"fchmod|MA(P|DV)_\w+|PROT_\w+|SIG(KILL|HUP|PIPE|ALRM|USR\d)|AF_UNIX"
)
_NO_NAMES = re.compile(_NOT_ON_MACOS + f"|{_NOT_ON_WINDOWS}" * IS_WINDOWS)
# Only Triton's kernels, or vLLM itself, import these.
_FOR_LINUX = re.compile(r"saliq\.(kernels\.triton|vllm)\..*|.*\.gpu(_\w+)?")


def _is_ours(variables):
    return (variables or {}).get("__name__", "").partition(".")[0] in ("saliq", "awq")


class _WindowsProcess(psutil.Process):
    def memory_info(self):
        rss = super().memory_info().rss
        return types.SimpleNamespace(rss=rss, peak_wset=rss)


_OTHERWISE = {
    "sys": {"platform": SYSTEM},
    "os": {"name": "nt" if IS_WINDOWS else "posix"},
    "psutil": {"Process": _WindowsProcess} if IS_WINDOWS else {},
    "mmap": {},
    "signal": {},
    "socket": {},
}


class _AsThere:
    def __init__(self, module):
        vars(self).update(_OTHERWISE[module.__name__], _module=module)

    def __getattr__(self, name):
        if _NO_NAMES.fullmatch(name):
            raise AttributeError(name)
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def _import(name, variables=None, *more, _usual=builtins.__import__, **options):
    if _is_ours(variables) and name.partition(".")[0] in _NO_MODULES:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = _usual(name, variables, *more, **options)
    return _AsThere(module) if _is_ours(variables) and name in _OTHERWISE else module


def _caller():
    """The nearest frame's variables, past the standard library's helpers for paths and C."""
    frame = sys._getframe(2)
    while frame.f_globals.get("__name__", "").partition(".")[0] in ("pathlib", "ctypes"):
        frame = frame.f_back
    return frame.f_globals


def _is_in_use(path):
    held = [
        line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text("utf-8").splitlines()
    ]
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            held.append(str(descriptor.readlink()))
    return os.path.realpath(path) in held


def _audit(event, arguments):
    if event not in ("open", "ctypes.dlsym", "os.remove", "os.rename") or not _is_ours(_caller()):
        return
    if event == "ctypes.dlsym" and arguments[1] in ("GOMP_parallel", "malloc_trim"):
        raise AttributeError(arguments[1])
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(arguments[0])
    if IS_WINDOWS and event == "open" and Path(str(arguments[0])).is_dir():
        raise PermissionError(f"Windows opens no folder: {arguments[0]}")
    if IS_WINDOWS and event in ("os.remove", "os.rename"):
        for path in arguments[: 1 if event == "os.remove" else 2]:
            if _is_in_use(path):
                raise PermissionError(f"Windows keeps a file that is open or mapped: {path}")


if __name__ == "__main__":
    builtins.__import__ = _import
    sys.addaudithook(_audit)
    for package in map(importlib.import_module, ("saliq", "awq")):
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not (_FOR_LINUX.fullmatch(found.name) or found.name.endswith("__main__")):
                importlib.import_module(found.name)
    importlib.import_module("platforms.first_use").use()
