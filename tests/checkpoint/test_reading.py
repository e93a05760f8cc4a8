"""Reading tensors costs the same however many others their file holds."""

from pathlib import Path

import pytest
import safetensors
import torch
from runs import as_bytes, quantize
from safetensors.torch import save_file
from tiny import save_tiny

import saliq
from saliq.checkpoint.weights import Checkpoint

SAVERS = {"model.safetensors": save_file, "pytorch_model.bin": torch.save}


@pytest.fixture
def openings(monkeypatch):
    """The files whose whole list of tensors was parsed, once for each time."""
    opened = []

    def counted(function):
        return lambda file, *args, **kwargs: opened.append(file) or function(file, *args, **kwargs)

    monkeypatch.setattr(safetensors, "safe_open", counted(safetensors.safe_open))
    monkeypatch.setattr(torch, "load", counted(torch.load))
    return opened


def test_more_experts_do_not_mean_more_parsing(tmp_path, openings):
    counts = []
    for experts in (2, 8):
        root = tmp_path / str(experts)
        sizes = {"num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        save_tiny(root / "source", "qwen3_moe", **sizes)
        openings.clear()
        quantize(root / "source", root / "out", effort="rtn", format="awq")
        saliq.load(root / "out", device="cpu")
        saliq.convert(root / "out", root / "converted", "compressed-tensors")
        counts.append(len(openings))
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("name", SAVERS)
def test_tensors_of_every_kind_are_read_one_by_one(tmp_path, openings, name):
    dtypes = (torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float64)
    tensors = {
        f"{dtype}{shape}": (torch.rand(shape) * 100).to(dtype)
        for dtype in dtypes
        for shape in ((), (0, 3), (3,), (5, 7))
    }
    SAVERS[name](tensors, tmp_path / name)
    checkpoint = Checkpoint(tmp_path)
    for key, expected in tensors.items():
        found = checkpoint.read([key])[key]
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert not expected.numel() or as_bytes(found) == as_bytes(expected)
    assert len(openings) == 2


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_replaced_file_is_not_read_by_its_old_layout(tmp_path, name, in_place):
    file, other = tmp_path / name, tmp_path / "other"
    SAVERS[name]({"b": torch.zeros(8), "c": torch.zeros(8)}, file)
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.read(["b"])["b"].tolist() == [0] * 8
    SAVERS[name]({"a": torch.ones(80), "b": torch.full((8,), 2.0)}, other)
    if in_place:
        file.write_bytes(other.read_bytes())
    else:
        other.replace(file)
    assert checkpoint.read(["b"])["b"].tolist() == [2] * 8
    with pytest.raises(saliq.ModelError, match="changed while it was being read"):
        checkpoint.read(["c"])


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="Only Linux lists its mappings.")
@pytest.mark.parametrize("name", SAVERS)
def test_a_file_is_unmapped_when_its_tensors_are_dropped(tmp_path, name):
    SAVERS[name]({"a": torch.ones(1 << 18), "b": torch.ones(8)}, tmp_path / name)
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.read(["a"])["a"].sum() == 1 << 18
    assert str(tmp_path / name) not in Path("/proc/self/maps").read_text()
