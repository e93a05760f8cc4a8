"""What a GGUF file holds, as the gguf library reads it. tests/consumers runs llama.cpp itself."""

import importlib.util

import gguf
import pytest
import torch
from gguf_models import LLAMA3_ROPE
from runs import quantize
from runtime.checkpoints import edit_json, save_packed
from tiny import CHAT_TEMPLATE, END, save_tiny, tiny_model, tiny_tokenizer

from saliq import ModelError, SettingsError, convert


def written(tmp_path, model):
    dense = save_packed(tmp_path / "a", model)
    summary = convert(tmp_path / "a", tmp_path / "x.gguf", "gguf")
    reader = gguf.GGUFReader(tmp_path / "x.gguf")
    tensors = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    return dense, summary, {name: f.contents() for name, f in reader.fields.items()}, tensors


def test_qwen(tmp_path):
    dense, summary, fields, tensors = written(tmp_path, tiny_model("qwen2", dtype=torch.bfloat16))
    assert "GGUF rounds each group's minimum" in summary["losses"][0]
    assert summary["size"]["packed_bits_per_weight"] == 5
    assert len(tensors) == len(dense.state_dict())
    attention = dense.model.layers[1].self_attn
    assert torch.equal(tensors["token_embd.weight"], dense.model.embed_tokens.weight.float())
    assert torch.equal(tensors["blk.1.attn_k.bias"], attention.k_proj.bias.float())
    weight = attention.q_proj.weight.float()
    torch.testing.assert_close(tensors["blk.1.attn_q.weight"], weight, atol=2e-3, rtol=0)
    assert (fields["general.architecture"], fields["qwen2.attention.head_count_kv"]) == ("qwen2", 2)
    assert fields["tokenizer.chat_template"] == CHAT_TEMPLATE
    tokens = fields["tokenizer.ggml.tokens"]
    assert (len(tokens), tokens[fields["tokenizer.ggml.eos_token_id"]]) == (264, END)


def test_llama_has_its_rotary_pairs_side_by_side(tmp_path):
    model = tiny_model(rope_parameters=LLAMA3_ROPE, tie_word_embeddings=True)
    dense, _, _, tensors = written(tmp_path, model)
    assert "output.weight" not in tensors
    keys = dense.model.layers[0].self_attn.k_proj.weight[[0, 8, 1, 9, 16, 24]]
    stored = tensors["blk.0.attn_k.weight"][[0, 1, 2, 3, 16, 17]]
    torch.testing.assert_close(stored, keys, atol=3e-4, rtol=0)
    frequencies = 10000.0 ** -(torch.arange(0, 16, 2) / 16) / tensors["rope_freqs.weight"]
    torch.testing.assert_close(frequencies, dense.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gpt2", {}, "This is GPT2LMHeadModel"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("gemma2", {"head_dim": 32, "query_pre_attn_scalar": 7}, "query_pre_attn_scalar=7"),
        ("olmo3", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("olmoe", {"num_experts": 4, "norm_topk_prob": True}, "norm_topk_prob=True"),
    ],
)
def test_models_that_llama_cpp_would_get_wrong(tmp_path, family, settings, message):
    with pytest.raises(SettingsError, match=message):
        written(tmp_path, tiny_model(family, **settings))


def test_tokenizers_that_llama_cpp_would_get_wrong(tmp_path):
    save_packed(source := tmp_path / "a")
    edit_json(source / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    with pytest.raises(SettingsError, match="splits text in a way"):
        convert(source, tmp_path / "x.gguf", "gguf")
    for file in source.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ModelError, match="has no tokenizer"):
        convert(source, tmp_path / "x.gguf", "gguf")


def test_without_the_library(tmp_path, monkeypatch):
    save_packed(tmp_path / "a")
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: None if n == "gguf" else find(n, *a)
    )
    with pytest.raises(SettingsError, match=r"\.\[gguf\]"):
        convert(tmp_path / "a", tmp_path / "x.gguf", "gguf")


