"""`--vision int4` and `int8`."""

import pytest
import torch
from runs import quantize, weight_bytes
from tiny import save_tiny
from tiny_vlm import FAMILIES, save_tiny_vlm
from transformers import AutoModelForImageTextToText

import saliq
from saliq.hf.skeleton import tower_of
from saliq.vision.drawn import drawn_picture
from saliq.vision.viewers import open_viewer

PICTURES = [{"image": drawn_picture(n), "caption": "Clouds over a hill."} for n in range(12)]


def source_of(folder, family="llava"):
    return save_tiny_vlm(folder / "source", family, width=4)


@torch.no_grad()
def seen_by(model, folder):
    """The logits after a picture that no calibration has."""
    prompt = open_viewer(folder, False).encode_raw([drawn_picture(99), "What is it?"])
    return model(**prompt.inputs_on(torch.device("cpu"), torch.float32)).logits[0]


def loaded(folder):
    return saliq.load(folder, torch.float32, "cpu")


def of_tower(report):
    return [layer for layer in report["layers"] if "language_model" not in layer["name"]]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tower_is_packed_and_beats_plain_rounding(tmp_path, family):
    source, errors = source_of(tmp_path, family), {}
    expected = seen_by(AutoModelForImageTextToText.from_pretrained(source), source)
    for effort in "rtn", "standard":
        options = {"vision": "int4", "bits": 8, "calib": PICTURES, "samples": 12, "effort": effort}
        report = quantize(source, tmp_path / effort, **options)
        model = loaded(tmp_path / effort)
        errors[effort] = (seen_by(model, source) - expected).norm()
    assert errors["standard"] < 0.8 * errors["rtn"]
    assert {layer["bits"] for layer in of_tower(report)} == {4}
    assert len(of_tower(report)) == {"llava": 12, "qwen2_5_vl": 10}[family]
    assert sum(hasattr(module, "packed") for module in tower_of(model).modules()) == len(
        of_tower(report)
    )
    saliq.convert(tmp_path / effort, tmp_path / "dense", "dense")
    dense = AutoModelForImageTextToText.from_pretrained(tmp_path / "dense")
    torch.testing.assert_close(seen_by(dense, source), seen_by(model, source), atol=2e-3, rtol=0)


def test_the_report_counts_the_towers_error(tmp_path):
    source, kl = source_of(tmp_path), {}
    for vision in "int4", "int8", "float":
        report = quantize(source, tmp_path / vision, vision=vision, bits=8, calib=PICTURES)
        kl[vision] = report["held_out"]["by_kind"]["media"]["kl"]
    assert kl["int4"] > 1.5 * max(kl["int8"], kl["float"])


def test_an_interrupted_run_gives_the_same_bytes(tmp_path):
    def stop(*_):
        raise InterruptedError

    source = source_of(tmp_path)
    quantize(source, tmp_path / "whole", vision="int4")
    with pytest.raises(InterruptedError):
        quantize(source, tmp_path / "again", vision="int4", on_block=stop)
    quantize(source, tmp_path / "again", vision="int4")
    assert weight_bytes(tmp_path / "again") == weight_bytes(tmp_path / "whole")


def test_skipped_layers_stay_float(tmp_path):
    report = quantize(
        source_of(tmp_path), tmp_path / "out", vision="int8", effort="rtn", skip="fc2"
    )
    assert {layer["name"].rpartition(".")[2] for layer in of_tower(report)} == {
        *("q_proj", "k_proj", "v_proj", "out_proj", "fc1")
    }


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (save_tiny, {}, "has no vision tower"),
        (save_tiny_vlm, {}, "finds nothing to pack"),
        (save_tiny_vlm, {"format": "awq"}, "needs compressed-tensors"),
        (save_tiny_vlm, {"scheme": "fp8"}, "no --scheme"),
    ],
)
def test_refusals(tmp_path, make, options, reason):
    with pytest.raises(saliq.SettingsError, match=reason):
        quantize(make(tmp_path / "source"), tmp_path / "out", vision="int4", **options)
