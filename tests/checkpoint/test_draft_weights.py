"""Weights for speculative decoding that lie beside a model's, outside its index."""

import json
import shutil

import pytest
import torch
from mock_hub import NAME, mock_hub
from runs import quantize, tensors_in
from safetensors.torch import load_file, save_file
from shipping import update_json
from tiny import save_tiny

import saliq

MTP = {"mtp.fc.weight": torch.rand(64, 128), "mtp.norm.weight": torch.rand(64)}
NEXT_BLOCK = {"model.layers.2.eh_proj.weight": torch.rand(64, 128)}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    save_tiny(root / "source", shard_size="150KB")
    update_json(root / "source/config.json", num_nextn_predict_layers=1)
    quantize(root / "source", root / "out", effort="rtn")
    return root


@pytest.fixture
def source(plain, tmp_path):
    return shutil.copytree(plain / "source", tmp_path / "source")


def indexed(folder):
    """The tensors in the files that vLLM reads: those of the index, if there is one."""
    if not (index := folder / "model.safetensors.index.json").exists():
        return tensors_in(folder)
    places = json.loads(index.read_text())["weight_map"]
    return {key: load_file(folder / name)[key] for key, name in places.items()}


def assert_adds(folder, plain, draft):
    found = indexed(folder)
    assert found.keys() - indexed(plain / "out").keys() == draft.keys()
    assert all(torch.equal(found[key], tensor) for key, tensor in draft.items())


@pytest.mark.parametrize(
    ("name", "draft"),
    [("mtp", MTP), ("model-mtp", NEXT_BLOCK), ("extra", MTP), ("model-00004-of-00004", NEXT_BLOCK)],
)
def test_a_draft_is_carried_over(plain, source, tmp_path, name, draft):
    save_file(draft, source / f"{name}.safetensors")
    quantize(source, tmp_path / "out", effort="rtn")
    assert_adds(tmp_path / "out", plain, draft)
    saliq.load(tmp_path / "out", device="cpu")


def test_a_conversion_carries_a_draft_over(plain, tmp_path):
    shutil.copytree(plain / "out", tmp_path / "result")
    save_file(MTP, tmp_path / "result/mtp.safetensors")
    saliq.convert(tmp_path / "result", tmp_path / "out", "awq")
    assert_adds(tmp_path / "out", plain, MTP)


def add_spare_files(source):
    own = {key: tensor * 2 for key, tensor in tensors_in(source).items()}
    stale = {key: tensor * 2 for key, tensor in MTP.items()}
    spare = {
        "adapter_model": {"base_model.model.mtp.fc.lora_A.weight": torch.rand(2, 128)},
        "consolidated": {"mtp.w1.weight": torch.rand(2)},
        "optimizer": {"mtp.fc.weight.exp_avg": torch.rand(2)},
        "model-00001-of-00009": own | {"model.layers.2.mlp.up_proj.weight": torch.rand(2)},
        "model-no-mtp": own,
        "mtp-old": stale,
        "private": {"customers.weight": torch.rand(2)},
    }
    for name, tensors in spare.items():
        save_file(tensors, source / f"{name}.safetensors")
    (source / "broken.safetensors").write_text("Not tensors.")
    save_file(MTP | {"lm_head.weight": own["lm_head.weight"]}, source / "mtp.safetensors")
    return {f"{name}.safetensors" for name in (*spare, "broken")}


def test_other_files_of_tensors_are_left(plain, source, tmp_path):
    add_spare_files(source)
    quantize(source, out := tmp_path / "out", effort="rtn")
    assert_adds(out, plain, MTP)
    assert tensors_in(out).keys() == indexed(out).keys()
    assert torch.equal(indexed(out)["lm_head.weight"], indexed(plain / "out")["lm_head.weight"])


@pytest.mark.parametrize(("streamed", "is_listed"), [(False, True), (True, True), (True, False)])
def test_a_draft_on_the_hub(plain, source, tmp_path, monkeypatch, streamed, is_listed):
    spare = add_spare_files(source)
    with mock_hub(source, tmp_path / "cache", monkeypatch) as hub:
        hub.on_request = lambda _, path: (500, {}) if "/api/" in path and not is_listed else None
        quantize(NAME, tmp_path / "out", effort="rtn", stream_source=streamed)
    assert_adds(tmp_path / "out", plain, MTP)
    assert not spare.intersection(hub.downloads)


def test_a_draft_with_names_of_its_own_keeps_its_file(plain, source, tmp_path):
    save_file({"layers.0.q_proj.weight": torch.rand(8, 8)}, file := source / "mtp.safetensors")
    quantize(source, out := tmp_path / "out", effort="rtn")
    assert (out / file.name).read_bytes() == file.read_bytes()
    assert_adds(out, plain, {})


def test_a_damaged_draft_stops_a_run_but_not_loading(plain, source, tmp_path):
    result = shutil.copytree(plain / "out", tmp_path / "result")
    for folder in (source, result):
        (folder / "mtp.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(saliq.ModelError, match=r"mtp\.safetensors is a Git LFS pointer"):
        quantize(source, tmp_path / "out", effort="rtn")
    saliq.load(result, device="cpu")
