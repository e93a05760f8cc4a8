"""Models that take more than text, and parts of encoder-decoders."""

import json

import pytest
import torch
import transformers
from runs import config_of, quantize, tensors_in
from safetensors.torch import save_file
from typer.testing import CliRunner

import saliq
from saliq.cli import app

SIZES = {
    **{"vocab_size": 264, "d_model": 64, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0},
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")},
}


def built(architecture, **settings):
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES | settings)).eval()


@pytest.mark.parametrize(
    ("architecture", "reason"),
    [
        ("WhisperForAudioClassification", "encoder-decoder"),
        ("T5EncoderModel", "encoder-decoder"),
        ("BartForSequenceClassification", "encoder-decoder"),
        ("Wav2Vec2ForCTC", "does not read text"),
        ("ViTForImageClassification", "does not read text"),
    ],
)
def test_they_are_refused_before_any_work(tmp_path, architecture, reason):
    source, out = tmp_path / "source", tmp_path / "out"
    getattr(transformers, architecture).config_class(architectures=[architecture]).save_pretrained(
        source
    )
    save_file({"weight": torch.ones(1)}, source / "model.safetensors")
    message = f"{architecture} cannot be quantized: it.* {reason}"
    with pytest.raises(saliq.ModelError, match=message):
        quantize(source, out)
    assert not out.exists()
    with pytest.raises(saliq.ModelError, match=message):
        CliRunner().invoke(app, ["inspect", str(source)], catch_exceptions=False)


def test_a_decoder_that_was_saved_alone_is_quantized(tmp_path):
    built("BartForCausalLM").save_pretrained(tmp_path / "source")
    assert quantize(tmp_path / "source", tmp_path / "out", effort="rtn")["held_out"]["kl"] > 0
    assert type(saliq.load(tmp_path / "out", device="cpu")) is transformers.BartForCausalLM


def test_a_whisper_with_a_packed_decoder_loads_with_its_encoder(tmp_path):
    model = built("WhisperForConditionalGeneration", max_source_positions=8, num_mel_bins=4)
    model.save_pretrained(source := tmp_path / "source")
    config = config_of(source)
    (source / "config.json").write_text(
        json.dumps(config | {"architectures": ["WhisperForCausalLM"]})
    )
    quantize(source, out := tmp_path / "out", effort="rtn")
    whole = config_of(out) | {"architectures": config["architectures"]}
    (out / "config.json").write_text(json.dumps(whole))
    assert "model.decoder.layers.0.fc1.qweight" in tensors_in(out)

    loaded = saliq.load(out, torch.float32, "cpu")
    assert type(loaded) is type(model)
    inputs = {"input_features": torch.randn(1, 4, 16), "decoder_input_ids": torch.arange(6)[None]}
    with torch.no_grad():
        expected, actual = model(**inputs), loaded(**inputs)
    torch.testing.assert_close(actual.encoder_last_hidden_state, expected.encoder_last_hidden_state)
    assert (actual.logits - expected.logits).norm() < 0.2 * expected.logits.norm()
