"""`--kv-cache fp8`."""

import math

import pytest
import torch
from runs import ROWS, config_of, quantize, tensors_in, weight_bytes
from teams import in_ranks
from tiny import save_tiny

import saliq

OPTIONS = {"kv_cache": "fp8", "bits": 8}


@pytest.fixture(scope="module")
def result(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("result")
    return out, quantize(source, out, **OPTIONS)


@torch.no_grad()
def run(folder):
    model = saliq.load(folder, torch.float32, "cpu")
    return model(torch.tensor(ROWS[:2]), use_cache=True)


def test_the_cache_holds_e4m3_that_fills_its_range(result):
    stored, cache = tensors_in(result[0]), run(result[0]).past_key_values
    assert config_of(result[0])["quantization_config"]["kv_cache_scheme"]["num_bits"] == 8
    for index, layer in enumerate(cache.layers):
        for part, states in (("k", layer.keys), ("v", layer.values)):
            scale = float(stored[f"model.layers.{index}.self_attn.{part}_scale"])
            assert math.log2(scale).is_integer() and 16 < states.abs().max() / scale <= 224
            assert torch.equal((states / scale).to(torch.float8_e4m3fn).float() * scale, states)


def test_the_report_counts_it(source, result, out):
    assert result[1]["held_out"]["kl"] > 3 * quantize(source, out, bits=8)["held_out"]["kl"]


def test_generating_goes_through_the_rounding(result):
    model, row = saliq.load(result[0], torch.float32, "cpu"), torch.tensor([ROWS[0][:9]])
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    generated = model.generate(row, max_new_tokens=4, do_sample=False, **options)
    expected = model(generated.sequences[:, :-1], use_cache=False).logits[0, -4:]
    torch.testing.assert_close(torch.cat(generated.logits), expected, atol=2e-3, rtol=0)


def test_resuming_changes_no_bit(source, result, out, interrupt):
    interrupt(source, out, **OPTIONS)
    assert quantize(source, out, **OPTIONS)["held_out"] == result[1]["held_out"]
    assert weight_bytes(out) == weight_bytes(result[0])


@pytest.mark.slow
def test_ranks_find_the_same_scales(source, result, out):
    assert in_ranks(2, source, out, **OPTIONS) == [0, 0]
    shared, alone = tensors_in(out), tensors_in(result[0])
    assert all(shared[key] == alone[key] for key in alone if key.endswith("k_scale"))


def test_saving_and_converting(result, tmp_path):
    saliq.load(result[0], torch.float32).save_pretrained(tmp_path / "saved")
    saliq.convert(result[0], tmp_path / "copy")
    for name in ("saved", "copy"):
        assert torch.equal(run(tmp_path / name).logits, run(result[0]).logits)
    with pytest.raises(saliq.SettingsError, match="no place for the scales"):
        saliq.convert(result[0], tmp_path / "gptq", "gptq")
    assert "FP8 cache" in saliq.convert(result[0], tmp_path / "dense", "dense")["losses"][-1]
    assert not any(key.endswith("k_scale") for key in tensors_in(tmp_path / "dense"))


def test_refusals(source, tmp_path, out):
    with pytest.raises(saliq.SettingsError, match="must be fp8"):
        quantize(source, out, kv_cache="int8")
    with pytest.raises(saliq.SettingsError, match="needs the format compressed-tensors"):
        quantize(source, out, kv_cache="fp8", format="awq")
    with pytest.raises(saliq.SettingsError, match="GPT2LMHeadModel lacks"):
        quantize(save_tiny(tmp_path / "gpt2", "gpt2"), out, kv_cache="fp8")
