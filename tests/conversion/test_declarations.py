"""What a result's `config.json` tells the engines: which layers are float, and when to stop."""

import re

import pytest
import torch
import transformers
from consumers.families import add_draft_layer, save_family
from conversion.samples import all_tensors, assert_same_tensors, config_of, quantized
from runtime.checkpoints import assert_same_output

import saliq
import saliq.transformers

FORMATS = ["awq", "compressed-tensors", "gptq"]


def is_declared_float(entry, name):
    """As vLLM and SGLang match a module's name, written out without saliq."""
    if entry["quant_method"] == "awq":
        return any(text in name for text in entry["modules_to_not_convert"])
    if entry["quant_method"] == "gptq":
        patterns = [key[2:] for key in entry.get("dynamic", ()) if key.startswith("-:")]
        return any(re.match(pattern, name) for pattern in patterns)
    patterns = [text[3:] for text in entry["ignore"] if text.startswith("re:")]
    return name in entry["ignore"] or any(re.match(pattern, name) for pattern in patterns)


def assert_declared(folder, floats):
    entry, keys = config_of(folder)["quantization_config"], all_tensors(folder)
    packed = [k.rpartition(".")[0] for k in keys if k.endswith(("qweight", "weight_packed"))]
    assert floats and packed
    assert [name for name in floats if not is_declared_float(entry, name)] == []
    assert [name for name in packed if is_declared_float(entry, name)] == []


def float_matrices(folder, within):
    tensors = all_tensors(folder).items()
    keys = [key for key, t in tensors if within in key and key.endswith(".weight") and t.ndim == 2]
    return [key.removesuffix(".weight") for key in keys]


@pytest.mark.parametrize("format", FORMATS)
def test_a_draft_layer_is_declared_float(tmp_path, format):
    source = add_draft_layer(save_family(tmp_path / "source", "glm4_moe"), "glm4_moe")
    out = quantized(tmp_path / "out", source, format=format)
    floats = float_matrices(out, "model.layers.2.")
    assert "model.layers.2.eh_proj" in floats
    assert_declared(out, floats)


@pytest.mark.parametrize("format", FORMATS)
def test_the_float_experts_of_one_block_are_declared(tmp_path, format):
    source = save_family(tmp_path / "source", "qwen3_moe")
    out = quantized(tmp_path / "out", source, format=format, skip="layers.0.mlp.experts")
    assert_declared(out, float_matrices(out, "layers.0.mlp.experts"))


@pytest.mark.parametrize("format", FORMATS)
def test_a_tower_is_declared_by_its_root(tmp_path, format):
    out = quantized(tmp_path / "out", save_family(tmp_path / "source", "qwen2_5_vl"), format=format)
    renamed_by_sglang = ["visual.blocks.0.attn.qkv_proj", "visual.blocks.0.mlp.gate_up_proj"]
    assert_declared(out, float_matrices(out, "visual.") + renamed_by_sglang)


def test_gpt_oss_has_its_experts_joined_for_vllm(tmp_path):
    out = quantized(tmp_path / "out", save_family(tmp_path / "source", "gpt_oss", torch.half))
    stored = all_tensors(out)
    saliq.convert(out, tmp_path / "apart", "awq")
    saliq.convert(tmp_path / "apart", tmp_path / "back", "compressed-tensors")
    assert_same_tensors(tmp_path / "back", out)

    saliq.convert(out, tmp_path / "dense", "dense", dtype="float32")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert_same_output(saliq.load(out, "float32", "cpu"), dense, tolerance=1e-3)
    # The rows of gate and up alternate, as they do in the original.
    expert = "model.layers.1.mlp.experts.2.w13_weight"
    codes = (stored[f"{expert}_packed"][..., None] >> 4 * torch.arange(8) & 15).flatten(1)
    steps = stored[f"{expert}_scale"].float()
    weight = (codes - 8) * steps.repeat_interleave(codes.shape[1] // steps.shape[1], 1)
    original = all_tensors(tmp_path / "source")["model.layers.1.mlp.experts.gate_up_proj"][2].T
    assert (weight - original).norm() < 0.2 * original.norm()
    assert torch.equal(weight, dense.model.layers[1].mlp.experts.gate_up_proj[2].T)


def test_the_stop_is_for_stock_transformers_alone(tmp_path):
    out = quantized(tmp_path / "out", save_family(tmp_path / "source", "gpt2", torch.float32))
    stop = config_of(out)["transformers_weights"]
    assert stop.startswith("none, since stock transformers") and "saliq.load" in stop
    saliq.convert(out, tmp_path / "dense", "dense")
    assert "transformers_weights" not in config_of(tmp_path / "dense")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert_same_output(saliq.load(out, "float32", "cpu"), dense)
    assert_same_output(transformers.AutoModelForCausalLM.from_pretrained(out), dense)

    # With no entry, saliq's quantizer has no part in loading, as if it had not been imported.
    config = transformers.AutoConfig.from_pretrained(out)
    del config.quantization_config
    with pytest.raises(ValueError, match=r"saliq\.load loads this model"):
        transformers.AutoModelForCausalLM.from_pretrained(out, config=config)
