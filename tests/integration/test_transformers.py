"""transformers' own `from_pretrained`, once `saliq.transformers` is imported."""

import copy
import gc
import json
import weakref

import pytest
import torch
import transformers
from runtime.checkpoints import (
    assert_same_output,
    edit_json,
    read_tensors,
    save_packed,
    write_tensors,
)
from runtime.test_experts import save_packed_experts
from tiny import save_tiny, tiny_model
from tiny_falcon import make_legacy, tiny_falcon
from transformers import AutoModelForCausalLM

import saliq.transformers
from saliq.core.errors import ModelError
from saliq.layers.linear import PackedLinear

TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.2}


def load(folder, dtype=torch.float32, auto=AutoModelForCausalLM, **options):
    model, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def is_packed(model):
    return any(isinstance(module, PackedLinear) for module in model.modules())


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_every_dtype(tmp_path, family, dtype):
    dense = save_packed(tmp_path, tiny_model(family))
    model = load(tmp_path, dtype)
    assert is_packed(model)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert_same_output(model, dense, TOLERANCES[dtype])


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("offloads", [False, True])
def test_loads_and_writes_back(tmp_path, family, offloads):
    first, second = tmp_path / "first", tmp_path / "second"
    dense = save_packed(first) if family == "llama" else save_packed_experts(first, family)
    device_map = None
    if offloads:
        others = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"]
        device_map = dict.fromkeys(others, "cpu") | {"model.layers.1": "disk", "lm_head": "disk"}
    model = load(first, device_map=device_map, offload_folder=tmp_path / "offload")
    assert any(getattr(module, "offloaded", False) for module in model.modules()) == offloads
    assert_same_output(model, dense)
    model.save_pretrained(second)
    torch.testing.assert_close(read_tensors(second), read_tensors(first), atol=0, rtol=0)
    assert_same_output(load(second), dense)


def test_other_layouts_and_the_legacy_file(tmp_path):
    dense = save_packed(tmp_path / "gemm")
    saliq.convert(tmp_path / "gemm", folder := tmp_path / "gemv", format="awq-gemv")
    assert_same_output(load(folder), dense)
    edit_json(folder / "config.json", quantization_config=None)
    legacy = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMV"}
    (folder / "quant_config.json").write_text(json.dumps(legacy))
    load(folder).save_pretrained(tmp_path / "back")
    entry = json.loads((tmp_path / "back" / "config.json").read_text())["quantization_config"]
    assert (entry["version"], entry["group_size"]) == ("gemm", 32)
    assert_same_output(load(tmp_path / "back"), dense)


@pytest.mark.parametrize("form", ["7b", "40b"])
def test_legacy_falcon_without_its_code_or_activation_scales(tmp_path, form):
    dense = save_packed(tmp_path, tiny_falcon(form))
    assert_same_output(load(make_legacy(tmp_path)), dense)


@pytest.mark.parametrize("loader", [load, lambda folder: saliq.load(folder, "float32", "cpu")])
def test_a_deleted_model_is_freed_at_once_and_its_copy_lives_on(tmp_path, loader):
    dense = save_packed(tmp_path)
    model = loader(tmp_path)
    twin, layer = copy.deepcopy(model), weakref.ref(model.model.layers[0].mlp.up_proj)
    gc.collect()
    gc.disable()
    try:
        del model
        assert layer() is None
    finally:
        gc.enable()
    assert_same_output(twin, dense)


def test_a_callers_own_config_and_another_head(tmp_path):
    dense = save_packed(tmp_path)
    with pytest.warns(UserWarning, match="already has a `quantization_config`"):
        model = load(tmp_path, quantization_config=transformers.AwqConfig(bits=4))
    assert isinstance(model.config.quantization_config, transformers.AwqConfig)
    assert_same_output(model, dense)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_same_output(classifier.model, dense.model)


@pytest.mark.parametrize("family", ["starcoder2", "mixtral", "gpt_oss"])
def test_dequantize_gives_a_stock_model(tmp_path, family):
    if family == "starcoder2":
        dense, scales = (
            save_packed(tmp_path / "in", tiny_model(family)),
            torch.linspace(0.5, 2, 128),
        )
        tensors = read_tensors(tmp_path / "in") | {"model.layers.0.mlp.act.scales": scales}
        write_tensors(tmp_path / "in", tensors)
        dense.model.layers[0].mlp.c_proj.weight.data /= scales
    else:
        dense = save_packed_experts(tmp_path / "in", family)
    model = load(tmp_path / "in").dequantize()
    assert_same_output(model, dense)
    model.save_pretrained(tmp_path / "out")
    again = load(tmp_path / "out")
    assert not is_packed(again)
    assert_same_output(again, dense)


def test_float_models_are_as_before_and_damage_is_named(tmp_path):
    assert not hasattr(load(save_tiny(tmp_path / "float")), "hf_quantizer")
    save_packed(tmp_path / "awq")
    tensors = read_tensors(tmp_path / "awq")
    del tensors["model.layers.0.mlp.up_proj.qzeros"]
    write_tensors(tmp_path / "awq", tensors)
    with pytest.raises(ModelError, match=r"up_proj\.qzeros is missing"):
        load(tmp_path / "awq")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_on_a_gpu(tmp_path, dtype):
    dense = save_packed(tmp_path)
    model = load(tmp_path, dtype, device_map="auto")
    assert all(tensor.is_cuda for tensor in [*model.parameters(), *model.buffers()])
    assert model.dtype == dtype
    assert_same_output(model, dense, max(0.01, TOLERANCES[dtype]))
