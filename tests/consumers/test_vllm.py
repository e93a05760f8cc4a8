"""The real vLLM, in a process without saliq. With a GPU, these run its GPU kernels."""

import itertools

import pytest
import torch
from consumers.families import (
    SETTINGS,
    SIZES,
    add_draft_layer,
    is_draft_key,
    save_family,
    save_seeing,
)
from consumers.judging import (
    IDS,
    QUESTION,
    TOLERANCE,
    distances,
    expected_logprobs,
    mended,
    outcome,
    untied_prompt,
    verdict,
)
from conversion.samples import CASES, edit_tensors, quantized
from packaging.version import Version
from runs import quantize
from runtime.checkpoints import read_tensors
from tiny import sized
from transformers import AutoTokenizer

import saliq
from saliq.vision.drawn import drawn_picture
from saliq.vision.images import read_image
from saliq.vision.viewers import open_viewer

pytestmark = pytest.mark.consumers

CT = "compressed-tensors"
FAMILIES = (*SETTINGS, "qwen2_5_vl")
OF_ONE_FORMAT = ("gpt_oss", "llama4_text")
PASSAGE = (
    "The Seine rises in Burgundy and flows north-west through Paris before it reaches the sea at "
    "Le Havre. For centuries, barges have carried grain, stone and wine along it."
)
# The family, and the options of `saliq quantize`.
RESULTS = {
    "symmetric awq": ("llama", {"symmetric": True}),
    "groups of 32": ("llama", {"group_size": 32}),
    "per channel": ("llama", {"group_size": -1}),
    "8 bits": ("llama", {"bits": 8}),
    "8 bits, gptq": ("llama", {"bits": 8, "format": "gptq"}),
    "6 bits": ("llama", {"bits": 6}),
    "5 bits": ("llama", {"bits": 5}),
    "3 bits": ("llama", {"bits": 3}),
    "2 bits": ("llama", {"bits": 2}),
    "head of 8 bits": ("llama", {"head_bits": 8}),
    "head of a vision model": ("qwen2_5_vl", {"head_bits": 8}),
    "embeddings of 4 bits": ("llama", {"embedding_bits": 4}),
    "tied embeddings of 8 bits": ("gemma3_text", {"embedding_bits": 8}),
    "experts of 8 bits": ("qwen3_moe", {"bits": 8}),
    "experts with zero points": ("qwen3_moe", {"format": CT, "symmetric": False}),
    "experts per channel": ("qwen3_moe", {"group_size": -1}),
    "several widths": ("qwen3_moe", {"target_bits": 6.0}),
    "falcon for vllm": ("falcon", {"target": "vllm"}),
    **{
        f"first block of {family} in float, {format}": (family, {"skip": skip, "format": format})
        for family, skip in (("mixtral", "layers.0.*"), ("qwen2_5_vl", "language_model.layers.0.*"))
        for format in ("awq", "gptq", CT)
    },
}
# Its verdict is about its GPU kernels. The CPU build has one for any group size.
FAILING_ON_GPUS_ONLY = ("group of 16",)
# It loads this on a CPU. On a GPU it needs what `inspect` notes.
OPTIONS = {"zero_point false": {"dtype": "float16"}}
# Version 0.26, the last for torch 2.11, stops on these, and still reads act-order.
CHANGED_BY_0_32 = ("gpt_neox", "gpt_oss", "granitemoe", "experts per channel")
CHANGED_BY_0_32 += ("2 bits", "3 bits", "5 bits", "6 bits", "several widths")


@pytest.fixture(autouse=True)
def recent_enough(request, vllm):
    given = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    subject = given.get("family") or given.get("name")
    is_changed = subject in CHANGED_BY_0_32 or given.get("case") == "act-order"
    if is_changed and vllm.version() < Version("0.32"):
        pytest.skip("needs vLLM 0.32")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_of_no_flags(tmp_path, vllm, family):
    quantize(save_family(tmp_path / "source", family), tmp_path / "out", group_size=None)
    ids = untied_prompt(tmp_path / "out") if family == "llama4_text" else IDS
    assert outcome(vllm, tmp_path / "out", ids) == "right"
    assert verdict(tmp_path / "out", "vllm")["loads"]


@pytest.mark.parametrize("format", ["awq", "gptq", CT])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in OF_ONE_FORMAT])
def test_every_format_that_it_reads(tmp_path, vllm, family, format):
    source = save_family(tmp_path / "source", family)
    result = quantized(tmp_path / "out", source, format=format, target="vllm")
    assert outcome(vllm, result) == "right"


@pytest.mark.parametrize("name", RESULTS)
def test_other_settings(tmp_path, vllm, name):
    family, options = RESULTS[name]
    quantize(save_family(tmp_path / "source", family), tmp_path / "out", effort="rtn", **options)
    assert outcome(vllm, tmp_path / "out") == "right"
    assert verdict(tmp_path / "out", "vllm")["loads"]


def test_experts_that_would_be_one_group_wide(tmp_path, vllm):
    """On a GPU, Marlin would misread them at the group size 128."""
    source = save_family(tmp_path / "source", "qwen3_moe", hidden_size=256)
    assert outcome(vllm, quantized(tmp_path / "out", source)) == "right"


def test_llama_4_without_experts(tmp_path, vllm):
    """vLLM reorders the rows of q and k, but not their zero points."""
    source = save_family(tmp_path / "source", "llama4_text", interleave_moe_layer_step=3)
    assert outcome(vllm, quantized(tmp_path / "out", source)) == "right"
    awq = quantized(tmp_path / "awq", source, format="awq", skip="self_attn")
    assert outcome(vllm, awq) == "right"


