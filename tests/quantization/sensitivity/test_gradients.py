"""Gradients in a block, the Fisher pass, and what rests on it: --effort best and --target-bits."""

import json
import re
from dataclasses import replace

import pytest
import torch
from crashes import Stored, ctrl_c_once_written, exhaust_memory
from runs import ROWS, divergence, quantize, weight_bytes
from tiny import save_tiny, tiny_model
from torch.nn.modules.module import register_module_forward_hook

import saliq
from saliq.quantization.inspection import inspect
from saliq.quantization.memory.chunking import Chunking
from saliq.quantization.memory.footprint import Footprint
from saliq.quantization.memory.gradient_footprint import GradientFootprint
from saliq.quantization.sensitivity import fisher_pass, gradients, output_moments, shelf
from saliq.recipe.efforts import BEST, EFFORTS
from saliq.recipe.settings import Recipe


@pytest.fixture(scope="module")
def best(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("best")
    return quantize(source, out, effort="best"), weight_bytes(out)


def test_the_linears_before_attention_are_guided(source, out, monkeypatch):
    found, real = [], output_moments.measure
    monkeypatch.setattr(
        output_moments, "measure", lambda *given: found.append(real(*given)) or found[-1]
    )
    quantize(source, out, effort="fast")
    names = [f"self_attn.{name}_proj" for name in "qkv"]
    assert [each.attended for each in found] == [names] * 3
    assert any(names[0] in each.moments for each in found)


def test_the_fisher_passs_gradients_are_the_whole_models(source, out, monkeypatch):
    def change(logits, *_):
        return logits.detach().cos()

    tapped = {}

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(fisher_pass, "_random_change", change)
    monkeypatch.setattr(
        fisher_pass.SensitivityMeter,
        "add",
        lambda _, name, inputs, g: tapped.update({name: g.cpu().clone()}),
    )
    monkeypatch.setattr("saliq.quantization.plan.widths.with_widths", stop)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, out, calib=ROWS[:1], samples=1, target_bits=4)

    model, expected = tiny_model(num_hidden_layers=3), {}
    for name in tapped:
        layer = model.model.layers[0].get_submodule(name)
        layer.register_full_backward_hook(lambda _, i, o, n=name: expected.update({n: o[0][0]}))
    logits = model(torch.tensor(ROWS[:1])).logits
    logits.backward(change(logits, None))
    assert len(expected) == 7
    for name, gradient in expected.items():
        assert (tapped[name] - gradient).norm() < 0.02 * gradient.norm()


def test_a_random_change_has_the_curvature_of_the_kl():
    logits = torch.tensor([2.0, 0.0, 1.0, -1.0])
    changes = fisher_pass._random_change(logits.expand(20000, 4), torch.Generator().manual_seed(0))
    chances = logits.softmax(0)
    expected = chances.diag() - chances.outer(chances)
    torch.testing.assert_close(changes.T @ changes / 20000, expected, atol=0.005, rtol=0)


def test_best_is_tried_against_just_what_standard_gives(best, source, finished):
    report, _ = best
    trial = report["trial"]
    assert trial["standard_kl"] == quantize(source, finished)["held_out"]["kl"]
    assert report["held_out"]["kl"] == trial[f"{trial['kept']}_kl"]
    assert report["held_out"]["kl"] == min(trial["standard_kl"], trial["guided_kl"])


@pytest.mark.slow
def test_best_beats_standard_where_it_has_more_rows(source, out):
    rows = torch.randint(1, 257, (256, 3)).tolist()
    report = quantize(source, out, effort="best", calib=rows, samples=256)
    assert report["trial"]["kept"] == "guided"
    assert report["held_out"]["kl"] == report["trial"]["guided_kl"] < report["trial"]["standard_kl"]


def test_standard_beats_fast(source, out, finished):
    quantize(source, out, effort="fast")
    model, unseen = tiny_model(num_hidden_layers=3), torch.randint(1, 257, (32, 48)).tolist()
    assert divergence(model, finished, unseen) < divergence(model, out, unseen)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_only_a_dense_model_is_measured_by_default(tmp_path, out, capsys, family):
    quantize(save_tiny(tmp_path / "source", model=tiny_model(family)), out, progress=True)
    assert measured_blocks(capsys) == ([["1", "2"]] if family == "llama" else [])


