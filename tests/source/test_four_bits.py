"""Mixtures that are released with their experts in MXFP4 or in 4-bit integers."""

import shutil

import pytest
import torch
from runs import config_of, edit_tensors, quantize, tensors_in, weight_bytes
from shipping import any_tiny, update_json
from source.test_fp8 import assert_reads_as, compressed
from tiny import save_tiny
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import saliq
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe

BLOCKS = "model.layers.0.mlp.experts.down_proj_blocks"
SCALES = BLOCKS.replace("blocks", "scales")
EXPERT = "model.layers.0.mlp.experts.1.up_proj"
INT4 = compressed(type="int", num_bits=4, group_size=32) | {"format": "pack-quantized"}


def as_mxfp4(key, tensor):
    """Random codes, and what transformers makes of them."""
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
    decoded = convert_moe_packed_tensors(blocks, scales, dtype=tensor.dtype)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, decoded


def as_int4(key, tensor):
    """tests/consumers/test_four_bit_sources.py has compressed-tensors itself pack and unpack."""
    levels = torch.randint(-8, 8, tensor.shape)
    steps = (0.01 + 0.02 * torch.rand(len(tensor), tensor.shape[1] // 32)).to(tensor.dtype)
    words = ((levels + 8).unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(2).int()
    parts = {"packed": words, "scale": steps, "shape": torch.tensor(tensor.shape).int()}
    decoded = levels.to(steps.dtype) * steps.repeat_interleave(32, dim=1)
    return {f"{key}_{name}": part for name, part in parts.items()}, decoded


def ship(folder, family, encode, entry, within=".experts."):
    """The folders of a model in 4 bits, and of its decoded copy."""
    decoded = save_tiny(folder / "decoded", model=any_tiny(family, dtype=torch.bfloat16))
    shipped, floats = tensors_in(decoded), {}
    for key in [key for key in shipped if within in key and not key.endswith("bias")]:
        parts, floats[key] = encode(key, shipped.pop(key))
        shipped |= parts
    coded = shutil.copytree(decoded, folder / "coded")
    edit_tensors(coded, lambda tensors: (tensors.clear(), tensors.update(shipped)))
    edit_tensors(decoded, lambda tensors: tensors.update(floats))
    update_json(coded / "config.json", quantization_config=entry)
    return coded, decoded


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    return {
        "MXFP4": ship(tmp_path_factory.mktemp("a"), "gpt_oss", as_mxfp4, {"quant_method": "mxfp4"}),
        "INT4": ship(tmp_path_factory.mktemp("b"), "qwen3_moe", as_int4, INT4),
    }


@pytest.mark.parametrize("kind", ["MXFP4", "INT4"])
def test_the_result_is_that_of_the_decoded_copy(shipped, tmp_path, capsys, kind):
    assert_reads_as(*shipped[kind])
    outs = [tmp_path / "from-coded", tmp_path / "from-decoded"]
    for source, out in zip(shipped[kind], outs, strict=True):
        quantize(source, out, effort="awq", progress=True)
    assert f"{kind} tensors are read as bfloat16" in capsys.readouterr().err
    assert weight_bytes(outs[0]) == weight_bytes(outs[1])
    assert config_of(outs[0]) == config_of(outs[1])


def test_inspect_shows_the_plan(shipped):
    (mxfp4, decoded), (int4, _) = shipped.values()
    kinds = [
        inspect(folder, recipe, False)["kind"]
        for folder, recipe in ((mxfp4, Recipe()), (int4, Recipe(bits=3)), (int4, Recipe()))
    ]
    assert kinds == [inspect(decoded, Recipe(), False)["kind"]] * 2 + ["quantized"]


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key]).contiguous()})


@pytest.mark.parametrize(
    ("kind", "harm", "message"),
    [
        ("MXFP4", lambda tensors: tensors.pop(SCALES), "down_proj_scales, which .* is missing"),
        ("MXFP4", changed(SCALES, lambda t: t[:, :-1]), "down_proj_scales .* not exponents"),
        ("MXFP4", changed(SCALES, lambda t: t.float()), "down_proj_scales .* not exponents"),
        ("MXFP4", changed(SCALES, lambda t: t.fill_(255)), "holds NaN"),
        ("MXFP4", changed(BLOCKS, lambda t: t.flatten(2)), "down_proj_blocks .* not bytes"),
        ("INT4", lambda tensors: tensors.pop(f"{EXPERT}.weight_scale"), "weight_scale, which"),
        ("INT4", changed(f"{EXPERT}.weight_scale", lambda t: t.T), "not a step for each group"),
        ("INT4", changed(f"{EXPERT}.weight_shape", lambda t: t - 1), "weight_shape says"),
        ("INT4", changed(f"{EXPERT}.weight_packed", lambda t: t.long()), "matrix of int32"),
        ("INT4", lambda t: t.update({f"{EXPERT}.weight_g_idx": torch.ones(1)}), "reordered"),
    ],
)
def test_damage_is_named(shipped, tmp_path, kind, harm, message):
    edit_tensors(source := shutil.copytree(shipped[kind][0], tmp_path / "source"), harm)
    with pytest.raises(saliq.ModelError, match=message):
        quantize(source, tmp_path / "out", effort="rtn")
    assert not (tmp_path / "out").exists()


def test_what_has_an_original_is_still_refused(shipped, tmp_path):
    whole, _ = ship(tmp_path, "qwen3_moe", as_int4, INT4, within="_proj.")
    quantize(shipped["INT4"][1], ours := tmp_path / "ours", effort="rtn", skip="self_attn")
    for source in (whole, ours):
        with pytest.raises(saliq.ModelError, match="already quantized"):
            quantize(source, tmp_path / "out", effort="rtn")