CARD = """---
license: apache-2.0
base_model: acme/Otter-1B
language: [en, de]
---
# A model
"""


def converted(source):
    summary = convert(source, file := source.parent / "x.gguf", "gguf")
    return summary["notes"], fields_of(file)


def fields_of(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_name_licence_base_model_and_sampling(tmp_path, encoding):
    save_packed(source := tmp_path / "Otter-Chat-v2")
    (source / "README.md").write_text(CARD, encoding, newline="\r\n")
    (source / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 20}')
    expected = {
        "general.type": "model",
        "general.name": "Otter Chat v2",
        "general.finetune": "Chat",
        "general.size_label": "108K",
        "general.license": "apache-2.0",
        "general.languages": ["en", "de"],
        "general.base_model.0.repo_url": "https://huggingface.co/acme/Otter-1B",
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
    }
    _, fields = converted(source)
    assert {name: fields[name] for name in expected} == expected


@pytest.mark.parametrize(
    "card", [b"---\nlicense: [mit\n---\n", b"---\nmodel_name: 2025-13-45\n---\n", b"\x00\xff\x01"]
)
def test_a_damaged_card_is_named_and_passed_over(tmp_path, card):
    save_packed(source := tmp_path / "otter")
    (source / "README.md").write_bytes(card)
    notes, fields = converted(source)
    assert any("README.md cannot be read" in note for note in notes)
    assert fields["general.name"] == "Otter"


def test_local_paths_and_odd_values_stay_out(tmp_path):
    save_packed(source := tmp_path / "models--acme--otter" / "snapshots" / ("0f" * 20))
    edit_json(source / "config.json", _name_or_path="C:\\Users\\secret\\model")
    (source / "generation_config.json").write_text('{"top_k": 40.0, "top_p": "all"}')
    (source / "README.md").write_text(
        "---\nmodel_name: /home/secret/run\nbase_model: /home/secret/base\nversion: 1.5\n"
        "datasets: [/secret, acme/fish]\nlicense: [mit, {}]\ntags: [7, [x], awq]\n---\n"
    )
    _, fields = converted(source)
    general = {name.removeprefix("general."): v for name, v in fields.items() if "general." in name}
    assert "secret" not in str(general).lower()
    assert (general["name"], general["organization"], general["version"]) == (
        "Otter",
        "Acme",
        "1.5",
    )
    assert (general["license"], general["tags"]) == ("mit", ["7", "awq"])
    assert (general["dataset.count"], general["sampling.top_k"]) == (1, 40)
    assert "sampling.top_p" not in general


def test_a_run_does_not_name_the_model_after_its_work_folder(tmp_path):
    source = save_tiny(tmp_path / "llama", num_hidden_layers=1)
    (source / "README.md").write_text(CARD)
    quantize(source, tmp_path / "out", format="gguf", effort="rtn")
    fields = fields_of(next((tmp_path / "out").glob("*.gguf")))
    assert (fields["general.name"], fields["general.license"]) == ("Llama", "apache-2.0")


def with_added_tokens(folder):
    """The last of them, for padding, is one past the embeddings."""
    save_packed(folder, tiny_model(vocab_size=260))
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<|fim|>", "<think>", "<unused0>"])
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_added_tokens_are_marked_and_spare_ones_left_out(tmp_path):
    with_added_tokens(tmp_path / "a")
    notes, fields = converted(tmp_path / "a")
    assert "Tokens for which the model has no embedding are left out: '[PAD]'." in notes
    assert fields["tokenizer.ggml.tokens"][257:] == ["<|fim|>", "<think>", "<unused0>"]
    control, defined = gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED
    assert fields["tokenizer.ggml.token_type"][257:] == [control, defined, control]
    assert "tokenizer.ggml.padding_token_id" not in fields


def test_another_models_tokenizer_is_refused(tmp_path):
    with pytest.raises(ModelError, match="belong to another model"):
        written(tmp_path, tiny_model(vocab_size=128))
