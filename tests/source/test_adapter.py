"""Merging adapters, checked against peft."""

import copy
import shutil

import pytest
import torch
import transformers
from mock_hub import NAME, mock_hub
from runs import config_of, quantize, tensors_in, weight_bytes
from safetensors.torch import load_file, save_file
from shipping import IDS, any_tiny, float_logits, update_json
from tiny import save_tiny, tiny_tokenizer
from tiny_vlm import save_tiny_vlm

import saliq
from saliq.core.errors import ModelError, OutputError
from saliq.source.model import Source

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS, SETTINGS = "adapter_model.safetensors", "adapter_config.json"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def train(model, folder, saving=None, **settings):
    """A peft model in which all that can be trained has moved."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    trained = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in trained.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    trained.save_pretrained(folder, **saving or {})
    return trained.eval()


def edit_adapter(folder, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(tensors), folder / WEIGHTS)


def respell(folder, old, new):
    assert any(old in key for key in load_file(folder / WEIGHTS))
    edit_adapter(folder, lambda tensors: {k.replace(old, new): t for k, t in tensors.items()})


def assert_merges_as(source, merged):
    expected = merged.state_dict()
    torch.testing.assert_close(source.read(list(expected)), expected, rtol=1e-5, atol=1e-6)


def assert_runs_as(source, trained):
    with torch.no_grad():
        expected = trained(input_ids=IDS).logits
    torch.testing.assert_close(float_logits(source), expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("shipped"), any_tiny()
    train(model, root / "adapter")
    save_tiny(root / "base", model=model)
    return root


@pytest.fixture
def base(shipped, adapter):
    """A Llama, for which `adapter` is then an adapter."""
    shutil.copytree(shipped / "adapter", adapter)
    return shipped / "base"


TABLES = {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
CONV1D = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
KINDS = {
    "plain": ("llama", {}),
    "rsLoRA": ("llama", {"use_rslora": True}),
    "DoRA": ("llama", {"use_dora": True}),
    "patterns": (
        "llama",
        {
            "rank_pattern": {"^model.layers.1.mlp.up_proj": 8, "up_proj": 2},
            "alpha_pattern": {r"layers\.0\..*_proj": 1.5},
            "use_rslora": True,
        },
    ),
    "one layer": ("llama", {"target_modules": ["v_proj"], "layers_to_transform": [1]}),
    "embeddings": ("llama", TABLES),
    "embeddings, DoRA": ("llama", TABLES | {"use_dora": True}),
    "whole modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "token rows": ("llama", {"trainable_token_indices": [21, 3]}),
    "biases": ("qwen2", {"bias": "all"}),
    "a bias on B": ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True}),
    "Conv1D": ("gpt2", CONV1D),
    "Conv1D, DoRA": ("gpt2", CONV1D | {"use_dora": True}),
    "fused projections": ("phi3", {}),
    "experts": ("qwen3_moe", EXPERTS | {"rank_pattern": {"experts.down_proj": 2}}),
    "one stack of experts": ("qwen3_moe", EXPERTS | {"target_parameters": ["gate_up_proj"]}),
    "experts and router by old names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "transposed experts": ("gpt_oss", EXPERTS),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_merge_is_pefts(tmp_path, adapter, kind):
    family, settings = KINDS[kind]
    model = any_tiny(family)
    trained = train(model, adapter, **settings)
    source = Source(save_tiny(tmp_path / "base", model=model), False, adapter)
    assert not torch.allclose(float_logits(source), model(IDS).logits, atol=1e-3)
    assert_merges_as(source, trained.merge_and_unload())


def test_the_result_is_that_of_the_merged_copy(tmp_path, adapter):
    model = any_tiny(dtype=torch.bfloat16)
    save_tiny(tmp_path / "merged", model=train(model, adapter).merge_and_unload())
    quantize(tmp_path / "merged", tmp_path / "expected")
    out = tmp_path / "out"
    quantize(save_tiny(tmp_path / "base", model=model), out, adapter=adapter)
    assert weight_bytes(out) == weight_bytes(tmp_path / "expected")
    assert config_of(out) == config_of(tmp_path / "expected")
    assert not list(out.glob("adapter*"))


@pytest.mark.parametrize("is_fused", [False, True])
def test_square_experts_follow_the_peft_that_saved_them(tmp_path, adapter, is_fused):
    model = any_tiny("qwen3_moe", moe_intermediate_size=64)
    model.save_pretrained(tmp_path / "base", save_original_format=not is_fused)
    merged = train(model, adapter, **EXPERTS).merge_and_unload()
    assert_merges_as(Source(tmp_path / "base", False, adapter), merged)

    update_json(adapter / SETTINGS, peft_version="0.18.1")
    name = "model.layers.0.mlp.experts.down_proj"
    before, after = model.get_parameter(name), merged.get_parameter(name)
    old_way = Source(tmp_path / "base", False, adapter).read([name])[name]
    torch.testing.assert_close(old_way, before + (after - before).mT)


def test_an_adapter_with_a_pair_for_each_expert(tmp_path, adapter, base):
    model, (a, b) = any_tiny("mixtral"), (torch.randn(4, 64), torch.randn(128, 4))
    module = "base_model.model.model.layers.1.block_sparse_moe.experts.2.w3"
    save_file({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, adapter / WEIGHTS)
    source = Source(save_tiny(tmp_path / "mixtral", model=model), False, adapter)
    model.model.layers[1].mlp.experts.gate_up_proj.data[2, 128:] += b @ a * 1.5
    assert_merges_as(source, model)


TIED = {
    "neither table": ({}, True),
    "the head": ({"target_modules": ["lm_head"]}, False),
    "the embeddings": ({"target_modules": ["embed_tokens"]}, False),
    "both": (TABLES, False),
    "both, kept tied": (TABLES | {"ensure_weight_tying": True}, True),
    "a copy of one": ({"modules_to_save": ["embed_tokens"]}, False),
    "copies of both": ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "a copy, kept tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "token rows": ({"trainable_token_indices": [21, 28]}, True),
}


@pytest.mark.parametrize("kind", TIED)
def test_tied_tables_part_if_training_parted_them(tmp_path, adapter, kind):
    settings, stay_tied = TIED[kind]
    model = any_tiny(tie_word_embeddings=True)
    trained = train(model, adapter, **settings)
    source = Source(save_tiny(tmp_path / "base", model=model), False, adapter)
    assert_runs_as(source, trained)
    assert source.config.tie_word_embeddings is stay_tied
    assert ("lm_head.weight" in source.checkpoint.tensors) is not stay_tied


@pytest.mark.parametrize("is_tied", [False, True])
def test_added_tokens_and_their_tokenizer_reach_the_result(tmp_path, adapter, is_tied):
    model, tokenizer = any_tiny(tie_word_embeddings=is_tied), tiny_tokenizer()
    base = save_tiny(tmp_path / "base", model=model)
    model.resize_token_embeddings(272, mean_resizing=False)
    trained = train(model, adapter, {"save_embedding_layers": True})
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = "{% for m in messages %}<tool>{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(adapter)
    assert_runs_as(Source(base, False, adapter), trained)

    out = tmp_path / "out"
    report = quantize(base, out, adapter=adapter, effort="awq", calib=["<tool>" * 9])
    assert report["calibration"]["tokens"] in (9, 10)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (adapter / name).read_bytes()
    assert saliq.load(out, device="cpu")(IDS).logits.shape[-1] == 272
    assert config_of(out)["tie_word_embeddings"] is is_tied


@pytest.mark.parametrize(("task", "kind"), [("SEQ_CLS", "Sequence"), ("TOKEN_CLS", "Token")])
def test_a_classifier_trained_on_a_language_model(tmp_path, base, adapter, task, kind):
    auto = getattr(transformers, f"AutoModelFor{kind}Classification")
    trained = train(
        auto.from_pretrained(base, num_labels=3), adapter, task_type=task, target_modules=["v_proj"]
    )
    assert_runs_as(Source(base, False, adapter), trained)
    quantize(base, tmp_path / "out", adapter=adapter, effort="rtn")
    model = saliq.load(tmp_path / "out", device="cpu")
    assert type(model).__name__ == f"LlamaFor{kind}Classification"
    assert model(IDS).logits.shape[-1] == 3
    assert "lm_head.weight" not in tensors_in(tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "spellings"),
    [
        ("llava", {"model.language_model.": "language_model.model.", "model.vision_t": "vision_t"}),
        ("qwen2_5_vl", {"model.language_model.": "model.", "model.visual.": "visual."}),
    ],
)
def test_vision_models_in_old_and_new_spelling(tmp_path, adapter, family, spellings):
    base = save_tiny_vlm(tmp_path / "base", family)
    model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    targets = ["q_proj", "down_proj", "patch_embedding", "patch_embed.proj", "qkv"]
    merged = train(model, adapter, target_modules=targets, use_dora=True).merge_and_unload()
    assert_merges_as(Source(base, False, adapter), merged)
    for new, old in spellings.items():
        respell(adapter, f"base_model.model.{new}", f"base_model.model.{old}")
    assert_merges_as(Source(base, False, adapter), merged)


def test_other_ways_to_save_an_adapter(base, adapter):
    expected = float_logits(Source(base, False, adapter))
    respell(adapter, "base_model.model.", "")
    respell(adapter, ".weight", ".default.weight")
    torch.save(load_file(adapter / WEIGHTS), adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    (adapter / SETTINGS).write_text((adapter / SETTINGS).read_text(), "utf-16")
    assert torch.equal(float_logits(Source(base, False, adapter)), expected)


@pytest.mark.parametrize("is_listed", [True, False])
def test_an_adapter_by_its_hub_name(base, adapter, tmp_path, monkeypatch, is_listed):
    with mock_hub(adapter, tmp_path / "cache", monkeypatch) as hub:
        hub.files |= dict.fromkeys(("adapter_model.bin", "checkpoint-9/tokenizer.json"), b"spare")
        hub.on_request = lambda _, path: (500, {}) if "/api/" in path and not is_listed else None
        by_name = float_logits(Source(base, False, NAME))
        assert torch.equal(by_name, float_logits(Source(base, False, adapter)))
        assert set(hub.downloads) == {SETTINGS, "adapter_model.safetensors"}
        with pytest.raises(ModelError, match=r"could not be fetched.*hf auth login"):
            Source(base, False, "someone/else")
        with pytest.raises(ModelError, match="is an adapter, not a model"):
            quantize(NAME, tmp_path / "out")


def test_the_adapter_is_part_of_the_job(tmp_path, base, adapter):
    out = tmp_path / "out"
    report = quantize(base, out, adapter=adapter, effort="rtn")
    assert quantize(base, out, adapter=adapter, effort="rtn") == report
    with pytest.raises(OutputError, match="adapter changed"):
        quantize(base, out, effort="rtn")
    update_json(adapter / SETTINGS, lora_alpha=7)
    with pytest.raises(OutputError, match="adapter changed"):
        quantize(base, out, adapter=adapter, effort="rtn")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"use_qalora": True}, "use_qalora"),
        ({"next_years_config": {"on": True}}, "next_years_config"),
        ({"r": 8}, r"has the shape \[4, 128\], but .* call for \[8, 128\]"),
        ({"r": 0}, "`r` .* must be a positive whole number"),
        ({"lora_alpha": "six"}, "`lora_alpha` .* must be a number"),
        ({"lora_alpha": float("nan")}, "`lora_alpha` .* must be a number"),
        ({"use_rslora": "false"}, "`use_rslora` .* must be true or false"),
        ({"alpha_pattern": {"(": 2}}, "`alpha_pattern` .* regular expressions"),
        ({"use_dora": True}, "lora_magnitude_vector of .* is missing"),
    ],
)
def test_settings_that_are_refused(base, adapter, settings, message):
    update_json(adapter / SETTINGS, **settings)
    with pytest.raises(ModelError, match=message):
        Source(base, False, adapter)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{Q}.lora_B.weight": None}, r"lora_B of .*q_proj is missing"),
        ({f"{Q}.lora_B.weight": torch.ones(96, 4)}, r"lora_B.weight .* has the shape \[96, 4\]"),
        ({f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}, "lora_A.weight .* holds NaN"),
        ({f"{Q}.lora_diag": torch.ones(4)}, "lora_diag .* does not store"),
        ({f"{Q}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector .* has no part"),
        ({f"{Q}.lora_B.bias": torch.ones(64)}, "q_proj.bias, which .* does not store"),
        ({f"{Q}.lora_A.other.weight": torch.ones(4, 64)}, "has the same place as"),
        ({"base_model.model.model.norm.weight": torch.ones(65)}, r"has the shape \[65\]"),
        (
            {f"model.layers.2.mlp.up_proj.lora_{x}.weight": torch.ones(4, 64) for x in "AB"},
            "layers.2.mlp.up_proj.weight, which .* does not store",
        ),
    ],
)
def test_every_tensor_is_accounted_for(tmp_path, base, adapter, changes, message):
    edit_adapter(adapter, lambda old: {k: t for k, t in (old | changes).items() if t is not None})
    with pytest.raises(ModelError, match=message):
        quantize(base, tmp_path / "out", adapter=adapter)
    assert not (tmp_path / "out").exists()


def test_folders_that_are_mixed_up(tmp_path, base, adapter):
    update_json(adapter / SETTINGS, base_model_name_or_path="someone/base")
    with pytest.raises(ModelError, match=r"an adapter, not a model.*someone/base.*--adapter"):
        quantize(adapter, tmp_path / "out")
    with pytest.raises(ModelError, match="has no adapter_config"):
        Source(base, False, base)
    save_file({}, adapter / WEIGHTS)
    with pytest.raises(ModelError, match="holds no tensors"):
        Source(base, False, adapter)


def test_an_adapter_in_the_models_own_folder(base, adapter):
    expected = float_logits(Source(base, False, adapter))
    shutil.copytree(base, adapter, dirs_exist_ok=True)
    without = Source(adapter, False)
    assert "--adapter would merge it" in " ".join(without.notes)
    assert SETTINGS not in without.side_files
    assert torch.equal(float_logits(Source(adapter, False, adapter)), expected)
