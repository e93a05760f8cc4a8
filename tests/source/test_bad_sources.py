"""Every bad source gets one line that names the cause, before any block is worked on."""

import json
import os
import shutil
import struct
import zipfile

import pytest
import torch
from runs import all_bytes, edit_tensors, quantize, tensors_in
from shipping import any_tiny, update_json
from tiny import save_tiny

from saliq.core.errors import ModelError

KEY = "model.layers.1.mlp.down_proj.weight"
WEIGHTS, INDEX, PICKLE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    save_tiny(root / "single")
    save_tiny(root / "sharded", shard_size="150KB")
    return root


@pytest.fixture
def source(originals, tmp_path):
    return shutil.copytree(originals / "single", tmp_path / "source")


@pytest.fixture
def shard(originals, tmp_path):
    """The last file of a sharded source."""
    return max(shutil.copytree(originals / "sharded", tmp_path / "source").glob("model-*"))


@pytest.fixture
def pickled(source):
    torch.save(tensors_in(source), source / PICKLE)
    (source / WEIGHTS).unlink()
    return source / PICKLE


@pytest.fixture
def refused(tmp_path):
    def on_block(*_):
        pytest.fail("The long work has begun.")

    def check(message):
        before = all_bytes(tmp_path)
        with pytest.raises(ModelError, match=message) as caught:
            quantize(tmp_path / "source", tmp_path / "out", on_block=on_block)
        assert "\n" not in str(caught.value)
        assert all_bytes(tmp_path) == before
        assert not (tmp_path / "out").exists()

    return check


def test_missing_shard(shard, refused):
    shard.unlink()
    refused(f"The shard '{shard.name}', which .* lists, is missing")


def test_missing_index(shard, refused):
    (shard.parent / INDEX).unlink()
    refused("their index is missing")


def test_missing_weights(source, refused):
    (source / WEIGHTS).unlink()
    refused("has no weights")
    (source / WEIGHTS).symlink_to("../blobs/gone")
    refused("a link to a file that is missing")


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_cut_shard(shard, refused, kept):
    shard.write_bytes(shard.read_bytes()[:kept])
    refused(f"{shard.name} is cut short")


@pytest.mark.parametrize(
    ("content", "message"),
    [(LFS_POINTER, "a Git LFS pointer.*git lfs pull"), (b"<!DOCTYPE html><p>403", "a web page")],
)
@pytest.mark.parametrize("name", [WEIGHTS, PICKLE, "tokenizer.json"])
def test_something_else_in_a_files_place(source, refused, name, content, message):
    if name == PICKLE:
        (source / WEIGHTS).unlink()
    (source / name).write_bytes(content)
    refused(f"{name} is {message}")


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}


HEADERS = {
    "huge": struct.pack("<Q", 1 << 62) + b"{}",
    "not JSON": with_header(b"{\xff\x00"),
    "deeply nested": with_header(b'{"a":' * 10_000),
    "a vast tensor": with_header({KEY: entry([1 << 40, 1 << 40], 4)}, bytes(4)),
    "overlapping tensors": with_header({"a": entry([1], 4), "b": entry([1], 4)}, bytes(4)),
    "an unknown type": with_header({KEY: entry([1], 4, "F33")}, bytes(4)),
}


@pytest.mark.parametrize("kind", HEADERS)
def test_bad_header(source, refused, kind):
    (source / WEIGHTS).write_bytes(HEADERS[kind])
    refused(f"{WEIGHTS} is cut short or damaged")


@pytest.mark.parametrize("place", ["../{name}", "inner/../../{name}", "..\\{name}", "{path}"])
def test_index_that_points_outside(shard, refused, tmp_path, place):
    outside = shutil.copy(shard, tmp_path / shard.name)
    index = shard.parent / INDEX
    place = json.dumps(place.format(name=shard.name, path=outside))
    index.write_text(index.read_text().replace(f'"{shard.name}"', place))
    refused("points outside its folder")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "cannot be read as JSON"),
        ("[]", "should hold a JSON object"),
        ('{"weight_map": {}}', "has no `weight_map`"),
        ('{"weight_map": {"a": 1}}', "has no `weight_map`"),
        ('{"weight_map": {"a": "a\\u0000b"}}', "is missing"),
        (json.dumps({"weight_map": {"a": "a" * 5000}}), "is missing"),
        ('{"weight_map": {"a": "config.json"}}', "config.json is cut short or damaged"),
    ],
    ids=lambda text: text[:32],
)
def test_bad_index(shard, refused, content, message):
    (shard.parent / INDEX).write_text(content)
    refused(message)


