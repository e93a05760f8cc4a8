"""Blocks that other tools get wrong. Each takes all the census's checks, the fold test included."""

import pytest
import torch
from tiny_falcon import tiny_falcon
from transformers import AutoModelForCausalLM

from census.checks import logits, quantize_and_check
from census.configs import tiny_config
from census.references import folded
from census.specimens import build, random_text
from saliq.hf.experts import is_experts
from saliq.source.model import Source
from saliq.source.tracing import trace_structure
from saliq.structure.probe import Probe

NORM = "input_layernorm"
ATTENTION = {"q_proj": NORM, "k_proj": NORM, "v_proj": NORM, "o_proj": "v_proj"}
SANDWICH = ATTENTION | {"gate_proj": "pre_feedforward_layernorm", "down_proj": "up_proj"}
LATENT = {"kv_a_proj_with_mqa": NORM, "q_b_proj": "q_a_layernorm", "o_proj": "kv_b_proj"}
FUSED_QKV = {"dense": "query_key_value"}

# What the linears of a type's last block are scaled through.
PRODUCERS = {
    # Norms that multiply by 1 + w, on both sides of each branch; sliding and full attention.
    "gemma2": SANDWICH,
    "gemma3_text": SANDWICH,
    # Norms that come after a branch feed the residual stream, and cannot take a scale.
    "olmo2": {"q_proj": None, "o_proj": "v_proj", "up_proj": None, "down_proj": "up_proj"},
    # Attention and MLP in parallel, after one norm.
    "cohere": ATTENTION | {"up_proj": NORM},
    # Interleaved qkv.
    "gpt_neox": FUSED_QKV | {"query_key_value": NORM},
    # Fused qkv, and fused gate and up.
    "phi3": {"qkv_proj": NORM, "o_proj": "qkv_proj", "down_proj": "gate_up_proj"},
    "deepseek_v3": LATENT | {"kv_b_proj": "kv_a_layernorm"},
    # A state-space layer.
    "mamba2": {"in_proj": "norm", "out_proj": "norm"},
    # Conv1D.
    "gpt2": {"c_attn": "ln_1", "attn.c_proj": "c_attn", "c_fc": "ln_2", "mlp.c_proj": None},
}


def specimen(model_type, **changes):
    return build(AutoModelForCausalLM, tiny_config(model_type, **changes))


def checked(model, folder, **options):
    model.save_pretrained(folder / "source")
    return quantize_and_check(model, folder / "source", folder / "out", **options)


def producers(result, expected, block=1):
    """For each linear that `expected` names by its ending, the last part of its producer's name."""
    return {
        ending: layer["scaled_through"] and layer["scaled_through"].rpartition(".")[2]
        for layer in result.report["layers"]
        for ending in expected
        if f".{block}." in layer["name"] and layer["name"].endswith(f".{ending}")
    }


@pytest.mark.parametrize("model_type", PRODUCERS)
def test_scales_go_where_they_can(tmp_path, model_type):
    model, expected = specimen(model_type), PRODUCERS[model_type]
    last = model.config.num_hidden_layers - 1
    assert producers(checked(model, tmp_path), expected, last) == expected


@pytest.mark.parametrize(
    ("form", "attention", "mlp"), [("7b", NORM, NORM), ("40b", "ln_attn", "ln_mlp")]
)
def test_falcon(tmp_path, form, attention, mlp):
    expected = FUSED_QKV | {"query_key_value": attention, "dense_h_to_4h": mlp}
    result = checked(tiny_falcon(form).requires_grad_(False), tmp_path)
    assert producers(result, expected) == expected


@pytest.mark.parametrize("effort", ["awq", "standard"])
def test_wide_ranging_query_and_key_norms_are_no_worse_than_plain_rounding(tmp_path, effort):
    model = specimen("gemma3_text")
    for name, parameter in model.named_parameters():
        if name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.copy_(torch.logspace(-1.5, 0.8, len(parameter)) - 1)
    result = checked(model, tmp_path, effort=effort)
    assert result.kl < result.rounding_kl


def test_a_loud_value_channel_is_scaled_in_every_head_that_shares_it(tmp_path):
    model = specimen("llama", num_key_value_heads=2)
    model.model.layers[1].self_attn.v_proj.weight[3] *= 30
    result = checked(model, tmp_path, effort="awq")
    twin = folded(model, result.reloaded, result.report, tmp_path / "out")
    before, after = (m.model.layers[1].self_attn.o_proj.weight[0] for m in (model, twin))
    scale = (after / before).view(2, 2, 16)
    torch.testing.assert_close(scale[:, 0], scale[:, 1])
    assert scale[0, 0, 3] > 2 * scale.median()


def test_a_hybrid_has_its_groups_found_block_by_block(tmp_path):
    kinds = ["linear_attention"] * 3 + ["full_attention"]
    result = checked(specimen("qwen3_next", num_hidden_layers=4, layer_types=kinds), tmp_path)
    linear = {"in_proj_qkvz": NORM, "gate_up_proj": "post_attention_layernorm"}
    assert producers(result, linear | ATTENTION, block=2) == linear
    assert producers(result, ATTENTION, block=3) == ATTENTION


def test_shared_keys_and_values_follow_a_probe_to_its_device(tmp_path):
    """A run that resumes on a GPU may probe a block before the one that it borrows them from."""
    specimen("gemma3n_text").save_pretrained(tmp_path)
    entry = trace_structure(Source(tmp_path, False), []).entries[-1]
    moved = Probe(entry, [], None, {}).on(torch.device("meta")).entry
    for given, is_meta in ((entry, False), (moved, True)):
        shared = given.kwargs["shared_kv_states"].values()
        assert {tensor.is_meta for pair in shared for tensor in pair} == {is_meta}


def choices(model):
    seen = []
    for module in filter(is_experts, model.modules()):
        module.register_forward_pre_hook(lambda _, given: seen.append(given[1].sort().values))
    logits(model, random_text(8, seed=3))
    return torch.cat(seen)


def test_folding_leaves_the_routing_unchanged_after_a_dense_first_block(tmp_path):
    model = specimen("deepseek_v3", first_k_dense_replace=1)
    result = checked(model, tmp_path)
    expected = dict.fromkeys(("mlp.up_proj", "experts.gate_up_proj"), "post_attention_layernorm")
    assert [[*producers(result, expected, b)] for b in (0, 1)] == [[name] for name in expected]
    twin = folded(model, result.reloaded, result.report, tmp_path / "out")
    routers = (m.model.layers[1].mlp.gate.weight for m in (model, twin))
    assert not torch.equal(*routers)
    assert torch.equal(choices(twin), choices(model))
