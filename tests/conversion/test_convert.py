"""What conversions keep, state and refuse."""

import json
import weakref

import pytest
import torch
import transformers
from conversion.samples import (
    DOWN,
    LOSSLESS,
    WIDE,
    all_tensors,
    assert_same_tensors,
    config_of,
    edit_entry,
    edit_tensors,
    make_legacy_entry,
    quantized,
    save_scaled_neox,
    snapshot,
)
from gguf import GGUFReader
from runtime.checkpoints import assert_same_output, edit_json, read_tensors, save_packed
from runtime.test_experts import save_packed_experts
from tiny import save_tiny, tiny_model
from tiny_falcon import make_legacy, tiny_falcon
from tiny_vila import save_tiny_vila
from tiny_vlm import save_tiny_vlm
from typer.testing import CliRunner

import saliq
from saliq import ModelError, SettingsError, convert
from saliq.cli import app
from saliq.conversion import staging as shards
from saliq.conversion.packed import PackedCheckpoint, open_packed
from saliq.core.names import SCALES_FILE


def load_stock(folder, auto=transformers.AutoModelForCausalLM):
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("format", LOSSLESS)
@pytest.mark.parametrize(
    ("family", "group_size", "tied"),
    [
        ("qwen2", 32, True),
        pytest.param("llama", -1, False, marks=pytest.mark.slow),
        pytest.param("gpt2", 64, True, marks=pytest.mark.slow),
    ],
)
def test_there_and_back_keeps_every_bit(tmp_path, format, family, group_size, tied):
    model = tiny_model(family, dtype=torch.half, tie_word_embeddings=tied)
    save_packed(tmp_path / "a", model, group_size=group_size)
    there = convert(tmp_path / "a", tmp_path / "b", format)
    back = convert(tmp_path / "b", tmp_path / "c")
    assert (there["losses"], back["losses"], back["source_format"]) == ([], [], format)
    if (format, group_size) == ("gptq", -1):  # Stored as groups, which gptqmodel reads rightly.
        assert_same_output(
            saliq.load(tmp_path / "c", "float32"), saliq.load(tmp_path / "a", "float32")
        )
    else:
        assert config_of(tmp_path / "c")["quantization_config"]["group_size"] == group_size
        assert_same_tensors(tmp_path / "c", tmp_path / "a")
    assert (tmp_path / "c/tokenizer.json").read_bytes() == (
        tmp_path / "a/tokenizer.json"
    ).read_bytes()
    assert not (tmp_path / "c/quantize_config.json").exists()


@pytest.mark.parametrize("format", LOSSLESS)
def test_formats_are_told_by_their_content_and_run(tmp_path, format):
    dense = save_packed(tmp_path / "a", group_size=64)
    convert(tmp_path / "a", tmp_path / "b", format)
    assert_same_output(saliq.load(tmp_path / "b", "float32", "cpu"), dense)
    edit_json(tmp_path / "b/config.json", quantization_config=None)
    (tmp_path / "b/quantize_config.json").unlink(missing_ok=True)
    packed = open_packed(tmp_path / "b")
    assert (packed.format.name, packed.scheme.group_size) == (format, 64)
    assert torch.equal(packed.read(DOWN).dequantize(), dense.get_submodule(DOWN).weight)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("wide"), dtype=torch.half, **WIDE)


@pytest.fixture(scope="module")
def symmetric(tmp_path_factory, wide):
    return quantized(tmp_path_factory.mktemp("symmetric"), wide, symmetric=True)


@pytest.mark.slow
@pytest.mark.parametrize("format", [*LOSSLESS, "awq-marlin"])
def test_a_symmetric_grid_stays_one(tmp_path, symmetric, format):
    convert(symmetric, tmp_path / "b", format)
    assert convert(tmp_path / "b", tmp_path / "c")["symmetric"]
    assert_same_tensors(tmp_path / "c", symmetric)
    # vLLM keeps its fast kernels for this, and SGLang reads nothing else.
    assert config_of(tmp_path / "c")["quantization_config"]["zero_point"] is True
    assert (tmp_path / "c" / SCALES_FILE).read_bytes() == (symmetric / SCALES_FILE).read_bytes()


