"""A destination is a whole model or none, and what is not ours is never removed."""

import contextlib
import json
import resource
import shutil
from pathlib import Path

import filelock
import pytest
from conversion.samples import assert_same_tensors, snapshot
from runtime.checkpoints import edit_json, save_packed

from saliq import ModelError, OutputError, ResourceError, convert
from saliq.conversion.packed import open_packed


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    save_packed(folder := tmp_path_factory.mktemp("source"))
    return folder


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("held", ["notes.txt", "config.json", "saliq-report.json"])
def test_another_folder_is_left_alone(tmp_path, source, held, overwrite):
    (tmp_path / held).write_text("{}")
    with pytest.raises(OutputError, match=f"did not write, such as {held}"):
        convert(source, tmp_path, overwrite=overwrite)
    assert snapshot(tmp_path) == {tmp_path / held: b"{}"}


def test_the_source_is_never_the_destination(tmp_path, source):
    (tmp_path / "link").symlink_to(source)
    for destination in (source, source / "inner", source.parent, tmp_path / "link"):
        with pytest.raises(OutputError, match="overlaps the source"):
            convert(source, destination, overwrite=True)
    convert(source, file := tmp_path / "w.pt", "llm-awq")
    with pytest.raises(OutputError, match="overlaps the source"):
        convert(file, file, "llm-awq", model=source, overwrite=True)


def test_overwriting_replaces_only_what_was_written(tmp_path, source):
    out = tmp_path / "out"
    convert(source, out, "llm-awq")
    for file in (out / "mine.txt", tmp_path / "outside.txt"):
        file.write_text("mine")
    files = json.loads((out / "saliq-conversion.json").read_text())["files"]
    edit_json(out / "saliq-conversion.json", files=files | {"../outside.txt": 4})
    with pytest.raises(OutputError, match="--overwrite replaces it"):
        convert(source, out)
    convert(source, out, overwrite=True)
    assert not list(out.glob("*.pt"))
    assert (out / "mine.txt").read_text() == (tmp_path / "outside.txt").read_text() == "mine"

    (out / "quantize_config.json").write_text("mine")
    convert(source, out, "gptq", overwrite=True)
    assert (out / "saliq-replaced/quantize_config.json").read_text() == "mine"
    assert json.loads((out / "quantize_config.json").read_text())["bits"] == 4


def test_a_file_is_replaced_only_on_request(tmp_path, source):
    (tmp_path / "x.gguf").write_text("mine")
    with pytest.raises(OutputError, match="exists"):
        convert(source, tmp_path / "x.gguf", "gguf")
    convert(source, tmp_path / "x.gguf", "gguf", overwrite=True)
    assert (tmp_path / "x.gguf").read_bytes().startswith(b"GGUF")


@pytest.mark.parametrize(
    ("name", "format"),
    [("new/out", "gptq"), ("old", "awq"), ("x.pt", "llm-awq"), ("x.gguf", "gguf")],
)
def test_a_full_disk_leaves_things_as_they_were(tmp_path, source, name, format):
    convert(source, tmp_path / "old", "gptq")
    before = snapshot(tmp_path)
    with pytest.raises(ResourceError, match="disk is full"), files_of_at_most(50_000):
        convert(source, tmp_path / name, format, overwrite=True)
    assert snapshot(tmp_path) == before


def test_too_little_disk_is_refused_up_front(tmp_path, source, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ResourceError, match="needs at least"):
        convert(source, tmp_path / "out")


def test_a_crash_at_any_move_leaves_no_model_and_can_be_repeated(tmp_path, source, monkeypatch):
    out, states = tmp_path / "out", []
    convert(source, out, "gptq")
    replace = Path.replace

    def recorded(self, target):
        if Path(target).parent == out:
            states.append(shutil.copytree(out, tmp_path / f"state-{len(states)}"))
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", recorded)
        convert(source, out, overwrite=True)
    assert len(states) == len(list(out.iterdir()))
    for state in states:
        with pytest.raises(ModelError, match="unfinished conversion"):
            open_packed(state)
        convert(source, state)
        assert sorted(p.name for p in state.iterdir()) == sorted(p.name for p in out.iterdir())
        assert_same_tensors(state, source)


def test_two_runs_cannot_share_a_destination(tmp_path, source):
    (work := tmp_path / "saliq-converting").mkdir()
    with filelock.FileLock(work / "lock"), pytest.raises(OutputError, match="Another saliq run"):
        convert(source, tmp_path)


def test_a_destination_under_a_file(tmp_path, source):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="is a file"):
        convert(source, tmp_path / "file")
    with pytest.raises(OutputError, match="could not be written"):
        convert(source, tmp_path / "file/out")


@pytest.mark.parametrize("name", ["x.pt", "x.gguf", "folder"])
@pytest.mark.parametrize("limit", [10, 5_000, 50_000])
def test_the_system_refuses_a_write(tmp_path, source, name, limit):
    with pytest.raises(ResourceError, match="disk is full"), files_of_at_most(limit):
        convert(source, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_files_suffix_gives_the_format(tmp_path, source):
    assert convert(source, tmp_path / "x.GGUF")["format"] == "gguf"
    assert convert(source, tmp_path / "x.pt")["format"] == "llm-awq"
    (tmp_path / "folder.pt").mkdir()
    assert convert(source, tmp_path / "folder.pt")["format"] == "awq"
