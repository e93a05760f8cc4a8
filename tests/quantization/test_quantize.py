"""What a finished run holds, and how good it is."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from runs import (
    ROWS,
    all_bytes,
    config_of,
    dequantized,
    divergence,
    edit_tensors,
    quantize,
    tensors_in,
    weight_bytes,
)
from tiny import FAMILIES, save_tiny, tiny_model
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import saliq
from saliq.core.stored_scales import read_scales
from saliq.quantization.resume.journal import Journal

EACH_FAMILY = [f if f == "llama" else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_each_effort_beats_the_last(tmp_path, family):
    model = tiny_model(family)
    source = save_tiny(tmp_path / "source", model=model)
    scores = []
    for effort in ("rtn", "awq", "standard"):
        quantize(source, tmp_path / effort, effort=effort)
        scores.append(divergence(model, tmp_path / effort))
    assert scores[0] > scores[1] > scores[2] > 0
    assert scores[2] < 0.6 * scores[0]


@pytest.mark.parametrize(
    "options",
    [
        {"symmetric": True},
        {"group_size": -1},
        pytest.param({"group_size": 16}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_other_grids_beat_plain_rounding(source, tmp_path, options):
    model = tiny_model(num_hidden_layers=3)
    for effort in ("rtn", "awq", "standard"):
        quantize(source, tmp_path / effort, effort=effort, **options)
    plain, awq, standard = (divergence(model, tmp_path / e) for e in ("rtn", "awq", "standard"))
    assert standard < awq < plain
    zeros = tensors_in(tmp_path / "standard")["model.layers.0.mlp.up_proj.qzeros"]
    assert (zeros.view(torch.uint8) == 0x88).all() == options.get("symmetric", False)


@pytest.mark.parametrize("family", EACH_FAMILY)
def test_reported_kl_is_that_of_the_files(tmp_path, out, family):
    held_out = {}

    def read_rows(*_):
        held_out.update(Journal(out / "saliq-unfinished").calibration().held_out)

    model = tiny_model(family)
    report = quantize(save_tiny(tmp_path / "source", model=model), out, on_block=read_rows)
    assert {"calibration", "code", "prose"} <= held_out.keys()
    for kind in ("calibration", "code"):
        expected = divergence(model, out, held_out[kind])
        assert report["held_out"]["by_kind"][kind]["kl"] == pytest.approx(expected, rel=0.05)


def test_report(finished):
    report = json.loads((finished / "saliq-report.json").read_text())
    assert report["schema_version"] == 1
    assert report["recipe"]["effort"] == "standard"
    assert report["versions"]["saliq"] == saliq.__version__
    assert report["calibration"]["tokens"] == 8 * 48
    assert len(report["layers"]) == 21
    assert all(0 < layer["error"] < layer["rtn_error"] for layer in report["layers"])
    # Four bits, and a 16-bit step and a 4-bit zero point for every 32 weights.
    assert report["size"]["packed_bits_per_weight"] == 4 + 20 / 32
    assert report["size"]["bytes"] == sum(t.nbytes for t in tensors_in(finished).values())


def test_config_and_weights(source, finished):
    config = config_of(finished)
    assert config.pop("quantization_config") == {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 32,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": ["lm_head"],
    }
    assert config == config_of(source)
    assert [file.name for file in finished.glob("model*")] == ["model.safetensors"]


def test_stored_scales_relate_result_to_source(source, tmp_path, out):
    quantize(source, out, effort="awq")
    scales, original, stored = read_scales(out), tensors_in(source), tensors_in(out)
    for name in ("self_attn.v_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"):
        layer = f"model.layers.1.{name}"
        found = scales[layer]
        unfolded = dequantized(stored, layer) / found.input_scale
        if found.output_scale is not None:
            unfolded *= found.output_scale[:, None]
        weight = original[f"{layer}.weight"]
        assert (unfolded - weight).norm() < 0.13 * weight.norm()
    norm = "model.layers.1.input_layernorm"
    assert scales[norm].output_scale.std() > 0.05
    restored = stored[f"{norm}.weight"] * scales[norm].output_scale
    torch.testing.assert_close(restored, original[f"{norm}.weight"])


def test_side_files_are_copied_and_the_source_is_untouched(source, tmp_path, out):
    source = shutil.copytree(source, tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    extras = {"LICENSE": b"\xff\xfe terms\r\n", "additional_chat_templates/a b.jinja": b"{{ x }}"}
    for name, content in extras.items():
        (source / name).write_bytes(content)
    before = all_bytes(source)
    quantize(source, out)
    assert all_bytes(source) == before
    written = all_bytes(out)
    for path, content in before.items():
        assert path.name in ("config.json", "model.safetensors") or written[path] == content


def test_sharding_and_memory_make_no_difference(tmp_path, unbroken):
    model = tiny_model(num_hidden_layers=3)
    before = copy.deepcopy(model.state_dict())
    quantize(save_tiny(tmp_path / "sharded", model=model, shard_size="40KB"), tmp_path / "a")
    quantize(model, tmp_path / "b")
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b") == unbroken
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(model.config, "quantization_config")


def test_model_that_is_partly_offloaded(source, tmp_path, out, unbroken):
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(["model.layers.2", "model.norm", "lm_head"], "disk")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, device_map=places | {"model.rotary_emb": "cpu"}, offload_folder=tmp_path / "offload"
    )
    assert any(parameter.is_meta for parameter in model.parameters())
    quantize(model, out)
    assert weight_bytes(out) == unbroken


def test_one_block_is_in_memory_at_a_time_and_no_cache_is_kept(source, out, monkeypatch):
    blocks, usual = set(), LlamaDecoderLayer.forward

    def forward(block, *arguments, **options):
        if (out / "saliq-unfinished/journal.json").exists():
            assert all(p.is_meta for other in blocks - {block} for p in other.parameters())
            assert options.get("past_key_values") is None
            blocks.add(block)
        return usual(block, *arguments, **options)

    monkeypatch.setattr(LlamaDecoderLayer, "forward", forward)
    assert config_of(source)["use_cache"]
    quantize(source, out)
    assert len(blocks) == 3


def test_uneven_rows_count_whole_in_any_order(source, tmp_path):
    long, short = ([t for row in ROWS for t in row][:count] for count in (423, 36))
    for name, rows in {"a": [long, short], "b": [short, long]}.items():
        report = quantize(source, tmp_path / name, calib=rows, seq_len=512)
        assert report["calibration"]["tokens"] == 459
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b")


def test_no_calibration_given(source, out, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    report = quantize(source, out, calib=None)
    assert "model-written" in report["calibration"]["origin"]
    assert {"prose", "code", "multilingual"} <= report["held_out"]["by_kind"].keys()


def test_default_group_size_is_said_aloud(source, out, capsys):
    assert quantize(source, out, group_size=None, progress=True)["recipe"]["group_size"] == 64
    lines = capsys.readouterr().err.splitlines()
    assert any(line.startswith("Group size 64") for line in lines)
    assert any(
        line.startswith("block 3/3") and "left" in line and "memory" in line for line in lines
    )


def test_skipped_layers_are_declared_and_their_neighbours_still_scaled(source, out):
    report = quantize(source, out, skip=["k_proj", "layers.0.mlp.*"])
    declared = config_of(out)["quantization_config"]["modules_to_not_convert"]
    declared.remove("model.layers.0.mlp")  # A part that is wholly float is named as well.
    assert len(declared) == 3 + 3 + 1
    assert all(f"{name}.weight" in tensors_in(out) for name in declared)
    assert all(layer["scaled_through"] for layer in report["layers"])
    assert divergence(tiny_model(num_hidden_layers=3), out) < 0.01


@pytest.mark.parametrize("stored_twice", [False, True])
def test_tied_head_is_stored_once(tmp_path, out, stored_twice):
    source = save_tiny(tmp_path / "source", tie_word_embeddings=True)
    if stored_twice:
        edit_tensors(
            source, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
        )
    quantize(source, out)
    assert "lm_head.weight" not in tensors_in(out)
    model = saliq.load(out)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_tensors_that_transformers_does_not_load_are_kept(tmp_path, out):
    source = save_tiny(tmp_path / "source")
    extras = {"mtp.0.proj.weight": torch.randn(8, 64), "model.layers.0.extra": torch.arange(3)}
    edit_tensors(source, lambda tensors: tensors.update(extras))
    quantize(source, out)
    stored = tensors_in(out)
    torch.testing.assert_close({key: stored[key] for key in extras}, extras, rtol=0, atol=0)
