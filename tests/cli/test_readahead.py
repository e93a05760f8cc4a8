import os
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil

from saliq.cli import readahead


def test_only_as_many_shards_as_the_cache_can_keep(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / f"{name}.safetensors").write_bytes(bytes(100))
    opened, usual = [], Path.open

    def watched(path, *args, **kwargs):
        opened.append(path)
        return usual(path, *args, **kwargs)

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500))
    monkeypatch.setattr(Path, "open", watched)
    earlier = set(threading.enumerate())
    readahead.start_reading(tmp_path / "missing")
    readahead.start_reading(tmp_path)
    for reader in set(threading.enumerate()) - earlier:
        reader.join(60)
    assert sorted(path.stem for path in opened if path.parent == tmp_path) == ["a", "b"]
