import functools
import json
import shutil

import pytest
import torch
import transformers
from crashes import Stored
from teams import in_ranks
from vision_results import contents, divergence

import saliq
from saliq.quantization.memory.footprint import Footprint
from saliq.vision import rows

OPTIONS = {"samples": 32, "seq_len": 64, "device": "cpu"}
TEXT_ALONE = "embedded corpus (model-written)"


def quantize(source, out, **options):
    return saliq.quantize(source, out, **OPTIONS | options)


@pytest.mark.parametrize("model", ["llava", "qwen"])
def test_a_model_that_sees_is_shown_drawn_pictures(model, request, tmp_path):
    report = quantize(request.getfixturevalue(model), tmp_path / "out")
    assert report["calibration"]["origin"] == f"{TEXT_ALONE} and 2 drawn pictures"
    assert report["calibration"]["rows"] == 32
    assert "media" not in report["held_out"]["by_kind"]


def test_the_users_text_is_all_that_is_calibrated_on(llava, tmp_path):
    report = quantize(llava, tmp_path / "out", calib=[f"Row {n} is short." for n in range(32)])
    assert "drawn" not in report["calibration"]["origin"]


def test_awq_keeps_to_text(llava, tmp_path):
    assert quantize(llava, tmp_path / "out", effort="awq")["calibration"]["origin"] == TEXT_ALONE


def without_processor(folder, _):
    for name in ("preprocessor_config.json", "processor_config.json"):
        (folder / name).unlink()


def with_another_models_processor(folder, _):
    path = folder / "processor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"patch_size": 8}))


def with_layers_that_pictures_pass_by(_, monkeypatch):
    kind = transformers.models.llama.modeling_llama.LlamaMLP
    usual = kind.forward

    def forward(self, hidden):
        return torch.zeros_like(hidden) if seen else usual(self, hidden)

    seen, whole = [], transformers.LlavaForConditionalGeneration.forward

    @functools.wraps(whole)
    def noticing(self, *args, pixel_values=None, **kwargs):
        seen[:] = [] if pixel_values is None else [True]
        return whole(self, *args, pixel_values=pixel_values, **kwargs)

    monkeypatch.setattr(kind, "forward", forward)
    monkeypatch.setattr(transformers.LlavaForConditionalGeneration, "forward", noticing)


def with_a_tower_too_large(_, monkeypatch):
    monkeypatch.setattr(Footprint, "_tower_bytes", lambda self: self.tokens.pixel_values << 40)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (without_processor, "needs a tokenizer and preprocessor_config.json"),
        (with_another_models_processor, "fails on what its processor makes"),
        (with_layers_that_pictures_pass_by, "layers.0.mlp.gate_proj as text does"),
        (with_a_tower_too_large, "Memory is too tight for the tower"),
    ],
)
def test_text_alone_serves_where_pictures_cannot(
    change, reason, llava, tmp_path, monkeypatch, capsys
):
    source = shutil.copytree(llava, tmp_path / "source")
    change(source, monkeypatch)
    report = quantize(source, tmp_path / "out", progress=True)
    assert report["calibration"]["origin"] == TEXT_ALONE
    assert reason in capsys.readouterr().err


def test_a_run_resumes_to_the_same_bytes(qwen, tmp_path, monkeypatch):
    quantize(qwen, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        quantize(qwen, tmp_path / "out", on_block=Stored(after=1))
    with monkeypatch.context() as patch:
        patch.setattr(rows, "_STRIP", (32, 32))
        with pytest.raises(saliq.OutputError, match="pictures became other tokens"):
            quantize(qwen, tmp_path / "out")
    quantize(qwen, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_a_run_that_began_on_text_alone_goes_on_so(llava, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("saliq.quantization.drawn_rows.with_pictures", lambda run: run.calibration)
        quantize(llava, tmp_path / "whole")
        with pytest.raises(KeyboardInterrupt):
            quantize(llava, tmp_path / "out", on_block=Stored(after=1))
    quantize(llava, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.slow
def test_ranks_share_the_pictures(qwen, tmp_path):
    alone = quantize(qwen, tmp_path / "alone")
    assert in_ranks(2, qwen, tmp_path / "ranks", **OPTIONS, calib=None, group_size=None) == [0, 0]
    report = json.loads((tmp_path / "ranks" / "saliq-report.json").read_text())
    assert report["calibration"] == alone["calibration"]
    assert report["held_out"]["kl"] == pytest.approx(alone["held_out"]["kl"], rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"effort": "max", "samples": 16},
        {"scheme": "w8a8", "kv_cache": "fp8"},
        {"target_bits": 4.5},
        {"rotate": True, "head_bits": 8},
    ],
    ids=str,
)
def test_other_options_take_the_pictures(options, llava, tmp_path):
    assert "drawn picture" in quantize(llava, tmp_path / "out", **options)["calibration"]["origin"]
    quantize(llava, tmp_path / "rtn", effort="rtn", bits=3)
    assert divergence(llava, tmp_path / "out") < 0.5 * divergence(llava, tmp_path / "rtn")
