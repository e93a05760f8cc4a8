"""`saliq.report`: what it takes, what it refuses, and what it leaves alone."""

import html
import json
import re
import shutil

import pytest
import torch
from reporting.reports import RELEASED, large, released
from runs import ROWS, all_bytes, quantize
from tiny import save_tiny, tiny_model
from typer.testing import CliRunner

import saliq
from saliq.cli import app
from saliq.core.stored_scales import read_scales
from saliq.reporting.blocks import labels_of

PAGE = "saliq-report.html"


def text_of(page):
    body = page.read_text(encoding="utf-8").partition("<body>")[2].replace("<wbr>", "")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


@pytest.fixture
def told(tmp_path):
    def told(report):
        (tmp_path / "given.json").write_text(json.dumps(report))
        return text_of(saliq.report(tmp_path / "given.json"))

    return told


@pytest.fixture
def result(tmp_path):
    return shutil.copytree(RELEASED / "result", tmp_path / "result")


def test_a_run_records_its_outliers_and_its_experts(tmp_path):
    model = tiny_model("mixtral", num_hidden_layers=1, num_local_experts=4)
    block = model.model.layers[0]
    block.input_layernorm.weight.data[5] = 80
    source, out = save_tiny(tmp_path / "source", model=model), tmp_path / "out"
    first = quantize(source, out, samples=len(ROWS))["layers"][0]
    inputs = block.input_layernorm(model.model.embed_tokens(torch.tensor(ROWS))).detach()
    before = inputs.square().mean((0, 1)).sqrt()
    after = before / read_scales(out)[first["name"]].input_scale
    was, now = (float(loudness.max() / loudness.median()) for loudness in (before, after))
    assert first["outliers"] == pytest.approx({"channel": 5, "before": was, "after": now}, rel=0.01)
    assert first["bits"] == 4

    ran = CliRunner().invoke(app, ["report", str(out)])
    assert ran.stdout == f"{out / PAGE}\n"
    text = text_of(out / PAGE)
    assert re.search(
        r"Loudest inputs Channel Before scaling After scaling model.layers.0.self_attn.q_proj 5 ",
        text,
    )
    assert "Of 4 experts" in text
    assert str(tmp_path) not in text


def test_what_a_release_stored_gives_a_page_that_says_what_is_missing(result, tmp_path):
    text = text_of(saliq.report(result))
    assert "Very close to the original" in text
    assert "21 of 21 layers do better" in text
    assert "Activation outliers Not recorded by the saliq that made this run." in text
    assert "transformers Should load" in text
    unfinished = shutil.copytree(RELEASED / "unfinished", tmp_path / "unfinished")
    before = all_bytes(unfinished)
    text = text_of(saliq.report(unfinished, tmp_path / "pages" / "page.html"))
    assert "Not finished 2 blocks are done" in text
    assert "14 of 14 layers" in text
    assert all_bytes(unfinished) == before


def test_a_page_does_not_outlive_or_spoil_its_result(result, tmp_path):
    rows = [[(7 * row + 3 * token * token) % 61 + 1 for token in range(16)] for row in range(6)]
    source, job = RELEASED.parent / "source", {"calib": rows, "samples": 4, "seq_len": 16}
    page, copy = saliq.report(result), tmp_path / "copy"
    assert quantize(source, result, **job) == released()
    assert page.exists()
    saliq.convert(result, copy, format="gptq")
    assert not (copy / PAGE).exists()
    assert "Quality not measured A conversion measures nothing." in text_of(saliq.report(copy))
    saliq.convert(result, copy, format="dense", overwrite=True)
    assert not (copy / PAGE).exists()
    assert "plain floats" in text_of(saliq.report(copy))
    quantize(source, result, **job, effort="rtn", overwrite=True)
    assert not page.exists()
    assert "This run is plain rounding" in text_of(saliq.report(result))


def test_a_foreign_or_broken_checkpoint_and_an_original(result):
    (result / "saliq-report.json").rename(result / "kept")
    text = text_of(saliq.report(result))
    assert "Quality not measured" in text
    assert "18,432 weights are quantized" in text
    assert "transformers Should load" in text
    (result / "model-00002-of-00004.safetensors").unlink()
    with pytest.raises(saliq.ModelError, match="model-00002"):
        saliq.report(result)
    (result / "kept").rename(result / "saliq-report.json")
    text = text_of(saliq.report(result))
    assert "The checkpoint could not be opened." in text
    assert str(result) not in text
    with pytest.raises(saliq.ModelError, match="no packed layers"):
        saliq.report(RELEASED.parent / "source", result / "page.html")