def test_a_wrong_zero_point_would_show(tmp_path, vllm):
    result = quantized(tmp_path / "out", save_family(tmp_path / "source", "llama"))
    other = quantized(tmp_path / "other", tmp_path / "source", symmetric=True)
    seen = vllm.observe(result, IDS)["logprobs"]
    assert distances(seen, expected_logprobs(other)).median() > 0.15


def test_gpt_oss_as_awq_stops(tmp_path, vllm):
    result = quantized(tmp_path / "out", save_family(tmp_path / "source", "gpt_oss"), format="awq")
    assert outcome(vllm, result).startswith("stops")
    assert not verdict(result, "vllm")["loads"]


@pytest.mark.parametrize("format", ["awq", "gptq", CT])
@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "qwen3_next"])
def test_speculative_decoding_with_a_float_draft_layer(tmp_path, vllm, family, format):
    source = add_draft_layer(save_family(tmp_path / "source", family), family)
    result = quantized(tmp_path / "out", source, format=format)
    drafting = {"method": "mtp", "num_speculative_tokens": 1}
    assert outcome(vllm, result, speculative_config=drafting) == "right"


@pytest.mark.parametrize(
    ("family", "format"), [("deepseek_v3", "awq"), ("glm4_moe", None), ("qwen3_next", None)]
)
def test_a_packed_draft_layer_guesses_as_its_values_do_in_float(tmp_path, vllm, family, format):
    source = add_draft_layer(save_family(tmp_path / "source", family), family)
    packed = quantized(tmp_path / "packed", source, format=format, pack_drafts=True)
    saliq.convert(packed, tmp_path / "dense", "dense")
    values = {key: t for key, t in read_tensors(tmp_path / "dense").items() if is_draft_key(key)}
    floats = edit_tensors(quantized(tmp_path / "floats", source, format=format), values)
    drafting = {"method": "mtp", "num_speculative_tokens": 1}
    seen = [vllm.observe(folder, IDS, speculative_config=drafting) for folder in (packed, floats)]
    assert [len(each.get("guesses", ())) for each in seen] == [1, 1], seen
    assert distances(*(each["guesses"][0] for each in seen)).max() < TOLERANCE
    assert verdict(packed, "vllm")["loads"]


@pytest.mark.parametrize(("family", "pack"), [("deepseek_v3", False), ("qwen3_next", True)])
def test_a_rotated_draft_layer_guesses_much_as_before(tmp_path, vllm, family, pack):
    source = add_draft_layer(save_family(tmp_path / "source", family), family)
    quantize(source, tmp_path / "out", bits=8, rotate=True, pack_drafts=pack)
    turned, stale = tmp_path / "turned", tmp_path / "stale"
    for folder in (turned, stale):
        saliq.convert(tmp_path / "out", folder, "dense")
    edit_tensors(stale, {key: t for key, t in read_tensors(source).items() if is_draft_key(key)})
    drafting = {"method": "mtp", "num_speculative_tokens": 1}
    expected, *others = (
        vllm.observe(folder, IDS, speculative_config=drafting)["guesses"][0]
        for folder in (source, turned, stale)
    )
    of_turned, of_stale = (float(distances(guesses, expected)) for guesses in others)
    assert of_turned < 0.2 < 1 < of_stale


@pytest.mark.parametrize("case", CASES)
def test_inspect_predicts_what_happens(tmp_path, vllm, case):
    with sized(**SIZES):
        folder = CASES[case][0](tmp_path / "case")
    found, loads = outcome(vllm, folder, **OPTIONS.get(case, {})), verdict(folder, "vllm")["loads"]
    if case in FAILING_ON_GPUS_ONLY and not torch.cuda.is_available():
        loads = not loads
    assert (found == "right") == loads, found
    if fixed := mended(folder, "vllm"):
        assert outcome(vllm, fixed) == "right"


@pytest.mark.parametrize("vision", ["int4", "int8"])
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_a_packed_tower(tmp_path, vllm, family, vision):
    source = save_seeing(tmp_path / "source", family)
    quantize(source, tmp_path / "out", vision=vision, effort="rtn", group_size=64)
    drawn_picture(0).resize((16, 16)).save(file := tmp_path / "picture.png")
    question = {"role": "user", "content": [read_image(file), "What is it?"]}
    prompt = open_viewer(source, False).encode([question])
    model = saliq.load(tmp_path / "out", torch.float32, "cpu")
    expected = model(**prompt.inputs(model)).logits[0, :-1].detach().log_softmax(-1)
    once = [
        b
        for a, b in itertools.pairwise([0, *prompt.ids])
        if not a == b == model.config.image_token_id
    ]
    seen = vllm.observe(tmp_path / "out", once, picture=str(file))
    assert "error" not in seen, seen
    assert distances(seen["logprobs"], expected).square().mean().sqrt() < TOLERANCE
    assert verdict(tmp_path / "out", "vllm")["loads"]


def assert_answers_alike(vllm, folder):
    ids = AutoTokenizer.from_pretrained(folder)(PASSAGE).input_ids
    seen = vllm.observe(folder, ids, question=QUESTION)
    assert "Paris" in seen.get("reply", ""), seen
    # Rounding tips a real router's choice now and then, so a few positions differ by more.
    assert distances(seen["logprobs"], expected_logprobs(folder, ids)).median() < 0.1


@pytest.mark.parametrize("format", [None, CT])
def test_a_real_model(tmp_path, vllm, real_result, format):
    if format:
        saliq.convert(real_result, tmp_path, format)
    assert_answers_alike(vllm, tmp_path if format else real_result)


def test_a_real_mixture(vllm, real_mixture):
    assert_answers_alike(vllm, real_mixture)
