"""Valid models with extreme numbers come out whole."""

import pytest
import torch
from runs import divergence, quantize, tensors_in
from tiny import save_tiny, tiny_model

pytestmark = pytest.mark.parametrize("effort", ["rtn", "awq", "standard"])


def tiny_rows(block):
    block.mlp.gate_proj.weight[:8] = 1e-10


def dead_channels(block):
    block.input_layernorm.weight[:40] = 0
    block.mlp.up_proj.weight[:32] = 0


def dead_layer(block):
    block.self_attn.v_proj.weight.zero_()
    block.mlp.down_proj.weight.zero_()


def dead_norm(block):
    block.post_attention_layernorm.weight.zero_()


def constant_weights(block):
    block.self_attn.q_proj.weight.fill_(0.05)
    block.mlp.down_proj.weight.abs_()


def loud_channel(block):
    block.post_attention_layernorm.weight[3] = 3e4
    block.mlp.gate_proj.weight[:, 3] /= 3e4
    block.mlp.up_proj.weight[:, 3] /= 3e4


@torch.no_grad()
def run(tmp_path, effort, change, dtype=torch.float32):
    model = tiny_model(dtype=dtype)
    change(model)
    report = quantize(save_tiny(tmp_path / "source", model=model), tmp_path / "out", effort=effort)
    stored = tensors_in(tmp_path / "out")
    assert all(tensor.isfinite().all() for tensor in stored.values())
    return report, stored, divergence(model.float(), tmp_path / "out")


@pytest.mark.parametrize(
    "change", [tiny_rows, dead_channels, dead_layer, dead_norm, constant_weights, loud_channel]
)
def test_odd_block(tmp_path, effort, change):
    report, _, kl = run(tmp_path, effort, lambda model: change(model.model.layers[0]))
    assert len(report["layers"]) == 14
    assert kl < (0.15 if (change, effort) == (loud_channel, "rtn") else 0.04)


def test_residual_channel_past_float16(tmp_path, effort):
    def change(model):
        model.model.layers[0].mlp.down_proj.weight[7] *= 1e5

    report, stored, kl = run(tmp_path, effort, change, torch.bfloat16)
    assert stored["model.layers.1.input_layernorm.weight"].dtype == torch.bfloat16
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert "serving in float16 will overflow" in report["warnings"][0]
    assert kl < (0.15 if effort == "rtn" else 0.1)


def test_weights_past_float16_stay_float(tmp_path, effort):
    def change(model):
        model.model.layers[1].self_attn.o_proj.weight[0, 0] = 3e6

    report, stored, _ = run(tmp_path, effort, change, torch.bfloat16)
    layer = "model.layers.1.self_attn.o_proj"
    assert "float16" in report["float_layers"][layer]
    assert stored[f"{layer}.weight"].abs().max() > 1e5
    assert any(layer in warning for warning in report["warnings"])


def test_one_short_row(tmp_path, effort):
    model = tiny_model()
    source = save_tiny(tmp_path / "source", model=model)
    quantize(source, tmp_path / "out", effort=effort, calib=[[5, 5, 5]])
    assert divergence(model, tmp_path / "out") < 0.08
