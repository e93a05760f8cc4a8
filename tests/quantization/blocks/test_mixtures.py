"""Mixtures of experts."""

import re

import pytest
import torch
from runs import (
    ROWS,
    config_of,
    dequantized,
    divergence,
    edit_tensors,
    quantize,
    tensors_in,
    weight_bytes,
)
from tiny import save_tiny, tiny_model, tiny_tokenizer

import saliq
from saliq.hf.experts import Experts, Routing
from saliq.quantization import progress
from saliq.quantization.blocks import experts, forward
from saliq.quantization.memory import chunking
from saliq.schemes.integer import IntegerScheme
from saliq.solver import grid

QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SIZES = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": QWEN,
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
}


def mixture(family, **sizes):
    return tiny_model(family, **SIZES[family] | sizes)


@pytest.mark.parametrize(
    "family",
    [
        "qwen2_moe",
        "gpt_oss",
        *(pytest.param(family, marks=pytest.mark.slow) for family in ("mixtral", "qwen3_moe")),
    ],
)
@pytest.mark.slow
def test_experts_beat_plain_rounding(tmp_path, family):
    model = mixture(family)
    source = save_tiny(tmp_path / "source", model=model)
    for effort in ("rtn", "standard"):
        report = quantize(source, tmp_path / effort, effort=effort)
    stacks = [layer for layer in report["layers"] if "expert_tokens" in layer]
    assert len(stacks) == 4
    assert all(layer["error"] < 0.7 * layer["rtn_error"] for layer in stacks)
    assert divergence(model, tmp_path / "standard") < divergence(model, tmp_path / "rtn")


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("mixtral", "block_sparse_moe.experts.7.w3"),
        ("qwen3_moe", "mlp.experts.7.up_proj"),
    ],
)
@pytest.mark.slow
def test_fused_and_per_expert_sources_give_the_same_result(tmp_path, family, key):
    model = mixture(family)
    per_expert = save_tiny(tmp_path / "per-expert", model=model)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    tiny_tokenizer().save_pretrained(tmp_path / "fused")
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors_in(tmp_path / "fused")
    quantize(per_expert, tmp_path / "a")
    quantize(tmp_path / "fused", tmp_path / "b")
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b")
    assert f"model.layers.1.{key}.weight_packed" in tensors_in(tmp_path / "a")


@pytest.mark.parametrize("effort", ["awq", "standard"])
def test_experts_that_no_token_chose(tmp_path, out, effort):
    model = mixture("qwen3_moe", num_experts=16, num_experts_per_tok=1)
    source = save_tiny(tmp_path / "source", model=model)
    report = quantize(source, out, calib=[ROWS[0][:8]], effort=effort, format="awq")
    counts = next(layer["expert_tokens"] for layer in report["layers"] if "expert_tokens" in layer)
    assert (len(counts), sum(counts)) == (16, 8)
    idle = f"model.layers.0.mlp.experts.{counts.index(0)}.gate_proj"
    scale = tensors_in(source)["model.layers.0.post_attention_layernorm.weight"]
    scale = scale / tensors_in(out)["model.layers.0.post_attention_layernorm.weight"]
    weight = tensors_in(source)[f"{idle}.weight"]
    assert (dequantized(tensors_in(out), idle) / scale - weight).norm() < 0.25 * weight.norm()
    assert sum(key.endswith("qweight") and "experts" in key for key in tensors_in(out)) == 96


def test_an_idle_expert_is_not_calibrated_on_first_tokens_alone():
    choices = torch.zeros(512 * 16, 1, dtype=torch.long)
    routed = experts.RoutedInputs(choices, torch.ones(choices.shape), torch.ones(len(choices), 8))
    _, idle = experts._samples(routed, Routing.of(choices, 2))
    assert len(idle.rows.unique()) == 512 and (idle.rows % 16).all()


def test_routers_stay_float_and_are_declared(tmp_path, out):
    source = save_tiny(tmp_path / "source", model=mixture("qwen2_moe"))
    quantize(source, out, format="awq")
    before, after = tensors_in(source), tensors_in(out)
    declared = config_of(out)["quantization_config"]["modules_to_not_convert"]
    norm = "model.layers.0.post_attention_layernorm.weight"
    assert not torch.equal(before[norm], after[norm])
    for router in ("model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"):
        assert router in declared
        weight = f"{router}.weight"
        torch.testing.assert_close(after[weight] * after[norm], before[weight] * before[norm])
    assert "model.layers.0.mlp.shared_expert.gate_proj.qweight" in after
    assert "model.layers.0.mlp.experts.0.gate_proj.qweight" in after


@pytest.mark.parametrize("share", [0.0, 1e-9])
def test_experts_that_hardly_count_keep_their_size(tmp_path, out, share):
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = tiny_model("glm4_moe", routed_scaling_factor=share, head_dim=16, **sizes)
    quantize(source := save_tiny(tmp_path / "source", model=model), out, format="awq")
    expert = "model.layers.1.mlp.experts.0.down_proj"
    before, after = tensors_in(source)[f"{expert}.weight"], dequantized(tensors_in(out), expert)
    assert 0.5 < after.norm() / before.norm() < 2


