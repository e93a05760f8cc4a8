"""What a release has stored opens in every later one. The files in `data/stored` never change."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from conversion.samples import assert_same_tensors
from crashes import Stored
from runs import all_bytes, divergence, quantize, tensors_in, weight_bytes
from safetensors.torch import load_file

import saliq
from saliq.core.stored_scales import read_scales
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe

STORED = Path(__file__).parents[1] / "data" / "stored"
SOURCE = STORED / "source"
ROWS = [[(7 * row + 3 * token * token) % 61 + 1 for token in range(16)] for row in range(6)]
OPTIONS = {"calib": ROWS, "samples": 4, "seq_len": 16, "device": "cpu"}
VERSIONS = ["v1"]
KL = 0.00126


def divergence_from_source(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    return divergence(model, folder, ROWS)


@pytest.mark.parametrize("version", VERSIONS)
def test_result(version, out, capsys):
    shutil.copytree(STORED / version / "result", out)
    before = all_bytes(out)
    assert divergence_from_source(out) == pytest.approx(KL, rel=0.01)
    assert len(inspect(out, Recipe(), False)["report"]["layers"]) == 21
    assert read_scales(out)["model.layers.2.mlp.down_proj"].input_scale.shape == (32,)
    quantize(SOURCE, out, **OPTIONS, progress=True)
    assert "already finished" in capsys.readouterr().err
    assert all_bytes(out) == before


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("with_snapshot", [True, False])
def test_unfinished_run(version, out, with_snapshot):
    shutil.copytree(STORED / version / "unfinished", out)
    if not with_snapshot:
        next(out.rglob("streams.json")).unlink()
    assert inspect(out, Recipe(), False)["finished_blocks"] == 2
    solved = Stored()
    quantize(SOURCE, out, **OPTIONS, on_block=solved)
    assert solved == [2]
    assert divergence_from_source(out) == pytest.approx(KL, rel=0.25)


@pytest.mark.parametrize(
    ("name", "format", "options"),
    [
        ("unfinished-mixture", "awq", {}),
        ("unfinished-compressed-tensors", "compressed-tensors", {"format": "compressed-tensors"}),
    ],
)
def test_a_mixture_goes_on_in_the_layout_it_began_for(out, name, format, options):
    shutil.copytree(STORED / "v1" / name, out)
    first_block = load_file(STORED / "v1" / name / "saliq-unfinished/block-00000.shard")
    solved = Stored()
    report = quantize(
        STORED / "mixture", out, **OPTIONS | options, group_size=None, on_block=solved
    )
    assert solved == [1]
    assert (report["recipe"]["format"], report["recipe"]["symmetric"]) == (format, False)
    assert inspect(out, Recipe(), False)["format"] == format
    saliq.convert(out, as_awq := out.with_name("as-awq"), "awq")
    stored = tensors_in(as_awq)
    assert all(torch.equal(stored[key], tensor) for key, tensor in first_block.items())
    model = transformers.AutoModelForCausalLM.from_pretrained(STORED / "mixture", dtype="float32")
    assert divergence(model, out, ROWS) < 0.01


def test_finished_blocks_keep_widths_that_would_now_be_chosen_otherwise(out, tmp_path):
    def widths(report):
        return [layer["bits"] for layer in report["layers"]]

    shutil.copytree(STORED / "v1/unfinished-widths", out)
    solved = Stored()
    report = quantize(SOURCE, out, **OPTIONS, target_bits=6.5, on_block=solved)
    assert solved == [2] and widths(report)[:14] == [8, 8, 8, 8, 4, 4, 8] * 2
    assert report["size"]["packed_bits_per_weight"] <= 6.5
    assert divergence_from_source(out) < KL
    assert {5, 6} & {*widths(quantize(SOURCE, tmp_path / "anew", **OPTIONS, target_bits=6.5))}


def test_the_disk_must_hold_the_rewrite_of_blocks_in_another_layout(out, monkeypatch):
    def needed(name, **options):
        folder = shutil.copytree(STORED / "v1" / name, out / name)
        with pytest.raises(saliq.ResourceError, match="disk space"):
            quantize(STORED / "mixture", folder, **OPTIONS | options, group_size=None)
        return wanted.pop()

    class Nothing(int):
        """Free bytes, which remember what they were compared with."""

        def __lt__(self, other):
            wanted.append(other)
            return True

    wanted = []
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=Nothing()))
    rewritten = needed("unfinished-compressed-tensors", format="compressed-tensors")
    block = next(out.rglob("block-00000.shard")).stat().st_size
    assert rewritten > needed("unfinished-mixture") + block


def test_a_conversion_and_its_page(out):
    shutil.copytree(STORED / "v1/converted", out)
    assert divergence_from_source(out) == pytest.approx(KL, rel=0.01)
    assert inspect(out, Recipe(), False)["conversion"]["source_format"] == "awq"
    page = out / "saliq-report.html"
    page.write_bytes(page.read_bytes() + b"stale")
    assert saliq.report(out) == page and b"stale" not in page.read_bytes()
    saliq.convert(STORED / "v1/result", out, "compressed-tensors", overwrite=True)
    assert not {"saliq-replaced", "quantize_config.json", page.name} & {
        p.name for p in out.iterdir()
    }


@pytest.mark.parametrize(
    ("kind", "file", "key"),
    [
        ("result", "saliq-report.json", "schema_version"),
        ("unfinished", "saliq-unfinished/journal.json", "format_version"),
    ],
)
def test_a_later_version_is_refused_and_kept(out, kind, file, key):
    shutil.copytree(STORED / "v1" / kind, out)
    (out / file).write_text(json.dumps(json.loads((out / file).read_text()) | {key: 99}))
    with pytest.raises(saliq.OutputError, match="version 99"):
        quantize(SOURCE, out, **OPTIONS)
    assert all_bytes(STORED / "v1" / kind).keys() <= all_bytes(out).keys()


PRIVATE = ("data.json", "train.jsonl", "train.py")


@pytest.fixture
def littered(tmp_path):
    """The source of the runs `littered` and `stuck`, which copied its private files."""
    folder = shutil.copytree(SOURCE, tmp_path / "source")
    for name in PRIVATE:
        (folder / name).write_text('"swordfish"')
    return folder


def assert_as_the_clean_result(out):
    beside_weights = {path.name for path in (STORED / "v1/result").glob("[!m]*")}
    assert set(map(str, all_bytes(out))) == {*beside_weights, "model.safetensors", "README.md"}
    assert not any(b"swordfish" in content for content in all_bytes(out).values())


def test_a_result_with_private_files_is_recognized(littered, out, capsys):
    shutil.copytree(STORED / "v1/littered", out)
    (out / "train.py").unlink()
    quantize(littered, out, **OPTIONS, progress=True)
    said = capsys.readouterr().err
    assert "already finished" in said and "share it: data.json, train.jsonl." in said
    quantize(littered, out, **OPTIONS, overwrite=True)
    assert_as_the_clean_result(out)


def test_a_run_that_stuck_while_moving_in_finishes(littered, out):
    shutil.copy(STORED / "v1/result/saliq-scales.tensors", littered)
    shutil.copytree(STORED / "v1/stuck", out)
    solved = Stored()
    quantize(littered, out, **OPTIONS, on_block=solved)
    assert solved == []
    assert_as_the_clean_result(out)
    assert_same_tensors(out, STORED / "v1/littered")
    scales = "saliq-scales.tensors"
    assert weight_bytes(out)[scales] == weight_bytes(STORED / "v1/littered")[scales]


def test_the_loss_of_a_needed_file_makes_another_job(littered, out):
    shutil.copytree(STORED / "v1/littered", out)
    (littered / "generation_config.json").unlink()
    with pytest.raises(saliq.OutputError, match=r"generation_config\.json changed"):
        quantize(littered, out, **OPTIONS)
