"""Float weights, rounded inputs and others' files, in the real engines."""

from typing import get_args

import pytest
import torch
from consumers.families import save_family
from consumers.judging import IDS, TOLERANCE, distances, expected_logprobs, outcome, verdict
from conversion.published import save_gptq
from runs import quantize

import saliq
from saliq.schemes import SchemeName

pytestmark = pytest.mark.consumers

NAMES = get_args(SchemeName)


def result(folder, family, scheme, dtype=torch.bfloat16, sizes=None, **options):
    source = save_family(folder / "source", family, dtype, num_key_value_heads=4, **sizes or {})
    quantize(source, folder / "out", scheme=scheme, group_size=None, **options)
    return folder / "out"


def distance(seen, folder):
    assert not seen.get("error") and not seen.get("missing"), seen
    return float(distances(seen["logprobs"], expected_logprobs(folder)).square().mean().sqrt())


def with_float_inputs(folder):
    saliq.convert(folder, folder.with_name("dense"), "dense", dtype="float32")
    return folder.with_name("dense")


@pytest.mark.parametrize("scheme", [*NAMES, "nvfp4,self_attn=fp8-block", "self_attn=w8a8"])
def test_transformers_computes_the_same(tmp_path, stock, scheme):
    """In float32, where an input is seldom rounded the other way. FP4 needs bfloat16 to load."""
    dtype = torch.bfloat16 if scheme.startswith(("nvfp4", "mxfp4")) else torch.float32
    folder = result(tmp_path, "llama", scheme, dtype)
    assert distance(stock.observe(folder, IDS, widened=True), folder) < (
        0.005 if "," not in scheme else 0.2
    )
    assert verdict(folder, "transformers")["loads"]


@pytest.mark.parametrize("scheme", [None, "fp8"])
def test_transformers_rounds_the_cache_alike(tmp_path, stock, scheme):
    folder = result(tmp_path, "qwen3", scheme, torch.float32, kv_cache="fp8")
    seen = stock.observe(folder, IDS)
    assert distance(seen, folder) < 0.005 < distance(seen, with_float_inputs(folder))


def test_transformers_runs_fp4_in_a_float16_model(tmp_path, stock):
    assert (
        outcome(stock, result(tmp_path, "llama", "nvfp4a16", torch.half, effort="rtn")) == "right"
    )


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_transformers_unpacks_falcon_while_loading(tmp_path, stock, scheme):
    source = save_family(tmp_path / "source", "falcon")
    quantize(source, folder := tmp_path / "out", scheme=scheme, group_size=None, effort="rtn")
    assert distance(stock.observe(folder, IDS), with_float_inputs(folder)) < TOLERANCE


@pytest.mark.parametrize("scheme", NAMES)
def test_transformers_runs_experts_or_stops(tmp_path, stock, scheme):
    folder = result(tmp_path, "qwen3_moe", f"experts={scheme}", effort="rtn")
    loads = scheme in ("fp8", "mxfp4", "mxfp4a4", "w4afp8")
    assert verdict(folder, "transformers")["loads"] == loads
    if loads:  # It leaves their inputs unrounded.
        assert distance(stock.observe(folder, IDS), with_float_inputs(folder)) < TOLERANCE
    else:
        assert "saliq.load" in stock.observe(folder, IDS)["error"]


def test_transformers_reads_act_order_as_we_do(tmp_path, stock):
    save_gptq(tmp_path / "theirs", is_reordered=True)
    saliq.convert(tmp_path / "theirs", tmp_path / "ours")
    assert outcome(stock, tmp_path / "ours") == "right"


def assert_runs_in_vllm(vllm, folder):
    """In bfloat16 many inputs are rounded the other way, and some kernels round none."""
    dense, seen = with_float_inputs(folder), vllm.observe(folder, IDS)
    by_inputs = distance({"logprobs": expected_logprobs(folder)}, dense)
    assert min(distance(seen, folder), distance(seen, dense)) < TOLERANCE + by_inputs
    assert verdict(folder, "vllm")["loads"]


@pytest.mark.parametrize("scheme", ["w8a8", "fp8"])
def test_vllm_runs_8_bits(tmp_path, vllm, scheme):
    assert_runs_in_vllm(vllm, result(tmp_path, "llama", scheme))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("scheme", [*NAMES, "nvfp4a16,self_attn=fp8"])
def test_vllm_runs_every_scheme_on_hopper(tmp_path, vllm, family, scheme):
    is_tiled = (family, scheme) == ("qwen3_moe", "w4afp8")
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256} if is_tiled else None
    assert_runs_in_vllm(vllm, result(tmp_path, family, scheme, sizes=sizes))


@pytest.mark.gpu
def test_vllm_stops_at_narrow_w4afp8_experts_as_predicted(tmp_path, vllm):
    folder = result(tmp_path, "qwen3_moe", "w4afp8", effort="rtn")
    assert "divisible by 256" in vllm.observe(folder, IDS)["error"]
    assert not verdict(folder, "vllm")["loads"]


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl"])
@pytest.mark.parametrize("scheme", ["w8a8,self_attn=fp8", "fp8,self_attn=w8a8"])
def test_vllm_gives_fused_layers_their_own_scheme(tmp_path, vllm, family, scheme):
    assert_runs_in_vllm(vllm, result(tmp_path, family, scheme, effort="rtn"))


@pytest.mark.gpu
def test_vllm_takes_the_scales_of_an_fp8_cache(tmp_path, vllm):
    assert_runs_in_vllm(vllm, result(tmp_path, "qwen3", None, kv_cache="fp8"))
