"""`--quantization saliq` in the real vLLM, which finds it by its entry point."""

import pytest
from consumers.families import save_family
from consumers.judging import IDS, TOLERANCE, distances, expected_logprobs
from conversion.samples import quantized

pytestmark = pytest.mark.consumers

OURS = "SaliqLinearMethod"


@pytest.mark.parametrize("family", ["llama", "qwen2_5_vl", "qwen3_moe"])
def test_it_gives_the_same_and_acts_only_when_asked(tmp_path, vllm_with_plugin, family):
    result = quantized(tmp_path / "out", save_family(tmp_path / "source", family), format="awq")
    usual = vllm_with_plugin.observe(result, IDS)
    ours = vllm_with_plugin.observe(result, IDS, quantization="saliq")
    assert OURS in ours["methods"] and OURS not in usual["methods"]
    for expected in usual["logprobs"], expected_logprobs(result):
        assert distances(ours["logprobs"], expected).max() < TOLERANCE


def test_another_format_is_refused_with_the_way_out(tmp_path, vllm_with_plugin):
    result = quantized(tmp_path / "out", save_family(tmp_path / "source", "llama"), format="gptq")
    assert "--format awq" in vllm_with_plugin.observe(result, IDS, quantization="saliq")["error"]
