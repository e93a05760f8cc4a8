"""Blocks are joined into shards, with little room to spare and without losing one to a crash."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest
import torch
from conversion.samples import assert_same_tensors
from crashes import Stored
from runs import all_bytes, quantize, tensors_in, weight_bytes
from safetensors.torch import load_file, save_file
from tiny import save_tiny

import saliq
from saliq.conversion.shard_files import join, take_apart

LIMIT = 50_000  # two blocks


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("source"), num_hidden_layers=4, vocab_size=258)


@pytest.fixture(scope="module")
def whole(source, tmp_path_factory):
    quantize(source, out := tmp_path_factory.mktemp("whole"), effort="rtn")
    return out


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_shards_are_filled_up_to_the_limit(source, whole, tmp_path, monkeypatch, command):
    monkeypatch.setenv("SALIQ_SHARD_SIZE", "100KB")
    if command == "quantize":
        quantize(source, tmp_path, effort="rtn")
    else:
        saliq.convert(whole, tmp_path)
    shards = sorted(tmp_path.glob("*.safetensors"))
    sizes = [sum(tensor.nbytes for tensor in load_file(shard).values()) for shard in shards]
    assert len(shards) == 3 and max(sizes) <= 100_000
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {key: s.name for s in shards for key in load_file(s)}
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors_in(whole).values())
    assert_same_tensors(tmp_path, whole)


@pytest.mark.parametrize("size", ["big", "0", "-1GB", "nanGB"])
def test_a_bad_size_is_refused_before_any_block(source, tmp_path, monkeypatch, size):
    monkeypatch.setenv("SALIQ_SHARD_SIZE", size)
    with pytest.raises(saliq.SettingsError, match="SALIQ_SHARD_SIZE takes a size"):
        quantize(source, tmp_path / "out", effort="rtn")
    assert not (tmp_path / "out").exists()


def test_joined_tensors_are_aligned_and_come_apart_again(tmp_path):
    kinds = (torch.uint8, torch.bfloat16, torch.int64, torch.float32)
    pieces, tensors = [tmp_path / "a", tmp_path / "b"], {}
    for piece in pieces:
        own = {f"{piece.name}.é{n}": torch.arange(3).to(kind) for n, kind in enumerate(kinds)}
        own |= {f"{piece.name}.empty": torch.ones(0, 2), f"{piece.name}.scalar": torch.tensor(2.0)}
        save_file(own, piece)
        tensors |= own
    before = all_bytes(tmp_path)
    join(pieces, shard := tmp_path / "x.shard", restorable=pieces)
    assert not any(piece.exists() for piece in pieces)
    torch.testing.assert_close(load_file(shard), tensors, rtol=0, atol=0)
    (length,) = struct.unpack("<Q", shard.read_bytes()[:8])
    header = json.loads(shard.read_bytes()[8 : 8 + length])
    for key, tensor in tensors.items():
        start = length + header[key]["data_offsets"][0]
        assert start % tensor.itemsize == 0 or not tensor.numel()
    take_apart(shard)
    assert all_bytes(tmp_path) == before


def states_while(monkeypatch, out, states, run):
    """Copies of `out` as a kill before each rename or removal of a shard would leave it."""

    def recorded(real):
        def change(path, *rest, **options):
            if any(Path(p).suffix in (".shard", ".headers") for p in (path, *rest)) and any(
                out.glob("*/joined-*")
            ):
                states.append(shutil.copytree(out, out.with_name(f"state-{len(states)}")))
            return real(path, *rest, **options)

        return change

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, recorded(getattr(os, name)))
        run()


@pytest.mark.slow
def test_a_crash_while_joining_or_taking_apart_loses_no_block(source, tmp_path, monkeypatch):
    monkeypatch.setenv("SALIQ_SHARD_SIZE", f"{LIMIT // 1000}KB")
    states, out = [], tmp_path / "out"
    states_while(monkeypatch, out, states, lambda: quantize(source, out, effort="rtn"))
    unpublished = [state for state in states if not (state / "config.json").exists()]
    unsealed = [state for state in unpublished if not any(state.glob("*/manifest.json"))]
    again = shutil.copytree(unsealed[-1], tmp_path / "again")
    states_while(monkeypatch, again, states, lambda: quantize(source, again, effort="rtn"))
    assert len(unsealed) >= 8 and len(states) > 2 * len(unsealed)
    weights = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    for state in states:
        held = [p for name in ("block-*.shard*", "joined-*.shard*") for p in state.rglob(name)]
        blocks = weights - max(path.stat().st_size for path in out.glob("*.safetensors"))
        assert sum(path.stat().st_size for path in held) <= blocks + LIMIT
        quantize(source, state, effort="rtn", on_block=(solved := Stored()))
        assert solved == []
        assert weight_bytes(state) == weight_bytes(out)
