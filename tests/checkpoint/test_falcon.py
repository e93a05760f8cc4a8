import json

import pytest
import torch
import transformers
from runs import config_of, quantize, weight_bytes
from shipping import IDS
from tiny_falcon import FORMS, make_legacy, save_falcon, tiny_falcon

import saliq
from saliq.hf.config import read_config
from saliq.hf.pretrained import load_pretrained


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_legacy_source_runs_as_the_native_one(tmp_path, form, trusted):
    folder = save_falcon(tmp_path, form, legacy=True)
    model = load_pretrained(folder, read_config(folder, trusted), torch.float32, trusted)
    assert type(model) is transformers.FalconForCausalLM
    assert torch.equal(model(IDS).logits, tiny_falcon(form)(IDS).logits)


@pytest.mark.parametrize("form", FORMS)
def test_a_legacy_source_gives_a_native_result(tmp_path, form):
    for name in ("native", "legacy"):
        source = save_falcon(tmp_path / name, form, legacy=name == "legacy")
        quantize(source, tmp_path / f"{name}-out", effort="awq")
    out = tmp_path / "legacy-out"
    assert weight_bytes(out) == weight_bytes(tmp_path / "native-out")

    stored = config_of(out)
    assert stored["architectures"] == ["FalconForCausalLM"]
    assert not {"auto_map", "n_head", "n_layer", "n_head_kv"} & set(stored)
    config = transformers.AutoConfig.from_pretrained(out, trust_remote_code=False)
    assert type(config) is transformers.FalconConfig
    assert (config.num_hidden_layers, config.num_attention_heads) == (2, 4)
    assert config.new_decoder_architecture is (form == "40b")


def test_a_quantized_checkpoint_with_the_legacy_config_loads(tmp_path):
    out = tmp_path / "out"
    quantize(save_falcon(tmp_path / "source"), out, effort="rtn")
    expected = saliq.load(out, dtype=torch.float32, device="cpu")(IDS).logits
    model = saliq.load(make_legacy(out), dtype=torch.float32, device="cpu")
    assert torch.equal(model(IDS).logits, expected)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (
            {"model_type": "RefinedWeb", "n_head": 128, "n_head_kv": 8, "n_layer": 60},
            {"num_kv_heads": 8, "new_decoder_architecture": True, "parallel_attn": True},
        ),
        (
            {"model_type": "RefinedWeb", "n_head": 128, "n_layer": 60},
            {"num_kv_heads": 128, "new_decoder_architecture": True},
        ),
        (
            {"model_type": "RefinedWebModel", "n_head": 128, "n_layer": 60},
            {"multi_query": False, "parallel_attn": False, "new_decoder_architecture": False},
        ),
        (
            {"model_type": "falcon", "n_head": 128, "n_head_kv": 8, "n_layer": 60},
            {"num_kv_heads": 8, "new_decoder_architecture": True},
        ),
    ],
)
def test_legacy_keys_and_defaults_keep_their_meaning(tmp_path, stored, expected):
    (tmp_path / "config.json").write_text(json.dumps(stored | {"n_embed": 8192}))
    config = read_config(tmp_path)
    expected |= {"hidden_size": 8192, "num_attention_heads": 128, "num_hidden_layers": 60}
    assert {name: getattr(config, name) for name in expected} == expected
