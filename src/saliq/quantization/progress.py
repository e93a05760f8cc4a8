"""Telling the user what is happening, on standard error: a bar on a terminal, lines in a pipe."""

import contextlib
import sys
import time
from typing import Self

import psutil
import rich.console
import rich.progress
import torch

from saliq.core.files import format_bytes
from saliq.core.text import printable

_SECONDS_OF_SILENCE = 10


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


class Progress:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._device = device
        self._enabled = enabled
        self._bar: rich.progress.Progress | None = None
        self._first = self._total = 0
        self._label = ""
        self._started = self._last_line = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def note(self, text: str) -> None:
        self._last_line = time.perf_counter()
        if self._bar is not None:
            self._bar.console.out(printable(text), highlight=False)
        elif self._enabled:
            with contextlib.suppress(OSError):  # A closed pipe or a full log must not end the run.
                print(printable(text), file=sys.stderr, flush=True)

    def start(self, done: int, total: int, label: str = "block") -> None:
        """Only blocks of the result go by the usual `label`, as scripts watch for those."""
        self._label = label
        self._first, self._total, self._started = done, total, time.perf_counter()
        if self._enabled and self._bar is None and sys.stderr.isatty():
            self._bar = rich.progress.Progress(
                rich.progress.SpinnerColumn(),
                rich.progress.BarColumn(),
                rich.progress.TextColumn("{task.description}"),
                console=rich.console.Console(stderr=True),
                refresh_per_second=4,
            )
            self._bar.add_task(f"{label} {done}/{total}", total=total, completed=done)
            self._bar.start()

    def block_done(self, done: int) -> None:
        """Called once the block is safely on disk."""
        pace = (time.perf_counter() - self._started) / (done - self._first)
        left = format_duration(pace * (self._total - done))
        line = f"{self._label} {done}/{self._total}  {left} left  memory {self._memory()}"
        if self._bar is None:
            self.note(line)
        else:
            self._bar.update(self._bar.task_ids[0], completed=done, description=line)

    def experts_done(self, block: int, done: int, total: int) -> None:
        line = f"block {block}/{self._total}  experts {done}/{total}  memory {self._memory()}"
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], description=line)
        elif time.perf_counter() - self._last_line > _SECONDS_OF_SILENCE:
            self.note(line)

    def _memory(self) -> str:
        host = format_bytes(psutil.Process().memory_info().rss)
        if self._device.type == "cpu":
            return host
        return f"{host}, GPU {format_bytes(torch.cuda.max_memory_allocated(self._device))}"