def test_only_an_earlier_page_is_replaced(result):
    (result / "index.html").write_text("mine")
    before = all_bytes(result)
    with pytest.raises(saliq.SettingsError, match=r"\.html"):
        saliq.report(result, result / "config.json")
    with pytest.raises(saliq.OutputError, match="did not write it"):
        saliq.report(result, result / "index.html")
    with pytest.raises(saliq.OutputError, match="cannot be written"):
        saliq.report(result / "saliq-report.json", result / "config.json" / "page.html")
    assert all_bytes(result) == before


@pytest.mark.parametrize(
    ("kl", "headline"),
    [(0.02, "Very close to"), (0.021, "Close to"), (0.3, "Noticeably changed"), (0.31, "Far from")],
)
def test_the_verdict_follows_its_thresholds(told, kl, headline):
    text = told(large(1, kl=kl))
    assert f"format awq {headline}" in text
    assert ("On multilingual text" in text) == (kl > 0.1)


def test_plain_rounding_shows_no_scaling_and_suggests_more_effort(tmp_path):
    quantize(save_tiny(tmp_path / "source"), out := tmp_path / "out", effort="rtn")
    page = saliq.report(out)
    text = text_of(page)
    assert "--effort standard" in text
    assert "Largest errors Bits Error in this checkpoint model." in text
    assert "Loudest inputs Channel Times the median model." in text
    assert "Calibration text not used" in text
    assert not re.search(r"scaling|scaled|\b0 tokens|tokens 0|seq len|→", text)
    assert 'path class="before"' not in page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("effort", "kl", "advice"),
    [
        ("awq", 0.2, ["standard"]),
        ("standard", 0.2, ["best"]),
        ("standard", 0.05, []),
        ("best", 0.2, []),
    ],
)
def test_more_effort_is_suggested_for_a_changed_model(told, effort, kl, advice):
    report = large(1, kl=kl)
    report["recipe"]["effort"] = effort
    text = told(report)
    assert re.findall(r"--effort (\w+)", text) == advice
    assert "Bits Error if plainly rounded Error in this checkpoint" in text


def test_settings_are_shown_in_words_and_only_if_set(told):
    report = released()
    report["recipe"] |= {"target": None, "rotate": False, "skip": []}
    report["source"] |= {
        "commit": "abc123",
        "adapter": {"merged": True, "base": None, "ranks": [8]},
    }
    text = told(report)
    assert "rotate no" in text
    assert "commit abc123 adapter merged: yes; ranks: 8" in text
    assert not re.search(r"None|True|False|[][{}]|\(s\)|target|skip|tensor parallel", text)


def test_listed_experts_are_counted_once_and_drawn_together(told):
    layers = [
        {"name": f"h.0.experts.{index}.{part}", "error": 1, "rtn_error": 2, "expert_tokens": [seen]}
        for index, seen in enumerate([0, 15, 16, 1024])
        for part in ("up", "down")
    ]
    text = told(released() | {"layers": layers})
    assert "none (1) 1 to 15 (1) 16 to 127 (1) 128 to 1,023 (0) 1,024 or more (1)" in text
    assert "2 of 4 experts saw fewer than 16" in text
    assert re.findall(r"experts\.\*\.(\w+) 0\.50", text) == ["up", "down"]


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value))[:1]:
            yield from places_in(value[key], (*path, key))


def with_value(value, path, new):
    if not path:
        return new
    changed = value.copy()
    changed[path[0]] = with_value(value[path[0]], path[1:], new)
    return changed


def test_any_damage_gives_a_page_or_a_clear_error(told):
    report = large(1, experts=2)
    report["layers"] = report["layers"][-2:]
    shown = ("held_out", "layers", "size", "warnings", "float_layers")
    for path in places_in({name: report[name] for name in shown}):
        if "multilingual" in path or "dialogue" in path or "code" in path or not path:
            continue
        for bad in (None, "x", 0, -1, 1e308, float("nan"), [[]]):
            try:
                assert not re.search(r"\b(nan|inf)\b", told(with_value(report, path, bad)))
            except saliq.OutputError as error:
                assert f"`{path[0]}" in str(error)
    with pytest.raises(saliq.OutputError, match=r"`layers\[1\].error` should be a number.*'0,5'"):
        told(with_value(report, ("layers", 1, "error"), "0,5"))
    with pytest.raises(saliq.OutputError, match="version 2"):
        told(report | {"schema_version": 2})


def test_blocks_of_several_stacks_are_told_apart():
    assert labels_of(["model.layers.0", "model.layers.1"]) == ["0", "1"]
    assert labels_of(["encoder.block.3", "decoder.block.0"]) == ["encoder 3", "decoder 0"]