@pytest.mark.parametrize("format", [*LOSSLESS[1:], "awq-marlin", "gguf", "dense"])
def test_quantize_writes_what_convert_would(tmp_path, wide, symmetric, format):
    report = saliq.quantize(
        wide, tmp_path / "a", effort="rtn", symmetric=True, format=format, progress=False
    )
    summary = convert(symmetric, tmp_path / "b", format)
    assert report["size"] == summary["size"]
    assert_same_tensors(tmp_path / "a", tmp_path / "b")
    assert report["files"].keys() == summary["files"].keys()
    # Blocks that are solved in the result's layout lie in the file one after another.
    shards = "model" if format == "compressed-tensors" else ()
    names = {name for name in summary["files"] if not name.startswith(shards)}
    for name in names:
        # torch gives each archive a random identifier, and GGUF holds its source's name.
        if not name.endswith((".pt", ".gguf")):
            assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()
    if format == "gguf":
        ours, converted = (GGUFReader(next(tmp_path.glob(f"{n}/*.gguf"))) for n in "ab")
        assert [t.data.tobytes() for t in ours.tensors] == [
            t.data.tobytes() for t in converted.tensors
        ]
        assert ours.fields["general.name"].contents().lower() == wide.name.lower()
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path / "a")], catch_exceptions=False)
    assert ("Plan " if format == "dense" else f"Format        {format}") in shown.output


def test_quantize_refuses_an_unfit_format_before_any_work(tmp_path, wide):
    with pytest.raises(SettingsError, match="--symmetric"):
        quantized(tmp_path / "a", wide, format="awq-marlin")
    with pytest.raises(SettingsError, match="Its GPU kernels take"):
        quantized(tmp_path / "a", wide, group_size=16, target="vllm")
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("symmetric", [False, True])
def test_codes_that_stay_in_compressed_tensors_are_not_unpacked(tmp_path, monkeypatch, symmetric):
    monkeypatch.delattr(PackedCheckpoint, "read")
    source = save_tiny(tmp_path / "source")
    first = quantized(tmp_path / "a", source, bits=3, symmetric=symmetric)
    convert(first, tmp_path / "b", "compressed-tensors")
    assert_same_tensors(tmp_path / "b", first)
    steps = all_tensors(first)[f"{DOWN}.weight_scale"]
    edit_tensors(tmp_path / "b", {f"{DOWN}.weight_scale": steps * torch.nan})
    with pytest.raises(ModelError, match="holds NaN"):
        convert(tmp_path / "b", tmp_path / "c", "compressed-tensors")


def test_zero_points_are_never_dropped_on_a_declaration(tmp_path):
    save_packed(tmp_path / "a", tiny_model(**WIDE))
    edit_entry(tmp_path / "a", zero_point=False)
    with pytest.raises(SettingsError, match="has zero points"):
        convert(tmp_path / "a", tmp_path / "b", "awq-marlin")
    convert(tmp_path / "a", tmp_path / "b", "compressed-tensors")
    assert f"{DOWN}.weight_zero_point" in all_tensors(tmp_path / "b")


def test_gptq_mirrors_a_zero_point_of_0(tmp_path):
    model = tiny_model()
    model.get_submodule(DOWN).weight.data[:3].abs_()
    save_packed(tmp_path / "a", model)
    summary = convert(tmp_path / "a", tmp_path / "b", "gptq")
    assert any("12 groups" in note for note in summary["notes"])
    assert (all_tensors(tmp_path / "b")[f"{DOWN}.scales"] < 0).sum() == 12
    convert(tmp_path / "b", tmp_path / "c")
    assert_same_tensors(tmp_path / "c", tmp_path / "a")


def test_gptq_as_autogptq_left_it(tmp_path):
    """A lone file, the entry beside the config, no `g_idx`, and a zero bias in every layer."""
    save_packed(tmp_path / "a")
    convert(tmp_path / "a", old := tmp_path / "b", "gptq")
    edit_tensors(old, {f"{DOWN}.g_idx": None, f"{DOWN}.bias": torch.zeros(64).half()})
    edit_json(old / "config.json", quantization_config=None)
    (old / "model.safetensors").rename(old / "gptq_model-4bit-32g.safetensors")
    convert(old, tmp_path / "c")
    assert_same_tensors(tmp_path / "c", tmp_path / "a")