def test_a_budget_that_cannot_hold_the_fisher_pass_does_without(source, out, monkeypatch, capsys):
    def needs(footprint, _chunking):
        return footprint._fisher_tokens << 40

    monkeypatch.setattr(GradientFootprint, "fisher_pass_bytes", needs)
    assert inspect(source, Recipe(), False, max_memory="64GiB")["memory_bytes"] < 64 << 30
    quantize(source, out, max_memory="64GiB", progress=True)
    said = capsys.readouterr().err
    assert "too tight for the pass" in said and "Measuring" not in said
    with pytest.raises(saliq.ResourceError, match="smallest budget"):
        quantize(source, out.with_name("best"), max_memory="64GiB", effort="best")


def test_so_does_a_run_whose_memory_runs_out_in_it(source, out, monkeypatch, capsys):
    monkeypatch.setattr(fisher_pass, "_random_change", exhaust_memory)
    assert len(quantize(source, out, progress=True)["layers"]) == 21
    assert "too tight for the pass" in capsys.readouterr().err


def test_batching_the_rows_hardly_changes_the_moments(source, tmp_path, monkeypatch):
    found, real = [], fisher_pass.FisherPass.moments
    monkeypatch.setattr(
        fisher_pass.FisherPass, "moments", lambda *given: found.append(real(*given)) or found[-1]
    )
    monkeypatch.setattr("saliq.core.products.has_fast_bfloat16", lambda _: False)
    quantize(source, tmp_path / "together")
    together, found = found, []
    monkeypatch.setattr(Chunking, "gradient_tokens", 1)
    quantize(source, tmp_path / "alone")
    assert any(together)
    torch.testing.assert_close(together, found, rtol=0.02, atol=0.01)


def test_the_default_resumes_in_the_fisher_pass(source, out, unbroken, capsys):
    with ctrl_c_once_written("survey/streams.json"):
        quantize(source, out)
    quantize(source, out, progress=True)
    assert measured_blocks(capsys) == [["2", "3"]]
    assert weight_bytes(out) == unbroken


def test_without_gradients_through_the_model_each_blocks_own_are_taken(source, out, monkeypatch):
    found, real = [], output_moments.measure
    monkeypatch.setattr(fisher_pass.FisherPass, "_through_block", lambda *given: given[3])
    monkeypatch.setattr(output_moments, "measure", lambda *given: found.append(1) or real(*given))
    quantize(source, out)
    assert len(found) == 3


def test_a_head_that_cannot_run_backwards_does_not_stop_the_default(source, out, capsys):
    def refuse(_gradient):
        raise RuntimeError("The derivative is not implemented.")

    def spoil(module, _, outputs):
        if getattr(module, "out_features", None) == vocabulary and outputs.requires_grad:
            refused.append(outputs.register_hook(refuse))

    refused, vocabulary = [], json.loads((source / "config.json").read_text())["vocab_size"]
    with register_module_forward_hook(spoil):
        report = quantize(source, out, progress=True)
    assert refused and len(report["layers"]) == 21
    assert capsys.readouterr().err.count("No gradient goes back through the head") == 1


def test_where_the_fisher_pass_keeps_its_states_changes_nothing(source, out, unbroken, monkeypatch):
    filed, real = [], shelf.save_file
    monkeypatch.setattr(shelf, "save_file", lambda *a, **k: filed.append(real(*a, **k)))
    counts = []
    for room in (0, 100_000, 1 << 30):
        monkeypatch.setattr(Footprint, "shelf_room", lambda *_, room=room: room)
        quantize(source, out, overwrite=True)
        assert weight_bytes(out) == unbroken
        counts.append(len(filed) - sum(counts))
    assert counts[0] > counts[1] > counts[2] == 0