def test_experts_make_up_for_the_drift_of_the_stream(tmp_path, out, monkeypatch):
    source = save_tiny(tmp_path / "source", model=mixture("qwen3_moe"))
    options = {"calib": None, "samples": 32, "bits": 3}
    made_up = quantize(source, out, **options)["held_out"]["kl"]
    monkeypatch.setattr(experts, "_LEAST_SQUARED_SHARES", 1e30)
    assert made_up < quantize(source, tmp_path / "without", **options)["held_out"]["kl"]


def test_router_that_is_a_linear_stays_float(tmp_path, out):
    source = save_tiny(tmp_path / "source", "phimoe", num_local_experts=8)
    assert "routes" in quantize(source, out)["float_layers"]["model.layers.0.mlp.router"]


def test_skipped_experts_are_stored_as_they_were(tmp_path, out):
    model = mixture("mixtral")
    source = save_tiny(tmp_path / "source", model=model)
    quantize(source, out, skip="layers.0.mlp.experts", format="awq")
    before, after = tensors_in(source), tensors_in(out)
    kept = [key for key in before if "layers.0.block_sparse_moe.experts" in key]
    assert len(kept) == 24
    assert all(torch.equal(before[key], after[key]) for key in kept)
    declared = config_of(out)["quantization_config"]["modules_to_not_convert"]
    assert "model.layers.0.block_sparse_moe.experts" in declared
    assert divergence(model, out) < 0.03


@pytest.mark.parametrize(
    "rename",
    [
        lambda key: key.replace(".experts.", ".specialists."),
        lambda key: key.replace(".experts.3.", ".experts.8."),
        lambda key: key.replace(".experts.3.w1", ".spare"),
        lambda key: re.sub(r"\.experts\.7\.", ".spare.", key),
    ],
)
def test_misplaced_experts_are_refused(tmp_path, out, rename):
    source = save_tiny(tmp_path / "source", model=mixture("mixtral"))
    edit_tensors(source, lambda t: t.update({rename(key): t.pop(key) for key in list(t)}))
    with pytest.raises(saliq.ModelError, match=r"experts.*missing"):
        quantize(source, out)


@pytest.mark.slow
def test_experts_are_solved_in_chunks_with_progress(tmp_path, out, monkeypatch, capsys):
    model = mixture("qwen3_moe", num_experts=32, num_hidden_layers=1)
    source = save_tiny(tmp_path / "source", model=model)
    together = quantize(source, tmp_path / "together")
    sizes, real = [], experts.solve
    monkeypatch.setattr(experts, "solve", lambda w, *rest: sizes.append(len(w)) or real(w, *rest))
    monkeypatch.setattr(chunking, "_MOST_EXPERTS", 12)
    monkeypatch.setattr(progress, "_SECONDS_OF_SILENCE", 0)
    chunked = quantize(source, out, progress=True)
    assert sizes == [12, 12, 12, 12, 8, 8]
    assert "experts 24/32" in capsys.readouterr().err
    for first, second in zip(together["layers"], chunked["layers"], strict=True):
        assert first["error"] == pytest.approx(second["error"], rel=0.03)


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="needs PyTorch 2.10")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_a_grouped_product_is_each_experts_own(monkeypatch, family, device):
    layout = Experts.of(mixture(family).to(device).model.layers[0].mlp.experts)
    for name, bias in layout.module.named_parameters():
        if name.endswith("bias"):
            bias.normal_(0, 0.1)
    floats = {s: layout.oriented(getattr(layout.module, s)).mT for s in layout.stacks}
    scheme, packed = IntegerScheme(8, 32), {}
    for stack, weight in floats.items():
        own = weight.contiguous()
        rounded = grid.round_to_nearest(own, grid.full_range(own, scheme), scheme)
        packed[stack] = forward.SolvedLinear(rounded, torch.ones_like(own[..., 0]))
    unpacked = {stack: own.unscaled(torch.bfloat16) for stack, own in packed.items()}
    choices = torch.tensor([1, 2, 3, 6])[torch.rand(50, 4).argsort()[:, :2]]  # Some are idle.
    given = [t.to(device) for t in (torch.randn(50, layout.hidden), choices, torch.rand(50, 2))]

    def outputs(stacks, is_grouped):
        monkeypatch.setattr(forward, "has_grouped_product", lambda _: is_grouped)
        return forward.ExpertsProjection(layout, stacks, torch.bfloat16)(*given)

    for stacks in (floats, {s: w.bfloat16() for s, w in floats.items()}, unpacked):
        expected = outputs(stacks, False)
        assert (outputs(stacks, True) - expected).norm() < 0.01 * expected.norm()
    assert torch.equal(outputs(packed, True), outputs(unpacked, True))
