"""Noticing that files have changed while they were being read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from saliq.core.errors import ModelError


class SourceChangedError(ModelError):
    """A model's file was written to, replaced or removed during a run."""


def _stamp(file: Path) -> list[int] | None:
    """The time of the last change cannot be set back, as `rsync -t` sets that of modification.

    Inode numbers are left out: some mounts make them up anew.
    """
    try:
        facts = file.stat()
    except OSError:
        return None
    return [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]


@dataclass(frozen=True)
class Watch:
    """Whatever was read before a `check` that passes is of the files as they first were."""

    stamps: dict[str, list[int] | None] = field(default_factory=dict)  # by absolute path

    @classmethod
    def inside(cls, *folders: Path) -> "Watch":
        """For use before it is known which of their files matter."""
        return cls().narrowed(file for folder in folders for file in folder.glob("*"))

    def narrowed(self, files: Iterable[Path]) -> "Watch":
        """Of `files` alone. Those that are new to it are watched from now."""
        paths = sorted({str(file.absolute()) for file in files})
        return Watch({p: self.stamps[p] if p in self.stamps else _stamp(Path(p)) for p in paths})

    def check(self) -> None:
        changed = [path for path, stamp in self.stamps.items() if _stamp(Path(path)) != stamp]
        if changed:
            more = f", as were {len(changed) - 1} more files" if len(changed) > 1 else ""
            raise SourceChangedError(
                f"The source changed during the run: {changed[0]} was written to, replaced or "
                f"removed{more}. Only work from before that is kept. Put the original back and "
                "repeat the command, or add --overwrite to start again from the new files."
            )

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """A file that changes under a reader makes it fail in any number of ways."""
        try:
            yield
        except SourceChangedError:
            raise
        except Exception:
            self.check()
            raise
