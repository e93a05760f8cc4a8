"""Results that must split over several GPUs."""

import pytest
import torch
import transformers
from runs import config_of, divergence, edit_tensors, quantize, tensors_in
from shipping import IDS, any_tiny, float_logits, update_json
from tiny import save_tiny
from tiny_falcon import save_falcon

from saliq.core.errors import ModelError, OutputError, SettingsError
from saliq.hf.config import AttentionHeads, kinds_of_heads
from saliq.quantization.opening import open_source
from saliq.quantization.plan.tensor_parallel import valid_degrees
from saliq.recipe.settings import Recipe
from saliq.source.widening import Growth

WIDE = {"hidden_size": 256, "intermediate_size": 384}


def plan_for(folder, **settings):
    return open_source(folder, Recipe(**settings), False)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its MLP is three groups of 128."""
    return save_tiny(tmp_path_factory.mktemp("wide"), **WIDE, initializer_range=0.04)


@pytest.mark.parametrize(
    ("size", "degrees"), [(128, [1]), (64, [1, 2]), (32, [1, 2, 4]), (-1, [1])]
)
def test_valid_degrees(wide, size, degrees):
    assert valid_degrees(*plan_for(wide, group_size=size)) == degrees


def test_key_value_heads_must_be_shared_or_copied(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 384, "num_attention_heads": 12}
    save_tiny(tmp_path, **sizes, num_key_value_heads=3, num_hidden_layers=1)
    assert valid_degrees(*plan_for(tmp_path, group_size=32)) == [1, 3, 6, 12]
    with pytest.raises(SettingsError, match=r"3 key-value heads.*allow 1, 3, 6, 12"):
        plan_for(tmp_path, tensor_parallel=4)
    notes = plan_for(tmp_path, tensor_parallel=3)[1].notes
    assert "vLLM cannot split this vocabulary of 264 over 3 GPUs." in notes


def test_a_float_layer_is_split_too(tmp_path):
    save_tiny(tmp_path, intermediate_size=72, num_hidden_layers=1)
    skipping = {"group_size": 32, "skip": "down_proj"}
    assert valid_degrees(*plan_for(tmp_path, **skipping)) == [1]  # 36 outputs fill no words.
    assert 2 in valid_degrees(*plan_for(tmp_path, **skipping, tensor_parallel=2))


def test_heads_that_differ_from_block_to_block():
    config = transformers.LlamaConfig(num_hidden_layers=2, per_layer_config={1: {"head_dim": 64}})
    assert kinds_of_heads(config) == [AttentionHeads(32, 32, 64), AttentionHeads(32, 32, 128)]


def test_families_that_name_things_otherwise(tmp_path):
    falcon, gpt2 = save_falcon(tmp_path / "falcon"), save_tiny(tmp_path / "gpt2", "gpt2")
    for folder in (falcon, gpt2):
        assert valid_degrees(*plan_for(folder, group_size=32)) == [1, 2]


def test_degrees_are_shown_first_and_padding_is_offered(wide, tmp_path, capsys):
    quantize(wide, tmp_path, group_size=128, effort="rtn", progress=True)
    shown = " ".join(capsys.readouterr().err.split())
    assert "Valid tensor-parallel degrees: 1. For 2, 4: --tensor-parallel" in shown
    assert "pads the MLP" in shown
    assert config_of(tmp_path)["intermediate_size"] == 384


@pytest.mark.parametrize(("degree", "size"), [(1, 128), (2, 64), (4, 32)])
def test_a_group_size_is_preferred_to_padding(wide, degree, size):
    source, plan = plan_for(wide, tensor_parallel=degree)
    assert (plan.scheme.group_size, source.config.intermediate_size) == (size, 384)


def test_the_smallest_padded_result_is_chosen(tmp_path):
    save_tiny(tmp_path, hidden_size=256, intermediate_size=264, num_hidden_layers=1)
    source, plan = plan_for(tmp_path, tensor_parallel=2)
    assert (plan.scheme.group_size, source.config.intermediate_size) == (32, 320)


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["awq", "standard"])
def test_a_padded_result_splits_and_is_as_good(wide, tmp_path, effort):
    plain, padded = tmp_path / "plain", tmp_path / "padded"
    quantize(wide, plain, group_size=128, effort=effort)
    quantize(wide, padded, group_size=128, effort=effort, tensor_parallel=2)
    assert config_of(padded)["intermediate_size"] == 512
    tensors = tensors_in(padded)
    assert tensors["model.layers.1.mlp.down_proj.scales"].shape == (4, 256)
    assert tensors["model.layers.1.mlp.gate_proj.scales"].shape == (2, 512)
    model = transformers.AutoModelForCausalLM.from_pretrained(wide)
    assert divergence(model, padded) < 1.15 * divergence(model, plain)
    with pytest.raises(OutputError, match="--tensor-parallel was 2"):
        quantize(wide, padded, group_size=128, effort=effort)


NARROW = {"intermediate_size": 96}
EXPERTS = {"moe_intermediate_size": 128}
PADDED = {
    "biases": ("llama", NARROW | {"mlp_bias": True}, {"intermediate_size": 128}),
    "fused gate and up": ("phi3", NARROW, {"intermediate_size": 128}),
    "post-norms": ("gemma2", NARROW | {"head_dim": 16}, {"intermediate_size": 128}),
    "Conv1D": ("gpt2", {"n_inner": 96}, {"n_inner": 128}),
    "no gate": ("opt", {"ffn_dim": 96, "word_embed_proj_dim": 64}, {"ffn_dim": 128}),
    "experts": ("mixtral", NARROW, {"intermediate_size": 128}),
    "fused experts": ("qwen3_moe", {}, EXPERTS),
    "alternating experts": ("gpt_oss", NARROW, {"intermediate_size": 128}),
    "a shared expert": ("qwen2_moe", {}, EXPERTS | {"shared_expert_intermediate_size": 192}),
    "a dense block and two shared experts": (
        "glm4_moe",
        {"intermediate_size": 160, "moe_intermediate_size": 48, "n_shared_experts": 2}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2},
        {"intermediate_size": 192, "moe_intermediate_size": 64},
    ),
}


@pytest.mark.parametrize("kind", PADDED)
def test_padding_leaves_float_logits_unchanged(tmp_path, kind):
    family, sizes, raised = PADDED[kind]
    model = any_tiny(family, **sizes)
    model.save_pretrained(tmp_path, save_original_format=kind != "fused experts")
    source, plan = plan_for(tmp_path, tensor_parallel=2)
    assert {k: v for k, v in source.stored_config.items() if v != config_of(tmp_path)[k]} == raised
    assert 2 in valid_degrees(source, plan)
    torch.testing.assert_close(float_logits(source), model(IDS).logits, rtol=1e-5, atol=1e-5)


def test_padded_experts_are_quantized_and_run(tmp_path):
    model, out = any_tiny("qwen2_moe"), tmp_path / "out"
    source = save_tiny(tmp_path / "source", model=model)
    quantize(source, tmp_path / "rtn", effort="rtn")
    quantize(source, out, tensor_parallel=2)
    assert tensors_in(out)["model.layers.0.mlp.experts.3.down_proj.weight_scale"].shape == (64, 4)
    assert divergence(model, out) < divergence(model, tmp_path / "rtn")


def test_a_vision_tower_of_the_same_width_is_left_alone(tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1} | NARROW
    config = transformers.LlavaConfig(
        text_config=sizes | {"model_type": "llama", "vocab_size": 264},
        vision_config=sizes | {"model_type": "clip_vision_model", "image_size": 32},
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    source, _ = plan_for(tmp_path, tensor_parallel=2)
    assert source.stored_config["text_config"]["intermediate_size"] == 128
    assert source.stored_config["vision_config"]["intermediate_size"] == 96
    torch.testing.assert_close(float_logits(source), model(IDS).logits, rtol=1e-5, atol=1e-5)


def test_one_gpu_pads_a_width_that_the_group_size_does_not_divide(tmp_path):
    save_tiny(tmp_path, hidden_size=128, intermediate_size=1440, num_hidden_layers=1)
    source, _ = plan_for(tmp_path, tensor_parallel=1, group_size=128)
    assert source.config.intermediate_size == 1536


def test_a_block_that_transformers_does_not_load_is_padded_too(tmp_path):
    save_tiny(tmp_path, **NARROW, num_hidden_layers=3)
    update_json(tmp_path / "config.json", num_hidden_layers=2)
    source, _ = plan_for(tmp_path, tensor_parallel=2)
    assert source.checkpoint.tensors["model.layers.2.mlp.down_proj.weight"].shape == (64, 128)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel": 3}, "cannot share the model's 4 attention heads"),
        (
            {"tensor_parallel": 4, "group_size": 128},
            r"256 inputs of .*o_proj.*--group-size 32 works",
        ),
        ({"tensor_parallel": 2, "group_size": -1}, "cannot work with --group-size -1"),
        ({"tensor_parallel": 2, "group_size": 0}, "Group size 0"),
    ],
)
def test_refusals(wide, settings, message):
    with pytest.raises(SettingsError, match=message):
        plan_for(wide, **settings)


def test_an_mlp_with_a_norm_inside_cannot_be_padded(tmp_path):
    save_tiny(tmp_path, "bitnet", **NARROW)
    with pytest.raises(SettingsError, match=r"down_proj .* cannot be padded.*No standard group"):
        plan_for(tmp_path, tensor_parallel=2)


def test_the_proof_notices_wrong_padding(tmp_path, monkeypatch):
    save_tiny(tmp_path, **NARROW, initializer_range=0.002)  # The MLP then adds next to nothing.
    right = Growth.apply
    monkeypatch.setattr(
        Growth, "apply", lambda growth, tensor, shape: right(growth, tensor, shape).roll(1, 0)
    )
    with pytest.raises(SettingsError, match="cannot be padded"):
        plan_for(tmp_path, tensor_parallel=2)


def test_damaged_weights_are_not_blamed_on_padding(tmp_path):
    key = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(save_tiny(tmp_path, **NARROW), lambda tensors: tensors[key].fill_(torch.nan))
    with pytest.raises(ModelError, match=f"{key} holds NaN"):
        plan_for(tmp_path, tensor_parallel=2)