def test_a_change_that_does_harm_is_not_kept(source, out, unbroken, monkeypatch):
    monkeypatch.setitem(EFFORTS, "best", replace(BEST, input_feedback=False, model_gradients=False))
    report = quantize(source, out, effort="best")
    assert report["trial"]["guided_kl"] > report["trial"]["standard_kl"] == report["held_out"]["kl"]
    assert report["trial"]["kept"] == "standard"
    assert weight_bytes(out) == unbroken


def measured_blocks(capsys):
    """The Fisher pass's count of blocks as it goes back, in what the runs have said."""
    parts = capsys.readouterr().err.split("Measuring which errors")[1:]
    return [re.findall(r"measured (\d)/", part) for part in parts]


def test_best_resumes_in_the_fisher_pass_and_after_it(best, source, out, capsys):
    solved = Stored(after=5)
    with ctrl_c_once_written("survey/streams.json"):
        quantize(source, out, effort="best", on_block=solved)
    with pytest.raises(KeyboardInterrupt):
        quantize(source, out, effort="best", progress=True, on_block=solved)
    report = quantize(source, out, effort="best", progress=True, on_block=solved)
    assert measured_blocks(capsys) == [["2", "3"]]
    assert solved == [0, 1, 2, 0, 1, 2]
    assert weight_bytes(out) == best[1] and report["trial"] == best[0]["trial"]


@pytest.mark.slow
def test_the_fisher_pass_starts_again_without_stored_gradients(best, source, out, capsys):
    with ctrl_c_once_written("survey/found-00001.json"):
        quantize(source, out, effort="best")
    (out / "saliq-unfinished/survey/streams.json").unlink()
    report = quantize(source, out, effort="best", progress=True)
    assert measured_blocks(capsys) == [["1", "2", "3"]]
    assert weight_bytes(out) == best[1] and report["trial"] == best[0]["trial"]


@pytest.mark.slow
def test_the_fisher_pass_goes_back_from_its_last_stored_gradients(best, source, out, capsys):
    with ctrl_c_once_written("survey/found-00001.json"):  # Its gradients are not yet vouched for.
        quantize(source, out, effort="best")
    report = quantize(source, out, effort="best", progress=True)
    assert measured_blocks(capsys) == [["2", "3"]]
    assert weight_bytes(out) == best[1] and report["trial"] == best[0]["trial"]


@pytest.mark.slow
def test_code_that_cannot_run_backwards_is_still_quantized(source, out, monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("derivative is not implemented")

    monkeypatch.setattr(gradients.GradientTape, "rewind", refuse)
    report = quantize(source, out, effort="best", target_bits=4, progress=True)
    assert capsys.readouterr().err.count("No gradient goes back") == 1
    assert {layer["bits"] for layer in report["layers"]} == {3, 4}


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen2_moe", marks=pytest.mark.slow)])
def test_target_bits_protect_the_delicate_block(tmp_path, out, family):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes |= {"shared_expert_intermediate_size": 64}
    model = tiny_model(family, **sizes if family == "qwen2_moe" else {})
    with torch.no_grad():
        for name, weight in model.model.layers[0].named_parameters():
            weight *= 0.02 if "o_proj" in name or "down_proj" in name else 1
    source = save_tiny(tmp_path / "source", model=model)
    report = quantize(source, out, target_bits=3.7)
    bits = [[e["bits"] for e in report["layers"] if f"layers.{n}." in e["name"]] for n in (0, 1)]
    assert max(bits[0]) <= 3 and min(bits[1]) >= 3 and max(bits[1]) >= 4
    assert 3.5 < report["size"]["packed_bits_per_weight"] <= 3.7
    quantize(source, tmp_path / "even", bits=3)
    assert divergence(model, out) < 0.6 * divergence(model, tmp_path / "even")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_bits": 2.1}, r"cannot be met.* at least 2\.\d\d"),
        ({"effort": "best", "stream_source": True}, "several times"),
    ],
)
def test_refusals(source, out, options, message):
    with pytest.raises(saliq.SettingsError, match=message):
        quantize(source, out, **options)
    assert not out.exists()