def test_tensor_that_the_index_lists_and_no_shard_holds(shard, refused):
    places = json.loads((shard.parent / INDEX).read_text())["weight_map"]
    update_json(shard.parent / INDEX, weight_map=places | {"model.extra": shard.name})
    refused(f"model.extra is missing from .*{shard.name}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(KEY), f"{KEY} is missing"),
        (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda t: t.update({KEY: t[KEY].T.contiguous()}), rf"{KEY} has the shape \[128, 64\]"),
        (lambda t: t[KEY][5, 7].fill_(torch.nan), f"{KEY} in .* holds NaN"),
        (lambda t: t["lm_head.weight"][0, 0].fill_(-torch.inf), "lm_head.weight in .* infinite"),
        (lambda t: t.update({KEY: t[KEY].int()}), f"{KEY} is torch.int32"),
        (lambda t: t.update({KEY: t[KEY].to(torch.int8)}), "already quantized"),
        (lambda t: t.update({KEY: t[KEY].to(torch.float8_e4m3fn)}), "already quantized"),
        (lambda t: t.update({KEY.replace("weight", "qweight"): t.pop(KEY)}), "already quantized"),
    ],
)
def test_bad_tensor(source, refused, change, message):
    edit_tensors(source, change)
    refused(message)


def test_missing_expert(tmp_path, refused):
    key = "model.layers.1.mlp.experts.2.up_proj.weight"
    source = save_tiny(tmp_path / "source", model=any_tiny("qwen3_moe"))
    edit_tensors(source, lambda tensors: tensors.pop(key))
    refused(f"{key} is missing")


def test_pickle_that_would_run_code(pickled, refused, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for is_zip in (True, False):
        torch.save({KEY: Trap()}, pickled, _use_new_zipfile_serialization=is_zip)
        refused("Code in a pickle is never run")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model": {KEY: torch.ones(1)}}, "not a dictionary of tensors"),
        ({7: torch.ones(1)}, "not a dictionary of tensors"),
        ({KEY: torch.ones(1, device="meta")}, "saved from the meta device"),
        ({KEY: torch.eye(2).to_sparse()}, "not an ordinary dense tensor"),
        ({KEY: torch.ones(1).expand(1 << 40)}, "larger than the file"),
    ],
)
def test_pickle_of_something_else(pickled, refused, content, message):
    torch.save(content, pickled)
    refused(message)


def test_cut_pickle(pickled, refused):
    pickled.write_bytes(pickled.read_bytes()[:-200])
    refused(f"{PICKLE} is cut short")


def test_compressed_pickle(pickled, refused):
    with zipfile.ZipFile(pickled) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(pickled, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    refused("is compressed")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "already quantized"),
        ({"quantization_config": "gptq"}, "already quantized"),
        ({"text_config": {"quantization_config": {"quant_method": "mxfp4"}}}, "already quantized"),
        ({"model_type": "tomorrow"}, "'tomorrow', which transformers .* does not know"),
        ({"model_type": None}, "has no `model_type`"),
        ({"model_type": ["llama"]}, "does not know"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "--trust-remote-code"),
        ({"auto_map": ["own.Config"]}, "`auto_map` must be"),
        ({"architectures": [3]}, "`architectures` must be"),
        ({"num_hidden_layers": 10**9}, "`num_hidden_layers` must be at most"),
        ({"num_hidden_layers": 0}, "`num_hidden_layers` must be positive"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"num_attention_heads": 0}, "`num_attention_heads` must be positive"),
        ({"num_attention_heads": 7}, "not valid"),
        ({"hidden_size": "64"}, "not valid.*hidden_size"),
        ({"vocab_size": -1}, "`vocab_size` must be positive"),
        ({"vocab_size": 10**12}, "`vocab_size` must be at most"),
        ({"intermediate_size": -128}, "cannot be built"),
        ({"rms_norm_eps": -1.0}, "`rms_norm_eps` must be finite and not negative"),
        ({"rms_norm_eps": float("nan")}, "`rms_norm_eps` must be a number"),
        ({"rope_parameters": {"rope_theta": 0}}, "`rope_parameters.rope_theta` must be positive"),
        ({"hidden_act": "sparkle"}, "'sparkle' was not found"),
        ({"dtype": "float17"}, "float17"),
    ],
    ids=str,
)
def test_bad_config(source, refused, changes, message):
    update_json(source / "config.json", **changes)
    refused(message)


def test_tokenizer_limit_that_is_no_number(source, refused):
    update_json(source / "tokenizer_config.json", model_max_length="512")
    refused("`model_max_length` must be a number")


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "tokenizer.json"])
def test_cut_json_file(source, refused, name):
    (source / name).write_bytes((source / name).read_bytes()[:-9])
    refused(f"{name} cannot be read as JSON")
