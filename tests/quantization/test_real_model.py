"""SmolLM2-135M-Instruct, downloaded by name."""

import pytest
import torch
import transformers
from runs import tensors_in

import saliq

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    out = tmp_path_factory.mktemp("smollm2")
    return out, saliq.quantize(MODEL, out, samples=4, progress=False)


def test_error_is_well_below_plain_rounding(result, tmp_path):
    plain = saliq.quantize(MODEL, tmp_path, effort="rtn", progress=False)
    assert result[1]["recipe"]["group_size"] == 64
    assert result[1]["held_out"]["kl"] < 0.6 * plain["held_out"]["kl"]


def test_it_answers(result):
    out, _ = result
    assert "lm_head.weight" not in tensors_in(out)
    model, tokenizer = saliq.load(out), transformers.AutoTokenizer.from_pretrained(out)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        reply = model.generate(**inputs.to(model.device), max_new_tokens=12, do_sample=False)
    assert "Paris" in tokenizer.decode(reply[0])
