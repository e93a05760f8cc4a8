"""`--pack-drafts`."""

import pytest
import torch
from consumers.families import add_draft_layer, is_draft_key, save_family
from gguf import GGUFReader
from runs import quantize, tensors_in
from tiny import save_tiny

import saliq
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe

LAYER = "model.layers.2.mlp.experts.3.down_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts") / "source"
    return add_draft_layer(save_family(folder, "glm4_moe"), "glm4_moe")


def draft_error(source, out, **options):
    quantize(source, out, pack_drafts=True, **options)
    saliq.convert(out, out.with_suffix(".dense"), "dense", dtype="float32")
    before, after = (
        tensors_in(folder)[f"{LAYER}.weight"] for folder in (source, out.with_suffix(".dense"))
    )
    return (after - before).norm() / before.float().norm()


@pytest.mark.parametrize("format", [None, "awq", "gptq"])
def test_only_the_drafts_change(source, tmp_path, format):
    options = {"effort": "rtn", "format": format, "group_size": 32}
    floats = quantize(source, tmp_path / "floats", **options)
    report = quantize(source, tmp_path / "packed", pack_drafts=True, **options)
    assert report["engines"] == floats["engines"] and report["engines"]["vllm"]["loads"]
    with_floats, packed = tensors_in(tmp_path / "floats"), tensors_in(tmp_path / "packed")
    assert all(
        torch.equal(t, packed[key]) for key, t in with_floats.items() if not is_draft_key(key)
    )
    assert f"{LAYER}.weight" not in packed and "model.layers.2.eh_proj.weight" in packed
    ids = torch.arange(8, 24)[None]
    models = [saliq.load(tmp_path / name, device="cpu") for name in ("floats", "packed")]
    assert torch.equal(*(model(ids).logits for model in models))
    assert inspect(tmp_path / "packed", Recipe(), False)["engines"]["vllm"]["loads"]


def test_a_calibrated_effort_chooses_their_ranges(source, tmp_path):
    plain = draft_error(source, tmp_path / "rtn", effort="rtn")
    assert draft_error(source, tmp_path / "awq", effort="awq") < plain < 0.12


def test_gguf_leaves_them_out(source, tmp_path):
    quantize(source, tmp_path / "out", effort="rtn", pack_drafts=True)
    saliq.convert(tmp_path / "out", file := tmp_path / "out.gguf")
    blocks = {t.name.split(".")[1] for t in GGUFReader(file).tensors if t.name.startswith("blk.")}
    assert blocks == {"0", "1"}


def test_refusals(source, tmp_path):
    with pytest.raises(saliq.SettingsError, match="has no draft layers"):
        quantize(save_tiny(tmp_path / "source"), tmp_path / "out", pack_drafts=True)
    with pytest.raises(saliq.SettingsError, match="does not go with --scheme"):
        quantize(source, tmp_path / "out", pack_drafts=True, scheme="fp8")