def test_reordered_inputs_are_refused_where_there_is_no_index(tmp_path):
    save_packed(tmp_path / "a")
    convert(tmp_path / "a", tmp_path / "b", "gptq")
    edit_tensors(tmp_path / "b", {f"{DOWN}.g_idx": torch.arange(128, dtype=torch.int32) % 4})
    with pytest.raises(SettingsError, match="awq cannot hold reordered"):
        convert(tmp_path / "b", tmp_path / "c", "awq")


def test_steps_that_float16_cannot_hold(tmp_path, caplog):
    save_packed(tmp_path / "a", steps=torch.bfloat16)
    steps = read_tensors(tmp_path / "a")[f"{DOWN}.scales"]
    assert convert(tmp_path / "a", tmp_path / "exact")["losses"] == []

    edit_tensors(tmp_path / "a", {f"{DOWN}.scales": steps.fill_(2.5 * 2**-24)})
    assert convert(tmp_path / "a", tmp_path / "b", "llm-awq")["losses"] == []
    (loss,) = convert(tmp_path / "a", tmp_path / "c")["losses"]
    assert "by up to 3 of a step" in loss  # 15 times a fifth
    assert loss in caplog.text

    edit_tensors(tmp_path / "a", {f"{DOWN}.scales": steps.fill_(1e5)})
    with pytest.raises(SettingsError, match=f"steps of {DOWN} are too large"):
        convert(tmp_path / "a", tmp_path / "d")


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "bloom"])
def test_dense_loads_in_stock_transformers(tmp_path, family):
    dense = save_packed(tmp_path / "a", tiny_model(family))
    assert convert(tmp_path / "a", tmp_path / "b", "dense")["losses"] == []
    assert "quantization_config" not in config_of(tmp_path / "b")
    loaded = load_stock(tmp_path / "b").state_dict()
    torch.testing.assert_close(loaded, dense.state_dict(), atol=0, rtol=0)


