"""`--fit`, and the choices that `saliq inspect` lists."""

import json
import re

import pytest
import torch
import transformers
from runs import config_of, quantize
from tiny import save_tiny
from typer.testing import CliRunner

import saliq
from saliq.cli import app
from saliq.quantization.choices.engine_memory import cache_bytes
from saliq.recipe.fit import Fit

GIB = 1 << 30
LLAMA_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    **{"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072},
}


def inspected(path, *options):
    arguments = ["inspect", str(path), "--json", "--device", "cpu", *map(str, options)]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def fitted(source, out, memory, **options):
    return quantize(source, out, **{"group_size": None, "fit": memory} | options)


def weight_files(folder):
    return sum(file.stat().st_size for file in folder.glob("model*.[sg]*"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 768,
        "vocab_size": 512,
        "dtype": torch.bfloat16,
    }
    return save_tiny(tmp_path_factory.mktemp("source"), **sizes)


@pytest.fixture(scope="module")
def config_alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    transformers.LlamaConfig(**LLAMA_8B, dtype="bfloat16").save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "engine",
    [
        "vllm",
        "llama.cpp",
        *(pytest.param(e, marks=pytest.mark.slow) for e in ("mlx", "transformers")),
    ],
)
def test_a_rung_is_taken_when_just_it_fits_and_has_its_size(source, tmp_path, engine):
    rungs = inspected(source, "--engine", engine)["choices"]["rungs"]
    assert [r["error"] for r in rungs] == sorted(r["error"] for r in rungs)
    assert rungs[-1]["needed_bytes"] == min(r["needed_bytes"] for r in rungs)
    for index, rung in enumerate((rungs[0], rungs[-1])):
        out = tmp_path / str(index)
        report = fitted(source, out, rung["needed_bytes"], engine=engine, effort="rtn")
        assert rung["options"].items() <= report["recipe"].items()
        assert weight_files(out) == pytest.approx(rung["file_bytes"], rel=0.02)


def test_memory_between_two_widths_is_used(source, tmp_path, capsys):
    rungs = {r["flags"]: r for r in inspected(source)["choices"]["rungs"]}
    four, eight = rungs["--bits 4 --group-size 128"], rungs["--bits 8"]
    memory = (four["needed_bytes"] + 2 * eight["needed_bytes"]) // 3
    report = fitted(source, tmp_path, memory, progress=True)
    assert {layer["bits"] for layer in report["layers"]} == {6, 8}
    assert report["engines"]["vllm"]["loads"]
    assert four["file_bytes"] < weight_files(tmp_path)
    assert weight_files(tmp_path) <= 1.02 * (four["file_bytes"] + 2 * eight["file_bytes"]) / 3
    said = capsys.readouterr().err
    assert re.match(r"For vllm in .*: --target-bits .* --min-bits 6 .*--max-model-len 512", said)
    assert fitted(source, tmp_path, memory)["files"] == report["files"]


def test_the_least_memory_that_is_named_does(source, tmp_path):
    with pytest.raises(saliq.SettingsError, match="The least that would do is") as refusal:
        fitted(source, tmp_path / "out", "100MiB")
    assert not (tmp_path / "out").exists()
    least = re.search(r"do is ([\d.]+GiB)", str(refusal.value))[1]
    fitted(source, tmp_path / "out", least, effort="rtn")
    assert config_of(tmp_path / "out")["quantization_config"]


def test_fp4_is_offered_only_for_a_gpu_that_is_named(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "tie_word_embeddings": True}
    source = save_tiny(tmp_path, **sizes)
    for options, is_offered in (((), False), (("--gpu", "L4"), True)):
        rungs = inspected(source, *options)["choices"]["rungs"]
        assert any(rung["flags"] == "--scheme nvfp4a16" for rung in rungs) == is_offered


def test_transformers_gets_nothing_that_it_would_expand(tmp_path):
    source = save_tiny(tmp_path / "source", "mixtral", num_local_experts=4)
    with pytest.raises(saliq.SettingsError, match="transformers"):
        fitted(source, tmp_path / "out", "24GiB", engine="transformers")


@pytest.mark.slow
def test_an_8b_model_from_its_config_alone(config_alone):
    found = inspected(config_alone, "--fit", "24GiB", "--gpu", "RTX 4090")
    choices = found["choices"]
    assert "config.json alone" in found["notes"][0] and found["parameters"] == 8_030_261_248
    assert choices["cache_bytes"] == GIB and "--bits 8." in choices["chosen"]
    sizes = {rung["flags"]: rung["file_bytes"] for rung in choices["rungs"]}
    # 6,979,321,856 weights at 4 + 20 / 128 bits, and two tables of 128,256 by 4,096.
    assert sizes["--bits 4 --group-size 128"] == pytest.approx(5.728e9, rel=1e-3)
    longer = inspected(config_alone, "--fit", "24GiB", "--context", 110_000)["choices"]
    assert "--bits 8." not in longer["chosen"]


@pytest.mark.parametrize(
    ("family", "settings", "engine", "values"),
    [
        ("llama", {"num_key_value_heads": 8}, "vllm", 32 * 8192 * 2 * 8 * 128),
        ("deepseek_v3", {}, "vllm", 61 * 8192 * (512 + 64)),
        ("deepseek_v3", {}, "transformers", 61 * 8192 * 128 * (192 + 128)),
        ("gemma2", {}, "llama.cpp", 13 * (8192 + 4096 + 512) * 2 * 4 * 256),
        ("qwen3_next", {}, "vllm", 12 * 8192 * 2 * 2 * 256),
    ],
)
def test_the_cache(family, settings, engine, values):
    config = transformers.AutoConfig.for_model(family, **settings)
    assert cache_bytes(config, 8192, engine, is_fp8=False) == 2 * values


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *(("NVIDIA GeForce RTX 4090", 89), ("3090 ti", 86), ("rtx5090", 120), ("Tesla T4", 75)),
        *(("A100-SXM4-80GB", 80), ("A10G", 86), ("H200", 90), ("RTX 6000 Ada", 89), ("sm_90a", 90)),
    ],
)
def test_names_of_gpus(name, capability):
    assert Fit.parse(None, None, None, name).capability == capability


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit": "lots"}, "--fit takes sizes"),
        ({"bits": 3}, "Leave --bits out"),
        ({"scheme": "fp8"}, "Leave --scheme out"),
        ({"context": 0}, "--context must be"),
        ({"engine": "otter"}, "--engine must be"),
        ({"gpu": "Voodoo 2"}, "--gpu takes"),
        ({"gpu": "V100"}, "Turing or later"),
        ({"fit": None, "engine": "vllm"}, "go with --fit"),
        ({"fit": None, "min_bits": 4}, "goes with --target-bits"),
    ],
)
def test_bad_options(source, tmp_path, options, message):
    with pytest.raises(saliq.SettingsError, match=message):
        saliq.quantize(source, tmp_path / "out", **{"fit": "24GiB"} | options)
