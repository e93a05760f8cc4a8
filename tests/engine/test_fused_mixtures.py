"""A mixture's fast path is held to every trial, and a near-tie in a router changes no verdict."""

import pytest
import torch
from runs import quantize
from tiny import save_tiny, tiny_model

import saliq
from saliq.engine.generation import speed_up
from saliq.engine.runners.fused import fast_path, obstacle_to_speed
from saliq.kernels import fused_ops
from saliq.kernels.fused_ops.cpu import NativeOps

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
QWEN = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "qwen3_moe": QWEN,
    "gpt_oss": {"sliding_window": 8, "head_dim": 16, "num_local_experts": 8},
    "phimoe": {"num_local_experts": 8},  # Its router takes maxima, not the top k.
    "glm4_moe": {  # Its router chooses groups of experts first.
        **{"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2},
        **{"moe_intermediate_size": 64, "first_k_dense_replace": 0, "head_dim": 16},
    },
    "lfm2_moe": QWEN | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 0},
}


def spoil(monkeypatch, model, step, change):
    """`change` is given a kernel's result, and its arguments."""
    kind = type(fused_ops.fused_ops_for(model.device, model.dtype))
    usual = getattr(kind, step)
    monkeypatch.setattr(kind, step, lambda ops, *args: change(usual(ops, *args), *args))


def with_tied_routers(model):
    """Each expert has a double, whose score differs by less than a rounding."""
    for layer in model.model.layers:
        weight = layer.mlp.gate.weight.data
        noise = torch.randn_like(weight[::2]) * torch.finfo(weight.dtype).eps
        weight[1::2] = weight[::2] * (1 + noise)
        layer.mlp.experts.down_proj.data *= 8
    return model


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_sound_mixtures_take_the_fast_path(device, family, dtype):
    model = tiny_model(family, dtype=dtype, **FAMILIES[family]).to(device)
    assert obstacle_to_speed(model) is None


@pytest.mark.parametrize("dtype", DTYPES)
def test_near_ties_cost_no_fast_path(device, dtype):
    options = QWEN | {"num_experts_per_tok": 1, "norm_topk_prob": True, "num_hidden_layers": 4}
    model = with_tied_routers(tiny_model("qwen3_moe", dtype=dtype, **options)).to(device)
    assert obstacle_to_speed(model) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("wrong_column", [3, 4, 5, 6])
def test_a_kernel_that_is_wrong_for_one_token_is_not_used(device, monkeypatch, wrong_column, dtype):
    def change(attended, _qkv, _rotation, _heads, rows):
        is_wrong = rows.table[1] == wrong_column
        return torch.where(is_wrong[:, None], -attended, attended)

    model = tiny_model("qwen3_moe", dtype=dtype, **QWEN).to(device)
    spoil(monkeypatch, model, "attend", change)
    assert "than its own forward pass" in obstacle_to_speed(model)


def test_imposed_routes_hide_no_wrong_router(device, monkeypatch):
    """Reversed scores give the right shares to the wrong experts."""
    model = tiny_model("hunyuan_v1_moe", num_experts=8, moe_topk=2, head_dim=16).to(device)
    spoil(monkeypatch, model, "multiply", lambda y, *_: y.flip(-1) if y.shape[-1] == 8 else y)
    assert "scored the experts" in obstacle_to_speed(model)


@pytest.mark.parametrize("dtype", DTYPES)
def test_packed_experts_are_routed_freely_after_the_trial(tmp_path, device, dtype):
    quantize(save_tiny(tmp_path / "float", "qwen3_moe", **QWEN), tmp_path / "out", effort="rtn")
    model = saliq.load(tmp_path / "out", dtype, device)
    speed_up(model)
    assert fast_path(model).has_graphs == (device == "cuda")
    ids = torch.tensor([[9, 8, 7, 6, 5]], device=device)
    options = {"max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    with saliq.kernels.exact():
        found = model.generate(ids, suppress_tokens=[0], **options)
        expected = model(found.sequences).logits[0, 4:-1].float()
    errors = (torch.cat(found.logits) - expected).norm(dim=1) / expected.norm(dim=1)
    # Here a near-tie may tip, in 16 bits.
    assert errors.max() < 1e-4 if dtype == torch.float32 else errors.median() < 0.03


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("family", "options", "fused"),
    [
        ("qwen3_moe", QWEN | {"norm_topk_prob": True}, {"FusedRouter", "FusedExperts"}),
        ("mixtral", {"num_local_experts": 4}, {"FusedRouter", "FusedExperts"}),
        ("glm4_moe", FAMILIES["glm4_moe"], {"FusedExperts"}),
        ("gpt_oss", FAMILIES["gpt_oss"], set()),  # Its experts clamp, and have biases.
    ],
)
def test_a_gpu_fuses_routers_and_experts(tmp_path, monkeypatch, family, options, fused):
    """Without one, Triton's interpreter runs the kernels of the mixture."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        kernels = pytest.importorskip("saliq.kernels.fused_ops.gpu_experts")
        mixture = kernels.TritonMixtureOps({"overlaps": False})
        monkeypatch.setattr(NativeOps, "mixture", mixture)
    source = save_tiny(tmp_path / "float", family, **options, num_hidden_layers=1)
    quantize(source, tmp_path / "out", effort="rtn")
    model = saliq.load(tmp_path / "out", torch.float32, device)
    assert set(fast_path(model).fused) & {"FusedRouter", "FusedExperts"} == fused
    ids = torch.tensor([[9, 8, 7, 6, 5]], device=device)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with saliq.kernels.exact():
        found = model.generate(ids, suppress_tokens=[0], **options)
        expected = model(found.sequences).logits[0, 4:-1]
    torch.testing.assert_close(torch.cat(found.logits), expected, atol=3e-4, rtol=0)