def test_dense_states_its_rounding(tmp_path):
    save_packed(tmp_path / "a")
    (loss,) = convert(tmp_path / "a", tmp_path / "b", "dense", dtype=torch.bfloat16)["losses"]
    assert "rounded to bfloat16" in loss
    assert {tensor.dtype for tensor in all_tensors(tmp_path / "b").values()} == {torch.bfloat16}
    assert load_stock(tmp_path / "b").dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_experts(tmp_path, family):
    dense = save_packed_experts(tmp_path / "a", family)
    # With zero points, vLLM would run gpt-oss wrongly as compressed-tensors.
    convert(
        tmp_path / "a", tmp_path / "b", "awq-gemv" if family == "gpt_oss" else "compressed-tensors"
    )
    convert(tmp_path / "b", tmp_path / "c")
    assert_same_tensors(tmp_path / "c", tmp_path / "a")
    convert(tmp_path / "b", tmp_path / "d", "dense")
    loaded = load_stock(tmp_path / "d").state_dict()
    torch.testing.assert_close(loaded, dense.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_a_vision_language_model_keeps_its_spelling(tmp_path, family):
    quantized(tmp_path / "a", source := save_tiny_vlm(tmp_path / "float", family))
    assert convert(tmp_path / "a", tmp_path / "b", "compressed-tensors")["warnings"] == []
    assert convert(tmp_path / "b", tmp_path / "c", target="vllm")["warnings"] == []
    assert_same_tensors(tmp_path / "c", tmp_path / "a")
    floats = config_of(tmp_path / "c")["quantization_config"]["modules_to_not_convert"]
    towers = {name.removeprefix("model.") == name for name in floats if "vis" in name}
    assert towers == {True, False}
    convert(tmp_path / "c", tmp_path / "d", "dense")
    assert all_tensors(tmp_path / "d").keys() == all_tensors(source).keys()
    dense = load_stock(tmp_path / "d", transformers.AutoModelForImageTextToText)
    assert_same_output(saliq.load(tmp_path / "a", "float32", "cpu"), dense)


def test_vila_keeps_all_but_its_language_model(tmp_path):
    source = quantized(tmp_path / "a", save_tiny_vila(tmp_path / "float"))
    convert(source, tmp_path / "b", "gptq")
    for part in ("vision_tower", "mm_projector"):
        assert [*snapshot(tmp_path / "b" / part).values()] == [*snapshot(source / part).values()]
    assert config_of(tmp_path / "b")["llm_cfg"] == config_of(tmp_path / "b/llm")
    assert open_packed(tmp_path / "b").format.name == "gptq"
    convert(tmp_path / "b", tmp_path / "c")
    assert_same_tensors(tmp_path / "c/llm", source / "llm")


def test_a_packed_head_is_declared_and_untied(tmp_path):
    dense = save_packed(tmp_path / "a", tiny_model(vocab_size=320), skip=())
    edit_json(tmp_path / "a/config.json", tie_word_embeddings=True)
    convert(tmp_path / "a", tmp_path / "b", target="vllm")
    assert config_of(tmp_path / "b")["quantization_config"]["lm_head"] is True
    convert(tmp_path / "a", tmp_path / "c", "dense")
    assert_same_output(load_stock(tmp_path / "c"), dense)


def test_activation_scales_of_one_follow_the_target(tmp_path):
    save_packed(tmp_path / "a", tiny_falcon())
    make_legacy_entry(make_legacy(tmp_path / "a"))
    convert(tmp_path / "a", tmp_path / "b")
    assert config_of(tmp_path / "b")["model_type"] == "falcon"
    assert not (tmp_path / "b/quant_config.json").exists()
    added = {k: t for k, t in all_tensors(tmp_path / "b").items() if k.endswith("act.scales")}
    ones = {f"transformer.h.{i}.mlp.act.scales": torch.ones(256).half() for i in range(2)}
    torch.testing.assert_close(added, ones)
    convert(tmp_path / "b", tmp_path / "c", target="vllm")
    assert_same_tensors(tmp_path / "c", tmp_path / "a")


def test_real_activation_scales_are_kept_folded_or_refused(tmp_path):
    dense = save_scaled_neox(tmp_path / "a")
    convert(tmp_path / "a", tmp_path / "b.pt", "llm-awq")
    convert(tmp_path / "b.pt", tmp_path / "c", model=tmp_path / "a")
    assert_same_tensors(tmp_path / "c", tmp_path / "a")
    convert(tmp_path / "a", tmp_path / "d", "dense")
    assert_same_output(load_stock(tmp_path / "d"), dense)
    for options in ({"target": "vllm"}, {"format": "gptq"}, {"format": "compressed-tensors"}):
        with pytest.raises(SettingsError, match=r"layers\.0\.mlp\.act\.scales rescales"):
            convert(tmp_path / "a", tmp_path / "e", **options)


@pytest.mark.parametrize("mmap", [False, True])
def test_llm_awq_gets_the_whole_state_dict(tmp_path, mmap):
    """Even from a checkpoint that leaves out the prefix and the tied head, as BLOOM's do."""
    dense = save_packed(tmp_path / "a", tiny_model("bloom", dtype=torch.bfloat16))
    stored = read_tensors(tmp_path / "a")
    bare = {key.removeprefix("transformer."): tensor for key, tensor in stored.items()}
    edit_tensors(tmp_path / "a", dict.fromkeys(stored) | bare)
    convert(tmp_path / "a", tmp_path / "new/x-v2.pt", "llm-awq")
    state = torch.load(tmp_path / "new/x-v2.pt", weights_only=True, mmap=mmap)
    expected = {key.replace("qzeros", "scaled_zeros") for key in stored} | {"lm_head.weight"}
    assert state.keys() == expected | {f"transformer.h.{i}.mlp.gelu_impl.scales" for i in range(2)}
    assert torch.equal(state["lm_head.weight"], dense.lm_head.weight)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["x-v2.pt"]


@pytest.mark.parametrize("generation", ["awq", "awq-gemv", "llm-awq"])
def test_every_generation_of_llm_awq_is_read(tmp_path, generation):
    model = tiny_model(tie_word_embeddings=True)
    save_packed(tmp_path / "a", model, group_size=64)
    convert(tmp_path / "a", tmp_path / "b", generation)
    written = open_packed(tmp_path / "b").checkpoint
    state = written.read(written.tensors)
    torch.save(state | {"lm_head.weight": state["model.embed_tokens.weight"]}, tmp_path / "w.pt")
    with pytest.raises(ModelError, match="Add --model"):
        convert(tmp_path / "w.pt", tmp_path / "c")
    convert(tmp_path / "w.pt", tmp_path / "c", model=save_tiny(tmp_path / "float", model=model))
    assert_same_tensors(tmp_path / "c", tmp_path / "a")


def test_a_model_with_its_own_code_converts_without_running_it(tmp_path):
    save_packed(tmp_path / "a", skip=("lm_head", "o_proj"))
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(tmp_path / "a/config.json", model_type="own", auto_map=code)
    (tmp_path / "a/own.py").write_text("raise AssertionError")
    convert(tmp_path / "a", tmp_path / "b", "compressed-tensors")
    floats = ["lm_head", *(f"model.layers.{index}.self_attn.o_proj" for index in range(2))]
    assert config_of(tmp_path / "b")["quantization_config"]["ignore"] == floats
    assert (tmp_path / "b/own.py").is_file()


def test_shards_leave_memory_as_they_are_written(tmp_path, monkeypatch):
    dense = save_packed(tmp_path / "a", tiny_model(num_hidden_layers=12))
    monkeypatch.setattr(shards, "LEAST_BYTES", 1)
    read, write, unwritten, written = PackedCheckpoint.read, shards.save_tensors, [], []

    def counted_read(self, layer):
        unwritten.append(layer)
        return read(self, layer)

    def checked_write(path, tensors):
        assert len(unwritten) <= 8  # A block has seven layers.
        assert all(reference() is None for reference in written)
        unwritten.clear()
        written.extend(map(weakref.ref, tensors.values()))
        write(path, tensors)

    monkeypatch.setattr(PackedCheckpoint, "read", counted_read)
    monkeypatch.setattr(shards, "save_tensors", checked_write)
    convert(tmp_path / "a", tmp_path / "b", "dense")
    assert len(written) == len(dense.state_dict())
    assert [file.name for file in (tmp_path / "b").glob("model*")] == ["model.safetensors"]
    assert_same_output(load_stock(tmp_path / "b"), dense)


@pytest.mark.parametrize(
    ("destination", "options", "message"),
    [
        ("b", {"format": "GGML"}, "--format must be one of"),
        ("b", {"format": "awq-gemv", "target": "vllm"}, "--target vllm goes with"),
        ("b", {"dtype": "float32"}, "--dtype goes with"),
        ("b.gguf", {"format": "awq"}, "written as a folder"),
        ("b.pt", {"format": "gguf"}, "a .gguf file or a folder"),
        ("b", {"format": "gguf"}, "groups of 16 inputs do not fill"),
        ("b", {"format": "awq-gemv"}, "groups hold 16"),
    ],
)
def test_impossible_requests(tmp_path, destination, options, message):
    save_packed(tmp_path / "a", group_size=16)
    with pytest.raises(SettingsError, match=message):
        convert(tmp_path / "a", tmp_path / destination, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_sources_that_cannot_be_converted(tmp_path):
    with pytest.raises(ModelError, match="is not quantized"):
        convert(save_tiny(tmp_path / "float"), tmp_path / "b")
    save_packed(tmp_path / "a")
    convert(tmp_path / "a", tmp_path / "a.gguf", "gguf")
    with pytest.raises(SettingsError, match="is GGUF already"):
        convert(tmp_path / "a.gguf", tmp_path / "b.gguf")
    with pytest.raises(SettingsError, match=r"cannot hold Q4_1\. gguf does, and dense"):
        convert(tmp_path / "a.gguf", tmp_path / "b", "awq")
    with pytest.raises(ModelError, match=r"model\.norm\.weight is missing"):
        convert(edit_tensors(tmp_path / "a", {"model.norm.weight": None}), tmp_path / "b")


def test_the_command(tmp_path):
    save_packed(tmp_path / "a")
    words = ["convert", str(tmp_path / "a"), str(tmp_path / "b"), "--format", "gptq"]
    assert "awq to gptq, lossless" in CliRunner().invoke(app, words).stdout
    summary = json.loads(CliRunner().invoke(app, [*words, "--overwrite", "--json"]).stdout)
    assert summary["size"]["bytes"] == sum(t.nbytes for t in all_tensors(tmp_path / "b").values())
