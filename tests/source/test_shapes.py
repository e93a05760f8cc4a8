"""Sizes that do not pack neatly."""

import pytest
import torch
import transformers
from runs import config_of, quantize, tensors_in
from tiny import save_tiny

import saliq
from census.checks import quantize_and_check
from census.configs import tiny_config
from census.specimens import build
from saliq.hf.skeleton import build_skeleton


def declared(folder):
    entry = config_of(folder)["quantization_config"]
    return entry["modules_to_not_convert" if entry["quant_method"] == "awq" else "ignore"]


def checked(model, folder, **options):
    model.save_pretrained(folder / "source")
    return quantize_and_check(model, folder / "source", folder / "out", **options).report


@pytest.mark.parametrize(("asked", "chosen"), [(None, 32), (-1, -1)])
def test_an_mlp_of_1440(tmp_path, asked, chosen):
    config = tiny_config("llama", intermediate_size=1440, num_hidden_layers=1)
    report = checked(build(transformers.AutoModelForCausalLM, config), tmp_path, group_size=asked)
    assert (report["recipe"]["group_size"], len(report["layers"])) == (chosen, 7)


@pytest.mark.parametrize(
    ("sizes", "advice"),
    [
        ({"hidden_size": 128, "intermediate_size": 1440}, "1440 inputs.*--group-size 32 fits"),
        # SmolLM2-135M's width.
        ({"hidden_size": 576, "num_hidden_layers": 1}, "576 inputs.*--group-size 64 fits"),
    ],
)
def test_groups_of_128_that_do_not_fit_get_the_nearest_that_does(tmp_path, sizes, advice):
    with pytest.raises(saliq.SettingsError, match=advice):
        quantize(save_tiny(tmp_path / "source", **sizes), tmp_path / "out", group_size=128)
    assert not (tmp_path / "out").exists()


def test_a_linear_with_four_outputs_stays_float(tmp_path):
    config = tiny_config("qwen3_next", linear_num_value_heads=2)
    report = checked(build(transformers.AutoModelForCausalLM, config), tmp_path)
    name = "model.layers.0.linear_attn.in_proj_ba"
    assert "4 outputs" in report["float_layers"][name]
    assert name in declared(tmp_path / "out")
    assert tensors_in(tmp_path / "out")[f"{name}.weight"].shape == (4, 64)


def test_a_skeleton_fills_no_stack_of_experts(monkeypatch):
    """Llama 4 would fill its own with zeros."""
    config = tiny_config("llama4_text", intermediate_size=1 << 12, num_local_experts=1 << 9)
    zeros, made = torch.zeros, []

    def remember(*args, **kwargs):
        made.append(zeros(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(torch, "zeros", remember)
    build_skeleton(config, False)
    assert {tensor.is_meta for tensor in made if tensor.ndim == 3} == {True}


def test_a_tower_of_width_72_stays_float(tmp_path):
    config = tiny_config("llava", vision_config={"hidden_size": 72})
    report = checked(build(transformers.AutoModelForImageTextToText, config), tmp_path)
    before, after = (tensors_in(tmp_path / name) for name in ("source", "out"))
    linears = [key for key in before if "vision_tower" in key and key.endswith("proj.weight")]
    assert linears and report["recipe"]["group_size"] == 64
    for key in linears:
        assert torch.equal(before[key], after[key])
        assert any(name in key for name in declared(tmp_path / "out"))
