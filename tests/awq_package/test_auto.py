"""`AutoAWQForCausalLM`."""

import json
import shutil

import pytest
import torch
import transformers
from crashes import ctrl_c_once_written
from runtime.checkpoints import IDS, assert_same_output, edit_json, save_packed
from tiny import save_tiny, tiny_model, tiny_tokenizer
from transformers import AutoModelForCausalLM, PreTrainedModel

import saliq
from awq import AutoAWQForCausalLM
from awq.models._config import AwqConfig
from saliq.conversion.packed import open_packed
from saliq.core.errors import ModelError, OutputError, SettingsError
from saliq.layers.linear import PackedLinear
from saliq.runtime.loading import SavedModel

CONFIG = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
TEXTS = ["The quick brown fox jumps over the lazy dog, twice.", "def f(x):\n    return 2 * x + 1"]


def quantize(model, config=CONFIG, **options):
    model.quantize(tiny_tokenizer(), config, calib_data=TEXTS, **options)
    return model


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device)).logits.float().cpu()


def relative_error(model, reference):
    expected = logits(reference)
    return (logits(model) - expected).norm() / expected.norm()


def weight_files(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.safetensors")}


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(SavedModel, "load_folder", lambda *_, **__: pytest.fail("It was loaded."))


def test_three_bits_are_written_as_compressed_tensors(source, tmp_path):
    model = quantize(AutoAWQForCausalLM.from_pretrained(source), CONFIG | {"w_bit": 3})
    model.save_quantized(tmp_path)
    assert open_packed(tmp_path).widths == {3: 14}
    again = AutoAWQForCausalLM.from_quantized(tmp_path)
    assert again.quant_config.w_bit == 3
    assert relative_error(again, model) < 0.01  # It runs in float16.


def test_quantizing_never_loads_the_model(source, tmp_path, jobs, no_loading):
    model = AutoAWQForCausalLM.from_pretrained(source, device_map="auto", rms_norm_eps=2e-6)
    model.eval().to("cpu")
    assert (model.model_type, model.is_quantized, model.processor) == ("llama", False, None)
    model.model.config.note = "before"
    quantize(model)
    model.config.rope_parameters["rope_theta"] = 5e4
    model.model.generation_config.max_new_tokens = 7
    model.save_quantized(f"{tmp_path}/out/")

    config = stored_config(tmp_path / "out")
    assert (config["note"], config["rms_norm_eps"], config["use_cache"]) == ("before", 2e-6, True)
    assert config["rope_parameters"]["rope_theta"] == 5e4
    assert config["quantization_config"]["group_size"] == 32
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").max_new_tokens == 7
    report = json.loads((tmp_path / "out" / "saliq-report.json").read_text())
    assert report["recipe"]["effort"] == "standard"
    assert model.is_quantized
    assert not any(jobs.iterdir())


@pytest.mark.parametrize(
    "touch",
    [
        lambda model: model(IDS),
        lambda model: next(model.parameters()),
        lambda model: model.state_dict()["model.lm_head.weight"],
        lambda model: model.model.model.layers,
        lambda model: isinstance(model.model, PreTrainedModel) or pytest.fail("Not a model."),
        lambda model: model.half(),
    ],
)
def test_any_other_touch_loads_it(source, touch):
    model = AutoAWQForCausalLM.from_pretrained(source)
    model.config.note = "kept"
    touch(model)
    assert type(model.model) is transformers.LlamaForCausalLM
    assert model.model.config.note == "kept"


def test_the_result_runs_before_and_after_saving(source, tmp_path):
    model = AutoAWQForCausalLM.from_pretrained(source, torch_dtype=torch.float32)
    original = logits(model)
    before = logits(quantize(model))
    assert 0 < (before - original).norm() / original.norm() < 0.5
    assert isinstance(model.model.model.layers[0].mlp.up_proj, PackedLinear)
    for name in ("first", "second", "second"):
        model.save_quantized(tmp_path / name)
        assert stored_config(tmp_path / name)["dtype"] == "float16"
        assert torch.equal(logits(saliq.load(tmp_path / name, torch.float32, "cpu")), before)
    assert model.generate(IDS, max_new_tokens=2).shape == (2, 22)


@pytest.mark.parametrize("how", ["changed", "replaced"])
@pytest.mark.slow
def test_weights_changed_in_memory_are_what_is_quantized(source, tmp_path, how):
    model = AutoAWQForCausalLM.from_pretrained(source)
    if how == "replaced":
        model.model = AutoModelForCausalLM.from_pretrained(source)
    model.model.lm_head.weight.data[5] = 0.25
    quantize(model).save_quantized(tmp_path / "out")
    assert (saliq.load(tmp_path / "out").lm_head.weight[5] == 0.25).all()

    model.model.lm_head.weight.data[6] = 0.5
    model.save_quantized(tmp_path / "out")
    assert (saliq.load(tmp_path / "out").lm_head.weight[6] == 0.5).all()


@pytest.mark.slow
def test_a_rerun_resumes_to_the_same_bytes(source, tmp_path, capfd):
    quantize(AutoAWQForCausalLM.from_pretrained(source)).save_quantized(tmp_path / "unbroken")
    with ctrl_c_once_written("block-00000.json"):
        quantize(AutoAWQForCausalLM.from_pretrained(source))
    quantize(AutoAWQForCausalLM.from_pretrained(source)).save_quantized(tmp_path / "resumed")
    assert "Resuming after block 1 of 2" in capfd.readouterr().err
    assert weight_files(tmp_path / "resumed") == weight_files(tmp_path / "unbroken")


@pytest.mark.parametrize(("size", "is_kept"), [("120GiB", True), ("100KB", False)])
@pytest.mark.slow
def test_a_memory_limit_holds_unless_it_cannot(source, caplog, size, is_kept):
    assert quantize(
        AutoAWQForCausalLM.from_pretrained(source, max_memory={"cpu": size})
    ).is_quantized
    assert ("without the limit" in caplog.text) != is_kept


@pytest.mark.slow
def test_a_source_that_changed_since_is_quantized_afresh(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    quantize(AutoAWQForCausalLM.from_pretrained(folder))
    other = tiny_model(dtype=torch.float16, max_position_embeddings=32, initializer_range=0.05)
    save_tiny(folder, model=other)
    model = quantize(AutoAWQForCausalLM.from_pretrained(folder, torch_dtype="float16"))
    assert torch.equal(model.model.lm_head.weight, other.lm_head.weight)


def test_saving_over_another_model_keeps_only_the_users_files(source, tmp_path):
    out = save_tiny(tmp_path / "out", hidden_size=32)
    edit_json(out / "tokenizer_config.json", chat_template="mine")
    (out / "notes.txt").write_text("mine")
    model = quantize(AutoAWQForCausalLM.from_pretrained(source))
    for refused in (source, out / "notes.txt", out / "notes.txt" / "inner"):
        with pytest.raises(OutputError):
            model.save_quantized(refused)
    model.save_quantized(out)
    assert saliq.load(out).config.hidden_size == 64
    assert "mine" in (out / "tokenizer_config.json").read_text()
    assert (out / "notes.txt").read_text() == "mine"


def test_an_edited_entry_cannot_contradict_the_weights(source, tmp_path, caplog):
    model = AutoAWQForCausalLM.from_pretrained(source)
    quantize(model, CONFIG | {"modules_to_not_convert": ["down", "visual"]})
    assert "'visual' in modules_to_not_convert matches no module" in caplog.text
    edited = transformers.AwqConfig(group_size=128).to_dict() | {"note": 1}
    model.model.config.quantization_config = edited
    model.save_quantized(tmp_path / "out")
    entry = stored_config(tmp_path / "out")["quantization_config"]
    assert (entry["group_size"], entry["note"]) == (32, 1)
    assert "its group_size stays" in caplog.text
    assert "model.layers.1.mlp.down_proj" in entry["modules_to_not_convert"]
    assert len(open_packed(tmp_path / "out").layers) == 12


@pytest.mark.parametrize(
    "given",
    [
        CONFIG,
        {"bits": 4, "group_size": 32, "do_fuse": False},
        AwqConfig(q_group_size=32),
        transformers.AwqConfig(group_size=32),
    ],
)
def test_every_form_of_the_settings(given):
    assert AwqConfig.from_dict(given) == AwqConfig("awq", True, 32, 4, "gemm", None)


@pytest.mark.parametrize("version", ["GEMV", "gemv_fast", "Marlin"])
def test_other_layouts(tmp_path, version):
    folder = save_tiny(tmp_path / "in", num_key_value_heads=4, num_hidden_layers=1)
    config = CONFIG | {"version": version, "zero_point": version != "Marlin"}
    quantize(AutoAWQForCausalLM.from_pretrained(folder), config).save_quantized(tmp_path / "out")
    assert open_packed(tmp_path / "out").format.name == f"awq-{version.lower().replace('_', '-')}"
    model = AutoAWQForCausalLM.from_quantized(tmp_path / "out")
    assert model.quant_config.version == version.lower()
    assert relative_error(model, AutoModelForCausalLM.from_pretrained(folder)) < 0.5


@pytest.mark.slow
def test_export_compatible_then_pack(source, tmp_path):
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model = AutoAWQForCausalLM.from_pretrained(source)
    quantize(model, export_compatible=True, apply_clip=False).save_quantized(tmp_path / "out")
    assert "quantization_config" not in stored_config(tmp_path / "out")
    scaled = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    norms = [each.model.layers[0].input_layernorm.weight for each in (scaled, original)]
    assert not torch.allclose(*norms, rtol=0.05)
    assert relative_error(scaled, original) < 0.01

    model.pack()
    model.save_quantized(tmp_path / "out")
    quantize(AutoAWQForCausalLM.from_pretrained(source)).save_quantized(tmp_path / "direct")
    assert weight_files(tmp_path / "out") == weight_files(tmp_path / "direct")
    with pytest.raises(ModelError, match="only once"):
        model.pack()


def test_from_quantized(tmp_path, caplog):
    dense = save_packed(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "awq_model.safetensors")
    for _ in range(2):
        model = AutoAWQForCausalLM.from_quantized(
            tmp_path, "awq_model.safetensors", use_exllama_v2=True, batch_size=4, max_new_tokens=9
        )
    assert caplog.text.count("use_exllama_v2, batch_size") == 1
    assert (model.is_quantized, model.dtype) == (True, torch.float16)
    assert model.quant_config.q_group_size == 32
    assert_same_output(model, dense, 0.03)
    assert "fuse_layers" not in caplog.text
    options = {"torch_dtype": "float32", "device_map": "cpu", "fuse_layers": True}
    exact = AutoAWQForCausalLM.from_quantized(tmp_path, **options)
    assert "fuse_layers" in caplog.text
    assert_same_output(exact, dense)
    for given in (exact, exact.model):
        pipe = transformers.pipeline("text-generation", given, tokenizer=tiny_tokenizer())
        assert pipe("Hi", max_new_tokens=2)[0]["generated_text"].startswith("Hi")


def test_mistakes_are_refused_before_any_work(source, tmp_path, jobs, no_loading):
    load = AutoAWQForCausalLM.from_pretrained
    with pytest.raises(TypeError, match="Did you mean 'device_map'"):
        load(source, device_mapp="auto")
    with pytest.raises(SettingsError, match="no size"):
        load(source, max_memory={"cpu": "plenty"})
    with pytest.raises(TypeError, match="Did you mean 'max_calib_samples'"):
        quantize(load(source), max_calib_sample=4)
    with pytest.raises(TypeError, match="Did you mean 'q_group_size'"):
        quantize(load(source), {"q_groupsize": 32})
    for change, message in [
        ({"version": "gemn"}, "one of gemm"),
        ({"zero_point": "false"}, "type bool"),
        ({"w_bit": 3, "version": "gemv"}, "4 bits"),
        ({"q_group_size": 128}, "does not divide"),
    ]:
        with pytest.raises(SettingsError, match=message):
            quantize(load(source), CONFIG | change)
    with pytest.raises(ModelError, match="not quantized yet"):
        load(source).save_quantized(tmp_path / "out")
    with pytest.raises(ModelError, match="not quantized"):
        AutoAWQForCausalLM.from_quantized(source)
    edit_json(save_tiny(tmp_path / "odd") / "config.json", model_type="unheard_of")
    with pytest.raises(TypeError, match="unheard_of"):
        load(tmp_path / "odd")
    assert not jobs.exists()
