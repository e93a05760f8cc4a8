import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from runtime.checkpoints import (
    IDS,
    assert_same_output,
    edit_json,
    read_tensors,
    save_packed,
    write_tensors,
)
from tiny import FAMILIES, save_tiny, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from saliq.core.errors import ModelError, SettingsError
from saliq.layers.linear import PackedLinear
from saliq.runtime import load

DOWN = "model.layers.1.mlp.down_proj"


def load_exact(folder):
    return load(folder, torch.float32, "cpu")


def packed_names(model):
    return {name for name, module in model.named_modules() if isinstance(module, PackedLinear)}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("group_size", [32, 64, -1])
def test_the_model_equals_its_dense_form(tmp_path, family, group_size):
    dense = save_packed(tmp_path, tiny_model(family), group_size=group_size)
    model = load_exact(tmp_path)
    assert type(model) is type(dense)
    assert len(packed_names(model)) == (8 if family == "gpt2" else 14)
    assert not any(module.training for module in model.modules())
    assert not any(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])
    assert_same_output(model, dense)


def test_no_dense_weight_exists_during_or_after_loading(tmp_path):
    dense = save_packed(tmp_path, tiny_model(intermediate_size=1024))
    sizes = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    with Watch():
        model = load_exact(tmp_path)
    assert max(sizes) < 64 * 1024
    packed = sum(tensor.nbytes for tensor in model.get_submodule(DOWN).buffers())
    assert 64 * 1024 / 2 < packed < 64 * 1024 * 0.7
    assert model.get_memory_footprint() < dense.get_memory_footprint() / 4


def test_a_loaded_model_no_longer_needs_its_files(tmp_path):
    dense = save_packed(tmp_path, group_size=-1)
    model = load_exact(tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(len(Path(file.name).read_bytes())))
    assert_same_output(model, dense)


def test_shards_and_the_generation_config(tmp_path):
    dense = save_packed(tmp_path)
    write_tensors(tmp_path, read_tensors(tmp_path), shards=3)
    edit_json(tmp_path / "generation_config.json", repetition_penalty=1.25)
    model = load_exact(tmp_path)
    assert model.generation_config.repetition_penalty == 1.25
    assert_same_output(model, dense)


