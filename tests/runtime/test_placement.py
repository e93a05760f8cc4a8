"""Other formats, and models spread over devices and the disk."""

import psutil
import pytest
import torch
from runtime.checkpoints import IDS, assert_same_output, limit_memory, read_tensors, save_packed
from runtime.test_experts import save_packed_experts
from tiny import tiny_model
from transformers.integrations import accelerate

import saliq
from saliq.core.errors import ResourceError, SettingsError
from saliq.layers.linear import PackedLinear


def offloaded(model):
    return {n for n, m in model.named_modules() if isinstance(m, PackedLinear) and m.offloaded}


def assert_nothing_is_meta(model):
    assert not any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])


def save_family(folder, family):
    if family == "gpt_oss":
        return save_packed_experts(folder, family)
    return save_packed(folder, tiny_model(family))


@pytest.mark.parametrize("format", ["awq-gemv", "awq-gemv-fast", "compressed-tensors", "gptq"])
def test_every_format_loads_and_saves_as_gemm(tmp_path, format):
    dense = save_packed(tmp_path / "awq", tiny_model("qwen2"))
    saliq.convert(tmp_path / "awq", tmp_path / "other", format=format)
    model = saliq.load(tmp_path / "other", "float32", "cpu")
    assert_same_output(model, dense)
    model.save_pretrained(tmp_path / "back")
    torch.testing.assert_close(
        *(read_tensors(tmp_path / f) for f in ("awq", "back")), atol=0, rtol=0
    )
    assert_same_output(saliq.load(tmp_path / "back", "float32", "cpu"), dense)


def test_a_lone_file_takes_the_rest_from_its_models_folder(tmp_path):
    dense = save_packed(tmp_path / "awq", tiny_model(tie_word_embeddings=True))
    saliq.convert(tmp_path / "awq", tmp_path / "w-v2.pt", format="llm-awq")
    (tmp_path / "awq" / "generation_config.json").write_text('{"repetition_penalty": 1.5}')
    model = saliq.load(tmp_path / "w-v2.pt", "float32", "cpu", model=tmp_path / "awq")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.repetition_penalty == 1.5
    assert_same_output(model, dense, 0.01)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
def test_everything_on_the_disk(tmp_path, family):
    dense = save_family(tmp_path / "in", family)
    model = saliq.load(tmp_path / "in", "fp32", device_map="disk", offload_folder=tmp_path / "off")
    assert offloaded(model)
    for _ in range(2):
        assert_nothing_is_meta(model)
        assert_same_output(model, dense)
    assert not any((tmp_path / "off").iterdir())
    with pytest.warns(UserWarning, match="offloaded modules"):
        model.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(*(read_tensors(tmp_path / f) for f in ("in", "out")), atol=0, rtol=0)


def test_a_memory_limit_counts_packed_layers_at_their_size(tmp_path):
    dense = save_packed(tmp_path, tiny_model(num_hidden_layers=8))
    size = saliq.load(tmp_path, "float32", "cpu").get_memory_footprint()
    assert not offloaded(saliq.load(tmp_path, "float32", max_memory={"cpu": 2 * size}))
    limits = {"cpu": size * 3 // 4}
    model = saliq.load(tmp_path, "float32", max_memory=limits, offload_folder=tmp_path / "off")
    assert "model.layers.7.mlp.up_proj" in offloaded(model)
    assert "model.layers.0.mlp.up_proj" not in offloaded(model)
    assert_nothing_is_meta(model)
    assert torch.equal(*(each.generate(IDS, max_new_tokens=4) for each in (model, dense)))


def test_impossible_placements(tmp_path):
    save_packed(tmp_path)
    for options, message in [
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"device_map": "everywhere"}, "Unknown device"),
        ({"device_map": {"": 99}}, "not available"),
        ({"max_memory": {"cpu": "a lot"}}, "no size"),
    ]:
        with pytest.raises(SettingsError, match=message):
            saliq.load(tmp_path, **options)
    with pytest.raises(ResourceError, match="cannot be offloaded"):
        saliq.load(tmp_path, device_map="disk", offload_folder=tmp_path / "config.json")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "gpt_oss"])
@pytest.mark.parametrize("host", ["cpu", "disk"])
def test_offloaded_from_a_gpu(tmp_path, family, host):
    dense = save_family(tmp_path / "in", family)
    targets = {"model.layers.1": host, "lm_head": host, "model.norm": host}
    targets |= dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    model = saliq.load(tmp_path / "in", "fp32", device_map=targets, offload_folder=tmp_path / "off")
    for _ in range(2):
        assert_same_output(model, dense, 0.02)
        assert_nothing_is_meta(model)
        assert model.lm_head.weight.is_cpu
    assert {name.split(".")[2] for name in offloaded(model)} == {"1"}
    for name in offloaded(model):
        assert all(tensor.is_cpu for tensor in model.get_submodule(name).buffers())
    assert model.generate(IDS.cuda(), max_new_tokens=2).shape == (2, 22)
    model.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(*(read_tensors(tmp_path / f) for f in ("in", "out")), atol=0, rtol=0)


@pytest.mark.gpu
def test_a_limit_on_the_gpu(tmp_path):
    dense = save_packed(tmp_path, tiny_model(num_hidden_layers=8, tie_word_embeddings=True))
    model = saliq.load(tmp_path, "float32", max_memory={0: "200KB", "cpu": "1GiB"})
    assert 0 < len(offloaded(model)) < 8 * 7
    assert_same_output(model, dense, 0.02)


def test_what_a_container_cannot_hold_goes_to_the_disk(tmp_path, monkeypatch):
    reference = save_packed(tmp_path / "model")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    machine = {"cpu": psutil.virtual_memory().available}
    monkeypatch.setattr(accelerate, "get_max_memory", lambda given=None: dict(given or machine))
    limit_memory(monkeypatch, 150_000)
    model = saliq.load(tmp_path / "model", "float32", device_map="auto", offload_folder=tmp_path)
    assert "disk" in model.hf_device_map.values()
    assert_same_output(model, reference)
