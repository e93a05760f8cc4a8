"""Other widths than 4, mixed widths and a packed head, from `quantize` to every reader of ours."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
import transformers
from conversion.samples import assert_same_tensors
from runs import (
    ROWS,
    config_of,
    divergence,
    edit_tensors,
    held_out_kl,
    quantize,
    tensors_in,
    weight_bytes,
)
from teams import in_ranks
from tiny import save_tiny

import saliq.transformers
from saliq.conversion.packed import open_packed
from saliq.core.names import UNFINISHED_FOLDER
from saliq.engine.runners.fused import fast_path
from saliq.quantization.blocks import head
from saliq.quantization.inspection import inspect
from saliq.quantization.resume.journal import Journal
from saliq.recipe.settings import Recipe

IDS = torch.tensor(ROWS[-2:])
MIXED = {"down_proj": 8, "o_proj": 2, "gate_proj": 3, "up_proj": 3, "experts": 3}


@pytest.fixture
def mixing(monkeypatch):
    """Block 0 gets the widths in `MIXED`, and the others keep 4 bits."""

    def with_widths(_source, plan, *_):
        names = [name for name in (*plan.packed, *plan.experts) if ".0." in name]
        widths = {n: MIXED[leaf] for n in names if (leaf := n.rpartition(".")[2]) in MIXED}
        return replace(plan, widths={**plan.widths, **widths})

    monkeypatch.setattr("saliq.quantization.plan.widths.with_widths", with_widths)


def original(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


@torch.no_grad()
def assert_runs_as_its_dense_copy(folder):
    dense = folder.with_name("dense")
    saliq.convert(folder, dense, "dense", dtype="float32", overwrite=True)
    model = saliq.load(folder, dtype=torch.float32, device="cpu")
    torch.testing.assert_close(model(IDS).logits, original(dense)(IDS).logits, atol=1e-4, rtol=0)
    return model


def test_each_width_takes_its_room_and_earns_it(source, finished, tmp_path, capsys, monkeypatch):
    # Bfloat16 operands, which only some processors take, are as coarse as 8-bit weights.
    monkeypatch.setattr("saliq.core.products.has_fast_bfloat16", lambda _: False)
    scores = {4: divergence(original(source), finished)}
    for bits, grid_bits in ((2, 18), (3, 19), (5, 21), (6, 22), (8, 16)):
        report = quantize(source, out := tmp_path / str(bits), bits=bits, progress=True)
        assert "Format compressed-tensors" in capsys.readouterr().err
        shapes = 21 * 128 / report["size"]["packed_weights"]
        expected = bits + grid_bits / 32 + shapes
        assert report["size"]["packed_bits_per_weight"] == pytest.approx(expected)
        assert_runs_as_its_dense_copy(out)
        scores[bits] = divergence(original(source), out)
    assert scores[2] > 2 * scores[3] > 4 * scores[4] > 400 * scores[8]
    assert scores[4] > 2 * scores[5] > 4 * scores[6] > 16 * scores[8]


@pytest.mark.parametrize(
    ("options", "has_5_or_6"),
    [({}, True), ({"format": "gptq"}, False), ({"format": "mlx"}, True)],
)
def test_measured_widths_are_those_that_the_engine_takes(source, out, options, has_5_or_6):
    report = quantize(source, out, calib=None, target_bits=5.5, **options)
    bits = {layer["name"]: layer["bits"] for layer in report["layers"]}
    attentions = [
        {b for n, b in bits.items() if re.search(rf"{i}\..*\.[qkv]_", n)} for i in range(3)
    ]
    assert all(len(own) == 1 for own in attentions)
    assert bool({5, 6} & {*bits.values()}) == has_5_or_6
    assert report["size"]["packed_bits_per_weight"] <= 5.5
    assert held_out_kl(source, out) == pytest.approx(report["held_out"]["kl"], rel=0.1)


@pytest.mark.slow
def test_mixed_widths_resume_run_and_are_saved_again(mixing, interrupt, tmp_path, out):
    source = save_tiny(tmp_path / "source", "mixtral", num_local_experts=2)
    options = {"target_bits": 4.5}
    quantize(source, unbroken := tmp_path / "unbroken", **options)
    interrupt(source, out, blocks=1, **options)
    for snapshot in out.rglob("streams.json"):
        snapshot.unlink()
    report = quantize(source, out, **options)
    assert weight_bytes(out) == weight_bytes(unbroken)
    widths = {2: 1, 3: 6, 4: 13}
    assert open_packed(out).widths == widths
    assert {layer["bits"] for layer in report["layers"]} == widths.keys()
    assert inspect(out, Recipe(), False)["engines"]["vllm"]["loads"]

    model = assert_runs_as_its_dense_copy(out)
    model.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(tensors_in(tmp_path / "saved"), tensors_in(out), atol=0, rtol=0)
    assert (
        config_of(tmp_path / "saved")["quantization_config"]
        == config_of(out)["quantization_config"]
    )


@pytest.mark.slow
def test_other_formats_and_loaders(source, mixing, tmp_path, out):
    quantize(source, out, effort="rtn", target_bits=4.5)
    with pytest.raises(saliq.SettingsError, match=r"only 4 bits, not 2 or 3 or 8.*gptq"):
        saliq.convert(out, tmp_path / "awq", "awq")
    saliq.convert(out, gptq := tmp_path / "gptq", "gptq")
    assert saliq.convert(gptq, tmp_path / "back")["format"] == "compressed-tensors"
    assert_same_tensors(tmp_path / "back", out)

    expected = assert_runs_as_its_dense_copy(gptq)
    greedy = {"inputs": IDS[:1], "max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert expected.generate(**greedy).equal(original(tmp_path / "dense").generate(**greedy))
    assert fast_path(expected).fused["FusedBlock"]
    expected.save_pretrained(tmp_path / "saved")
    offloaded = {
        "device_map": {"model": "disk", "lm_head": "cpu"},
        "offload_folder": tmp_path / "x",
    }
    plugged_in = original(out)
    assert plugged_in.model.layers[0].mlp.up_proj.packed.bits == 3
    for model in (plugged_in, saliq.load(tmp_path / "saved", "float32", **offloaded)):
        torch.testing.assert_close(model(IDS).logits, expected(IDS).logits)

    # A layer that is changed turns float, and the entry says so.
    plugged_in.model.layers[0].mlp.up_proj.weight.data *= 2
    plugged_in.save_pretrained(tmp_path / "changed")
    assert inspect(tmp_path / "changed", Recipe(), False)["engines"]["transformers"]["loads"]


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("gpt2", True)])
def test_the_head(family, tied, monkeypatch, tmp_path, out, capsys):
    source = save_tiny(tmp_path / "source", family, vocab_size=261)
    plain = quantize(source, tmp_path / "plain", bits=8, effort="rtn")
    # In parts of 64 outputs, after a run that was stopped at the head.
    monkeypatch.setattr(head, "_outputs_solved_at_once", lambda *_: 64)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(head, "solve", Mock(side_effect=KeyboardInterrupt))
        quantize(source, out, bits=8, head_bits=3)
    held_out = Journal(out / UNFINISHED_FOLDER).calibration().held_out
    report = quantize(source, out, bits=8, head_bits=3, progress=True)
    assert ("untied from the embeddings" in capsys.readouterr().err) == tied

    layer = report["layers"][-1]
    assert (layer["name"], layer["bits"]) == ("lm_head", 3)
    assert 0 < layer["error"] < 0.9 * layer["rtn_error"]
    added = 261 * (24 + 2 * 2) + 25 * 2 * 4 + 16  # codes and steps, zero points, the shape
    assert report["size"]["bytes"] == plain["size"]["bytes"] + added - (not tied) * 261 * 64 * 4
    assert report["held_out"]["kl"] > 10 * plain["held_out"]["kl"]
    kind, rows = min(held_out.items())
    expected = divergence(original(source), out, rows)
    assert report["held_out"]["by_kind"][kind]["kl"] == pytest.approx(expected, rel=0.02)
    assert config_of(out)["tie_word_embeddings"] is False
    model = assert_runs_as_its_dense_copy(out)
    assert model.lm_head.packed.bits == 3
    assert model.generate(IDS[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 50)


def test_a_tied_table_that_is_stored_as_the_head_is_kept(tmp_path, out):
    source = save_tiny(tmp_path / "source", tie_word_embeddings=True)
    table = "model.embed_tokens.weight"
    edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": tensors.pop(table)}))
    quantize(source, out, effort="rtn", head_bits=8)
    assert tensors_in(out)[table].equal(tensors_in(source)["lm_head.weight"])
    assert "lm_head.weight" not in tensors_in(out)


@pytest.mark.slow
def test_ranks_share_the_head(source, tmp_path, out):
    alone = quantize(source, tmp_path / "alone", effort="rtn", head_bits=4)
    assert in_ranks(2, source, out, effort="rtn", head_bits=4) == [0, 0]
    assert weight_bytes(out) == weight_bytes(tmp_path / "alone")
    shared = json.loads((out / "saliq-report.json").read_text())
    assert shared["held_out"]["kl"] == pytest.approx(alone["held_out"]["kl"], rel=1e-3)


def test_a_layer_that_fills_no_whole_words_stays_float(tmp_path, out):
    source = save_tiny(tmp_path / "source", intermediate_size=48)
    options = {"effort": "rtn", "bits": 3, "group_size": 16}
    with pytest.raises(saliq.SettingsError, match="its 48 outputs are not a multiple of 32"):
        quantize(source, out, format="gptq", **options)
    reason = quantize(source, out, **options)["float_layers"]["model.layers.0.mlp.down_proj"]
    assert reason == "its 48 inputs are not a multiple of 32, which 3 bits need"
    assert_runs_as_its_dense_copy(out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3, "format": "awq"}, "only 4 bits, not 3. These hold every width: compressed"),
        ({"target_bits": 4, "format": "llm-awq"}, "only 4 bits, not 2 or 3 or 5 or 6 or 8"),
        ({"bits": 5, "format": "gptq"}, "only 2 or 3 or 4 or 8 bits, not 5"),
        ({"bits": 4, "target_bits": 3.5}, "not both"),
        ({"target_bits": float("nan")}, "from 2 to below 9"),
        ({"head_bits": 7}, "--head-bits 7"),
        ({"head_bits": 8, "skip": "lm_head"}, "--skip leaves lm_head in float"),
    ],
)
def test_refusals(source, out, options, message):
    with pytest.raises(saliq.SettingsError, match=message):
        quantize(source, out, **options)
    assert not out.exists()
