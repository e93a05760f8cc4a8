"""Running and converting what other tools publish."""

import json
from functools import partial

import pytest
import torch
from conversion.published import save_gptq, save_modelopt, save_pack_quantized
from conversion.samples import edit_tensors
from runs import config_of, tensors_in
from runtime.checkpoints import IDS, assert_same_output, edit_json

import saliq
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe

DOWN = "model.layers.0.mlp.down_proj"
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False}
AS_GPTQ = AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}
EXTRA = {r".*\.mlp\..*": {"group_size": 64}, "lm_head": {"bits": 16, "data_type": "float"}}
# How to write each, and the format that it is converted to.
CASES = {
    "act-order": (partial(save_gptq, is_reordered=True), "gptq"),
    "act-order, v2": (partial(save_gptq, is_reordered=True, offset=0), "gptq"),
    "actorder": (partial(save_pack_quantized, is_reordered=True), "gptq"),
    "gptq, two sizes": (partial(save_gptq, mlp_size=64), "compressed-tensors"),
    "two sizes": (partial(save_pack_quantized, mlp_size=64), "compressed-tensors"),
    "auto-round": (partial(save_gptq, entry=AS_GPTQ), "awq"),
    "auto-round, own packing, two sizes": (
        partial(
            save_gptq,
            mlp_size=64,
            offset=0,
            entry=AUTO_ROUND | {"packing_format": "auto_round", "extra_config": EXTRA},
        ),
        "compressed-tensors",
    ),
    "modelopt": (partial(save_modelopt, algorithm="W4A16_NVFP4"), "compressed-tensors"),
}


def loaded(folder):
    return saliq.load(folder, torch.float32)


@pytest.mark.parametrize("case", CASES)
def test_they_run_and_survive_converting_and_saving(tmp_path, case):
    save, format = CASES[case]
    dense = save(tmp_path / "theirs")
    model = loaded(tmp_path / "theirs")
    assert_same_output(model, dense)
    assert saliq.convert(tmp_path / "theirs", tmp_path / "ours")["format"] == format
    model.save_pretrained(tmp_path / "saved")
    for name in ("ours", "saved"):
        assert_same_output(loaded(tmp_path / name), dense)


def test_reordered_layers_generate_the_dense_models_tokens(tmp_path):
    dense, model = save_gptq(tmp_path, is_reordered=True), loaded(tmp_path)
    options = {"max_new_tokens": 6, "do_sample": False}
    tokens = model.generate(IDS[:1].to(model.device), **options)
    assert tokens.tolist() == dense.generate(IDS[:1], **options).tolist()


def test_act_order_is_kept_and_declared(tmp_path):
    save_gptq(tmp_path / "a", is_reordered=True)
    saliq.convert(tmp_path / "a", tmp_path / "b")
    assert config_of(tmp_path / "b")["quantization_config"]["desc_act"]
    torch.testing.assert_close(tensors_in(tmp_path / "b"), tensors_in(tmp_path / "a"))
    found = inspect(tmp_path / "b", Recipe(), False)
    assert found["reordered"] and not found["engines"]["vllm"]["loads"]


@pytest.mark.parametrize("index", [torch.arange(128) % 3, torch.arange(128) // 32 - 1])
def test_an_index_must_fill_every_group(tmp_path, index):
    save_gptq(tmp_path, is_reordered=True)
    edit_tensors(tmp_path, {f"{DOWN}.g_idx": index.int()})
    with pytest.raises(saliq.ModelError, match=f"{DOWN} .* group index"):
        loaded(tmp_path)


def test_two_group_sizes_fit_gptq_but_not_awq(tmp_path):
    dense = save_pack_quantized(tmp_path / "a", mlp_size=64)
    with pytest.raises(saliq.SettingsError, match="one group size"):
        saliq.convert(tmp_path / "a", tmp_path / "b", "awq")
    saliq.convert(tmp_path / "a", tmp_path / "b", "gptq")
    assert_same_output(loaded(tmp_path / "b"), dense)
    assert not inspect(tmp_path / "b", Recipe(), False)["engines"]["transformers"]["loads"]


def test_modelopts_scales_multiply_and_its_entry_may_be_a_file(tmp_path):
    save_modelopt(source := tmp_path / "a", "NVFP4")
    edit_json(source / "config.json", quantization_config=None)
    (source / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4"}})
    )
    found = inspect(source, Recipe(), False)
    assert found["schemes"] == {"nvfp4": 14} and not found["engines"]["transformers"]["loads"]
    saliq.convert(source, tmp_path / "b")
    assert tensors_in(tmp_path / "b")[f"{DOWN}.input_global_scale"].tolist() == [50.0]
    assert not (tmp_path / "b/hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (AS_GPTQ | {"packing_format": "auto_round:mlx"}, "packing 'auto_round:mlx'"),
        (AS_GPTQ | {"extra_config": {"up_proj": {"data_type": "mx_fp"}}}, "type 'mx_fp'"),
        (AS_GPTQ | {"act_bits": 8}, "quantized activations"),
        (AS_GPTQ | {"bits": "four"}, "bit width 'four'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, entry, message):
    save_gptq(tmp_path, entry=entry)
    with pytest.raises(saliq.ModelError, match=message):
        loaded(tmp_path)