def test_a_tied_head_is_tied(tmp_path):
    dense = save_packed(tmp_path, tiny_model(tie_word_embeddings=True))
    model = load(tmp_path, "bfloat16", "cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_output(load_exact(tmp_path), dense)


@pytest.mark.parametrize("claims_tied", [False, True])
def test_a_packed_head(tmp_path, claims_tied):
    dense = save_packed(tmp_path, skip=())
    edit_json(tmp_path / "config.json", tie_word_embeddings=claims_tied)
    model = load_exact(tmp_path)
    assert "lm_head" in packed_names(model)
    assert_same_output(model, dense)


def test_the_tensors_decide_which_layers_are_packed(tmp_path):
    dense = save_packed(tmp_path, skip=("lm_head", DOWN))
    entry = {"quant_method": "awq", "group_size": 32, "version": "GEMM"}
    entry["modules_to_not_convert"] = ["q_proj"]
    edit_json(tmp_path / "config.json", quantization_config=entry)
    model = load_exact(tmp_path)
    assert type(model.get_submodule(DOWN)) is torch.nn.Linear
    assert len(packed_names(model)) == 13
    assert_same_output(model, dense)


def test_gpt2_as_it_is_on_the_hub(tmp_path):
    dense = save_packed(tmp_path, tiny_model("gpt2"))
    tensors = {name.removeprefix("transformer."): t for name, t in read_tensors(tmp_path).items()}
    write_tensors(tmp_path, tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    assert_same_output(load_exact(tmp_path), dense)
    model = load(tmp_path, "bfloat16", "cpu")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.transformer.h[0].attn.c_attn.weight.shape == (192, 64)


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification"])
def test_the_class_is_kept(tmp_path, auto):
    dense = save_packed(tmp_path, tiny_model(auto=getattr(transformers, auto)))
    model = load_exact(tmp_path)
    assert type(model) is type(dense)
    assert_same_output(model, dense)


def test_activation_scales_divide(tmp_path):
    dense = save_packed(tmp_path, tiny_model("starcoder2"))
    scales = torch.linspace(0.5, 2, 128)
    write_tensors(tmp_path, read_tensors(tmp_path) | {"model.layers.0.mlp.act.scales": scales})
    dense.model.layers[0].mlp.c_proj.weight.data /= scales
    assert_same_output(load_exact(tmp_path), dense)


@pytest.mark.parametrize("steps", [torch.float16, torch.bfloat16])
def test_steps_stored_as_float32(tmp_path, steps):
    dense = save_packed(tmp_path, steps=steps)
    tensors = read_tensors(tmp_path)
    write_tensors(tmp_path, tensors | {f"{DOWN}.scales": tensors[f"{DOWN}.scales"].float()})
    assert_same_output(load_exact(tmp_path), dense)


@pytest.mark.parametrize(("is_native", "expected"), [(True, torch.bfloat16), (False, torch.float)])
def test_the_default_dtype(tmp_path, monkeypatch, is_native, expected):
    save_packed(tmp_path, tiny_model(dtype=torch.bfloat16))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    assert load(tmp_path, device="cpu").dtype == expected


@pytest.mark.parametrize("dtype", ["int8", torch.float64, 16])
def test_an_unknown_dtype_is_refused(tmp_path, dtype):
    with pytest.raises(SettingsError, match="Use auto, float16"):
        load(tmp_path, dtype)


@pytest.mark.parametrize("steps", [torch.float16, torch.bfloat16])
def test_casts_leave_the_steps_alone(tmp_path, steps):
    dense = save_packed(tmp_path, steps=steps)
    model = load(tmp_path, "bf16", "cpu")
    layer = model.get_submodule(DOWN)
    for cast, dtype in [
        (model.half, torch.float16),
        (lambda: model.to(torch.bfloat16), torch.bfloat16),
        (model.float, torch.float32),
    ]:
        cast()
        assert (layer.weight.dtype, layer.weight.device.type) == (dtype, "cpu")
        assert model(IDS).logits.dtype == dtype
        assert_same_output(model, dense, tolerance=0.1)
    assert torch.equal(layer.weight + 0, dense.get_submodule(DOWN).weight)


@pytest.mark.parametrize(("family", "steps"), [("qwen2", torch.bfloat16), ("gpt2", torch.half)])
def test_saving_writes_the_same_checkpoint(tmp_path, family, steps):
    first, second = tmp_path / "first", tmp_path / "second"
    dense = save_packed(first, tiny_model(family), steps=steps)
    load_exact(first).save_pretrained(second)
    torch.testing.assert_close(read_tensors(second), read_tensors(first), atol=0, rtol=0)
    before, after = (json.loads((f / "config.json").read_text()) for f in (first, second))
    # Stock transformers cannot pack a Conv1D, and is made to stop.
    assert ("Conv1D" in after.pop("transformers_weights", "")) == (family == "gpt2")
    assert after == before
    assert_same_output(load_exact(second), dense)


def test_copies_and_state_dicts(tmp_path):
    dense = save_packed(tmp_path / "a")
    other = save_packed(tmp_path / "b", tiny_model(initializer_range=0.05))
    model = load_exact(tmp_path / "a")
    copied = copy.deepcopy(model)
    state = load_exact(tmp_path / "b").state_dict()
    copied.load_state_dict(state)
    assert_same_output(copied, other)
    assert_same_output(model, dense)
    del state[f"{DOWN}.qzeros"]
    with pytest.raises(RuntimeError, match=f"{DOWN}.qzeros"):
        copied.load_state_dict(state)


def test_reading_a_weight_leaves_it_packed(tmp_path):
    dense = save_packed(tmp_path).get_submodule(DOWN)
    layer = load_exact(tmp_path).get_submodule(DOWN)
    x = torch.randn(3, 128)
    torch.testing.assert_close(torch.nn.functional.linear(x, layer.weight), dense(x))
    assert isinstance(layer, PackedLinear)


def multiply_in_place(layer):
    layer.weight.data *= 1.01


def assign_data(layer):
    layer.weight.data = layer.weight * 1.01


def assign_parameter(layer):
    layer.weight = torch.nn.Parameter(layer.weight * 1.01)


@pytest.mark.parametrize("write", [multiply_in_place, assign_data, assign_parameter])
def test_writing_a_weight_makes_its_layer_float(tmp_path, write, caplog):
    dense = save_packed(tmp_path / "in")
    model = load_exact(tmp_path / "in")
    copied = copy.deepcopy(model)
    for each in (dense, model):
        write(each.get_submodule(DOWN))
    assert "become float layers" in caplog.text
    assert packed_names(copied) - packed_names(model) == {DOWN}
    assert model.config.quantization_config["modules_to_not_convert"] == [DOWN]
    assert "modules_to_not_convert" not in copied.config.quantization_config
    model.save_pretrained(tmp_path / "out")
    assert_same_output(load_exact(tmp_path / "out"), dense)


def test_gradients_reach_the_embeddings(tmp_path):
    models = save_packed(tmp_path), load_exact(tmp_path)
    for model in models:
        model(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(*(model.model.embed_tokens.weight.grad for model in models))


@pytest.mark.parametrize("family", FAMILIES)
def test_earlier_calls_leave_no_trace(tmp_path, family):
    dense = save_packed(tmp_path, tiny_model(family))
    model = load_exact(tmp_path)
    long, short = IDS[:1], IDS[1:, :7]
    expected = [dense.generate(ids, max_new_tokens=6)[0, -6:].tolist() for ids in (long, short)]
    assert_same_output(model, dense)
    for _ in range(2):
        assert model.generate(long, max_new_tokens=6)[0, -6:].tolist() == expected[0]
    batch = torch.cat([long, torch.nn.functional.pad(short, (13, 0))])
    replies = model.generate(batch, attention_mask=batch != 0, max_new_tokens=6)
    assert replies[:, -6:].tolist() == expected


def test_transformers_is_left_as_it_was(tmp_path, capfd):
    save_packed(tmp_path)
    capfd.readouterr()
    verbosity = transformers.logging.get_verbosity()
    quantizer = AUTO_QUANTIZER_MAPPING["awq"]
    load_exact(tmp_path)
    assert AUTO_QUANTIZER_MAPPING["awq"] is quantizer
    assert transformers.logging.get_verbosity() == verbosity
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "name",
    [f"{DOWN}.qweight", f"{DOWN}.qzeros", f"{DOWN}.scales", "model.norm.weight", "lm_head.weight"],
)
@pytest.mark.parametrize("damage", ["missing", "misshapen"])
def test_a_bad_tensor_is_named(tmp_path, name, damage):
    save_packed(tmp_path)
    tensors = read_tensors(tmp_path)
    half = tensors.pop(name).chunk(2)[0]
    write_tensors(tmp_path, tensors if damage == "missing" else tensors | {name: half})
    with pytest.raises(ModelError, match=f"{name} (is missing|in .* calls for)"):
        load_exact(tmp_path)


def test_steps_that_are_not_finite(tmp_path):
    save_packed(tmp_path)
    tensors = read_tensors(tmp_path)
    tensors[f"{DOWN}.scales"][0, 0] = torch.nan
    write_tensors(tmp_path, tensors)
    with pytest.raises(ModelError, match=f"{DOWN}.scales holds NaN"):
        load_exact(tmp_path)


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_bad_shard_is_named(tmp_path, damage):
    save_packed(tmp_path)
    write_tensors(tmp_path, read_tensors(tmp_path), shards=2)
    shard = tmp_path / "1.safetensors"
    shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ModelError, match=rf"1\.safetensors.* {damage}"):
        load_exact(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, "declares the format gptq"),
        ({"quantization_config": {"quant_method": "awq", "bits": 3}}, "bit width 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "format awq-gemv"),
        ({"quantization_config": {"quant_method": "awq", "group_size": 0}}, "group size 0"),
        ({"quantization_config": {"quant_method": "awq", "group_size": 48}}, "group size 48"),
        ({"quantization_config": {"quant_method": "awq", "group_size": 64}}, "group size 64, but"),
        ({"quantization_config": {"quant_method": "hqq"}}, "method 'hqq'"),
        ({"num_hidden_layers": 1}, "no such linear layer"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\..* is missing"),
    ],
)
def test_a_configuration_that_does_not_fit(tmp_path, changes, message):
    save_packed(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ModelError, match=message):
        load_exact(tmp_path)


def test_folders_that_hold_no_quantized_model(tmp_path):
    (tmp_path / "saliq-unfinished").mkdir()
    with pytest.raises(ModelError, match="unfinished"):
        load(tmp_path)
    dense = save_tiny(tmp_path / "dense")
    with pytest.raises(ModelError, match="not quantized"):
        load(dense)
    edit_json(dense / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(ModelError, match="no `qweight`"):
        load(dense)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 0.01), ("fp16", 0.02), ("bf16", 0.1)])
def test_on_a_gpu(tmp_path, family, dtype, tolerance):
    dense = save_packed(tmp_path, tiny_model(family))
    model = load(tmp_path, dtype)
    assert all(tensor.is_cuda for tensor in [*model.parameters(), *model.buffers()])
    assert_same_output(model, dense, tolerance)


@pytest.mark.gpu
def test_to_a_gpu_and_back(tmp_path):
    dense = save_packed(tmp_path / "first")
    model = load_exact(tmp_path / "first").to("cuda")
    assert model.get_submodule(DOWN).weight.is_cuda
    assert_same_output(model, dense, 0.01)
    model.save_pretrained(tmp_path / "second")
    assert_same_output(load_exact(tmp_path / "second"), dense)
    assert_same_output(model.cpu(), dense)
