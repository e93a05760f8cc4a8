"""Bad settings and bad destinations get one message, early, and cost the user nothing."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from runs import all_bytes, quantize, weight_bytes
from tiny import tiny_model

import saliq


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 128}, "does not divide the 64 inputs.*--group-size 64 fits"),
        ({"group_size": 48}, "--group-size (32|64) fits"),
        ({"group_size": 0}, "--group-size 32 fits"),
        ({"group_size": -2}, "--group-size 32 fits"),
        ({"group_size": 32.0}, "whole number"),
        ({"bits": 7}, "--bits 7"),
        ({"effort": "heroic"}, "rtn, awq, fast, standard"),
        ({"effort": "search"}, "rtn, awq, fast, standard"),
        ({"samples": 0}, "--samples must be from 1"),
        ({"seq_len": 10**9}, "--seq-len must be from 2"),
        ({"device": "tpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "not available"),
        ({"skip": "gate"}, "'gate' matches no.*gate_proj"),
        ({"skip": "layers.*"}, "Nothing would be quantized"),
        ({"calib": []}, "empty|no text"),
        ({"calib": ["", "  \n"]}, "blank|empty|no text"),
        ({"calib": [[1, 2, 10**6]]}, "1000000|1,000,000"),
        ({"format": "onnx"}, "--format must be one of"),
    ],
)
def test_bad_option(source, tmp_path, options, message):
    with pytest.raises(saliq.SaliqError, match=message):
        quantize(source, tmp_path / "new" / "out", **options)
    assert not list(tmp_path.iterdir())


def test_misspelled_option(source, out):
    with pytest.raises(TypeError, match="groupsize"):
        quantize(source, out, groupsize=32)


def test_too_little_disk(source, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with pytest.raises(saliq.ResourceError, match=r"MiB is needed, and 1\.0 MiB is free"):
        quantize(source, out)
    assert not out.exists()


def test_objects_that_are_no_source(finished, out):
    for model, message in [
        (torch.nn.Linear(2, 2), "not Linear"),
        (tiny_model().to("meta"), "meta device"),
        (saliq.load(finished), "already quantized"),
    ]:
        with pytest.raises(saliq.ModelError, match=message):
            quantize(model, out)
        assert not out.exists()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "config.json", ".git/HEAD", "model.safetensors"])
def test_folder_that_is_not_ours(source, out, name, overwrite):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    before = all_bytes(out)
    with pytest.raises(saliq.OutputError, match="saliq did not write"):
        quantize(source, out, overwrite=overwrite)
    assert all_bytes(out) == before


def test_output_that_is_or_lies_in_a_file(source, out):
    out.write_text("mine")
    for path in (out, out / "below"):
        with pytest.raises(saliq.OutputError):
            quantize(source, path, overwrite=True)
    assert out.read_text() == "mine"


def test_output_overlapping_the_source(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    before = all_bytes(source)
    for out in (source, source / "awq", source.parent, tmp_path / "link"):
        with pytest.raises(saliq.OutputError, match="overlaps the source"):
            quantize(source, out, overwrite=True)
    assert all_bytes(source) == before


def test_overwrite_spares_what_the_user_added(source, finished, out, unbroken):
    shutil.copytree(finished, out)
    (out / "notes.txt").write_text("mine")
    assert quantize(source, out, effort="rtn", overwrite=True)["recipe"]["effort"] == "rtn"
    assert (out / "notes.txt").read_text() == "mine"
    assert weight_bytes(out) != unbroken


def test_refused_overwrite_keeps_the_old_result(source, finished, out):
    shutil.copytree(finished, out)
    with pytest.raises(saliq.SettingsError):
        quantize(source, out, group_size=48, overwrite=True)
    assert all_bytes(out) == all_bytes(finished)


def test_existing_empty_folder(source, out, unbroken):
    out.mkdir()
    (out / ".DS_Store").touch()
    quantize(source, out)
    assert weight_bytes(out) == unbroken
