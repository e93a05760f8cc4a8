"""Experts as remote code has them: a list of modules, each given only its own tokens."""

import json

import pytest
from crashes import Stored
from runs import dequantized, tensors_in, weight_bytes
from teams import in_ranks
from toy_model import save_toy

import saliq
from census.checks import quantize_and_check
from census.specimens import random_text

OPTIONS = {"trust_remote_code": True, "device": "cpu", "progress": False}


def layers_of(report):
    return {layer["name"]: layer for layer in report["layers"]}


@pytest.mark.parametrize(
    ("style", "experts", "effort", "last", "producer"),
    [
        ("skipping", 8, "standard", "1.c", "stage_1.think.team.1.b"),
        ("skipping", 2, "standard", "1.c", "stage_1.think.team.1.b"),
        ("all", 8, "awq", "1.c", "stage_1.think.team.1.b"),
        ("weighing", 4, "standard", "1.c", None),
        ("linear", 8, "standard", "1", None),
    ],
)
def test_every_expert_is_quantized(tmp_path, style, experts, effort, last, producer):
    model = save_toy(source := tmp_path / "source", style=style, experts=experts)
    options = {"trust_remote_code": True, "effort": effort}
    report = quantize_and_check(model, source, tmp_path / "out", **options).report
    assert set(report["float_layers"]) == {"stage_0.think.chooser", "stage_1.think.chooser"}
    assert "routes" in report["float_layers"]["stage_0.think.chooser"]
    assert layers_of(report)[f"stage_1.think.team.{last}"]["scaled_through"] == producer


@pytest.mark.slow
@pytest.mark.parametrize("effort", ["rtn", "awq", "standard"])
def test_experts_that_no_token_chose(tmp_path, effort):
    source, out = tmp_path / "source", tmp_path / "out"
    save_toy(source, experts=16, chosen=1)
    row = random_text(1, seed=0)[0].tolist()
    report = saliq.quantize(source, out, calib=[row[:4], row[4:7]], effort=effort, **OPTIONS)
    names = [f"stage_0.think.team.{index}.a" for index in range(16)]
    counts = [layers_of(report)[name]["expert_tokens"][0] for name in names]
    if effort != "rtn":
        assert sum(counts) == 7  # Padding would have made it 8.
    idle = names[counts.index(min(counts))]
    weight = tensors_in(source)[f"{idle}.weight"]
    assert (dequantized(tensors_in(out), idle) - weight).norm() < 0.12 * weight.norm()


@pytest.mark.slow
def test_a_run_resumes_to_the_same_bytes(tmp_path):
    save_toy(source := tmp_path / "source", experts=16, chosen=1)
    options = OPTIONS | {"calib": random_text(1, seed=0).tolist()}
    saliq.quantize(source, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        saliq.quantize(source, tmp_path / "out", **options, on_block=Stored(after=1))
    saliq.quantize(source, tmp_path / "out", **options)
    assert weight_bytes(tmp_path / "out") == weight_bytes(tmp_path / "whole")


@pytest.mark.slow
def test_ranks_count_the_same_tokens_for_each_expert(tmp_path):
    save_toy(source := tmp_path / "source", experts=8)
    options = OPTIONS | {"calib": random_text(10, seed=0).tolist(), "samples": 8, "effort": "awq"}
    alone = saliq.quantize(source, tmp_path / "alone", **options)
    assert in_ranks(2, source, tmp_path / "out", group_size=None, **options) == [0, 0]
    shared = json.loads((tmp_path / "out" / "saliq-report.json").read_text())
    counts = [[layer.get("expert_tokens") for layer in r["layers"]] for r in (alone, shared)]
    assert counts[0] == counts[1] and any(counts[0])
