"""Stock transformers, in a process without saliq, with gptqmodel or with compressed-tensors."""

import pytest
import torch
from consumers.families import SETTINGS, add_draft_layer, save_family, save_seeing
from consumers.judging import IDS, QUESTION, TOLERANCE, distances, mended, outcome, verdict
from conversion.samples import CASES, WIDE, quantized
from runs import quantize
from tiny import save_tiny, tiny_model
from tiny_falcon import FORMS
from tiny_vlm import save_tiny_vlm

import saliq
from saliq.vision.drawn import drawn_picture
from saliq.vision.viewers import open_viewer

pytestmark = pytest.mark.consumers

CT = "compressed-tensors"
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 4}
# The model's type and settings, and the options of `saliq quantize`.
RESULTS = {
    "awq": ("qwen2", {}, {}),
    "awq, bfloat16, tied": ("llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}, {}),
    "awq, symmetric": ("llama", {}, {"symmetric": True}),
    "awq, with float layers": ("llama", {}, {"skip": ["layers.0.mlp", "o_proj"]}),
    "awq, falcon": ("falcon", FORMS["40b"], {"format": "awq"}),
    "awq, llava": ("llava", {}, {}),
    "gptq": ("qwen2", {}, {"format": "gptq", "group_size": 32, "symmetric": False}),
    "gptq, symmetric": ("llama", {}, {"format": "gptq"}),
    "gptq, per channel": ("llama", {}, {"format": "gptq", "group_size": -1}),
    "gptq, per channel, zero points": (
        "llama",
        {},
        {"format": "gptq", "group_size": -1, "symmetric": False},
    ),
    "gptq, mirrored groups": ("positive", {}, {"format": "gptq", "symmetric": False}),
    CT: ("qwen2", {}, {"format": CT, "group_size": 32}),
    f"{CT}, bfloat16": ("llama", {"dtype": torch.bfloat16}, {"format": CT}),
    f"{CT}, symmetric": ("llama", {}, {"format": CT, "symmetric": True}),
    f"{CT}, per channel": ("llama", {}, {"format": CT, "group_size": -1}),
    f"{CT}, qwen2_5_vl": ("qwen2_5_vl", {}, {"format": CT}),
    f"{CT}, mixtral": ("mixtral", MIXTURE, {"format": CT, "symmetric": True}),
    "3 bits, experts": ("mixtral", MIXTURE, {"bits": 3}),
    "3 bits, tied head of 8": ("qwen2", {"tie_word_embeddings": True}, {"bits": 3, "head_bits": 8}),
    "embeddings": ("llama", {}, {"embedding_bits": 4, "symmetric": True}),
    "5 bits, head of 6": ("llama", {}, {"bits": 5, "head_bits": 6}),
    "widths around 5 bits": ("llama", {}, {"target_bits": 5}),
    "2 bits, head of 3": ("llama", {}, {"bits": 2, "head_bits": 3}),
    **{
        f"gptq, {bits} bits": ("positive", {}, {"format": "gptq", "bits": bits, "symmetric": False})
        for bits in (2, 3, 8)
    },
    "dense": ("llama", {}, {"format": "dense"}),
}
# No packed layout of these runs in both engines.
FOR_VLLM_ALONE = ("gpt2", "gpt_oss", "granitemoe")
# It would load each of these, and compute with random or misread weights.
STOPPED = {
    "experts as awq": ("mixtral", {"format": "awq"}),
    "experts as gptq": ("mixtral", {"format": "gptq"}),
    "experts of several widths": ("qwen3_moe", {"target_bits": 3.7, "symmetric": True}),
    f"granite as {CT}": ("granitemoe", {"format": CT, "symmetric": True}),
    f"gpt2 as {CT}": ("gpt2", {"format": CT}),
    "falcon for vllm": ("falcon", {"target": "vllm"}),
    "embeddings of another scheme": ("llama", {"embedding_bits": 8}),
    "llama 4 as awq": ("llama4_text", {"format": "awq", "skip": "self_attn"}),
}
GPU_ONLY = ("awq-gemv", "awq-gemv-fast")


def save_source(folder, family, settings):
    if family in ("llava", "qwen2_5_vl"):
        return save_tiny_vlm(folder, family)
    model = tiny_model(family.replace("positive", "llama"), **{"dtype": torch.half} | settings)
    if family == "positive":  # Rows without a negative weight have the zero point 0.
        model.model.layers[0].self_attn.v_proj.weight.data[::3].abs_()
    return save_tiny(folder, model=model)


def assert_stops(stock, folder):
    found = outcome(stock, folder)
    assert found.startswith("stops") and "saliq.load" in found, found
    assert not verdict(folder, "transformers")["loads"]


@pytest.mark.parametrize("family", [*SETTINGS, "qwen2_5_vl"])
def test_the_result_of_no_flags(tmp_path, stock, family):
    result = quantized(tmp_path / "out", save_family(tmp_path / "source", family))
    if family in FOR_VLLM_ALONE:
        assert_stops(stock, result)
    else:
        assert outcome(stock, result) == "right"


@pytest.mark.parametrize("name", RESULTS)
def test_results_load_and_compute_the_same(tmp_path, stock, name):
    family, settings, options = RESULTS[name]
    result = quantized(tmp_path / "out", save_source(tmp_path / "a", family, settings), **options)
    assert outcome(stock, result) == "right"
    assert name == "dense" or verdict(result, "transformers")["loads"]


@pytest.mark.parametrize(("family", "vision"), [("llava", "int8"), ("qwen2_5_vl", "int4")])
def test_a_packed_tower(tmp_path, stock, family, vision):
    source = save_seeing(tmp_path / "source", family)
    quantize(source, tmp_path / "out", vision=vision, effort="rtn")
    model = saliq.load(tmp_path / "out", torch.float32, "cpu")
    inputs = open_viewer(source, False).encode_raw([drawn_picture(0), "What?"]).inputs(model)
    rows = {name: value.tolist() for name, value in inputs.items() if torch.is_tensor(value)}
    seen = stock.observe(tmp_path / "out", [], shown=rows)
    assert seen.get("missing") == [], seen
    expected = model(**inputs).logits[0, :-1].detach().log_softmax(-1)
    assert distances(seen["logprobs"], expected).median() < TOLERANCE
    assert verdict(tmp_path / "out", "transformers")["loads"]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_a_draft_layer_is_passed_over(tmp_path, stock, family, is_packed):
    source = add_draft_layer(save_family(tmp_path / "source", family), family)
    assert outcome(stock, quantized(tmp_path / "out", source, pack_drafts=is_packed)) == "right"


@pytest.mark.parametrize("name", STOPPED)
def test_what_it_would_get_wrong_stops_it(tmp_path, stock, name):
    family, options = STOPPED[name]
    quantize(save_family(tmp_path / "source", family), tmp_path / "out", effort="rtn", **options)
    assert_stops(stock, tmp_path / "out")


@pytest.mark.parametrize("family", ["qwen3_moe", "falcon", "granitemoe", "gpt_oss"])
def test_what_a_loaded_model_saves(tmp_path, stock, family):
    result = quantized(tmp_path / "out", save_family(tmp_path / "source", family))
    saliq.load(result).save_pretrained(tmp_path / "saved")
    if family in FOR_VLLM_ALONE:
        assert_stops(stock, tmp_path / "saved")
    else:
        assert outcome(stock, tmp_path / "saved") == "right"


@pytest.mark.parametrize("format", [None, CT])
def test_a_real_model_answers(tmp_path, stock, real_result, format):
    if format:
        saliq.convert(real_result, tmp_path, format)
    seen = stock.observe(tmp_path if format else real_result, IDS, question=QUESTION)
    assert seen["missing"] == []
    assert "Paris" in seen["reply"]


@pytest.mark.parametrize("format", GPU_ONLY)
def test_gemv_has_no_kernel_for_a_cpu(tmp_path, stock, format):
    result = quantized(tmp_path / "out", save_tiny(tmp_path / "wide", **WIDE), format=format)
    assert "only on a GPU" in verdict(result, "transformers")["findings"][0]["problem"]
    assert "No valid quant linear" in outcome(stock, result)


@pytest.mark.parametrize("case", CASES)
def test_inspect_predicts_what_happens(tmp_path, stock, case):
    folder = CASES[case][0](tmp_path / "case")
    found, findings = outcome(stock, folder), verdict(folder, "transformers")["findings"]
    fails_here = any(each["fatal"] or "only on a GPU" in each["problem"] for each in findings)
    assert fails_here == (found != "right"), found
    if fixed := mended(folder, "transformers"):
        assert outcome(stock, fixed) == "right"
