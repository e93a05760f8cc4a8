"""The layout that a model gets, and what is said of it. tests/consumers asks the real engines."""

import pytest
import torch
from consumers.families import save_family
from conversion.samples import all_tensors, config_of
from runs import quantize
from safetensors.torch import load
from tiny import save_tiny
from transformers import AutoModelForImageTextToText

import saliq
from census import specimens
from census.configs import tiny_config
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe

BOTH = "vLLM and transformers load it."
ONE = "vLLM loads it."
NO_ZEROS = "compressed-tensors, with no zero points in the experts"
STOPS = "transformers will stop with an error."


@pytest.mark.parametrize(
    ("family", "opening", "reason"),
    [
        ("llama", f"awq: {BOTH}", ""),
        (
            "mixtral",
            f"{NO_ZEROS}: {BOTH}",
            "As awq, transformers loads none of these packed experts",
        ),
        ("falcon", f"compressed-tensors: {BOTH}", "As awq, vLLM refuses the tensor"),
        ("gpt2", f"awq: {ONE}", f"{STOPS} It replaces only nn.Linear"),
        ("granitemoe", f"awq: {ONE}", f"{STOPS} It loads none of these packed experts"),
        ("gpt_oss", f"{NO_ZEROS}: {ONE}", "As awq, vLLM reads this model's experts only as"),
    ],
)
def test_the_default_and_its_one_line(tmp_path, family, opening, reason):
    found = inspect(save_family(tmp_path, family), Recipe(), False)
    (line,) = (note for note in found["notes"] if note.startswith("Format "))
    assert line.startswith(f"Format {opening}") and reason in line
    assert opening.startswith(found["format"])


def test_aria_gets_the_one_format_at_which_vllm_stops(tmp_path):
    model = specimens.build(AutoModelForImageTextToText, tiny_config("aria"))
    model.save_pretrained(source := tmp_path / "source")
    rows = specimens.random_text(4, seed=0).tolist()
    report = quantize(source, tmp_path / "out", effort="rtn", calib=rows, seq_len=32)
    assert report["recipe"]["format"] == "gptq"
    assert not any(verdict["loads"] for verdict in report["engines"].values())
    with pytest.raises(saliq.SettingsError, match="would not run in vLLM"):
        quantize(source, tmp_path / "other", calib=rows, format="awq")


def test_blooms_joined_attention_stays_float(tmp_path):
    source = save_tiny(tmp_path / "source", "bloom")
    report = quantize(source, tmp_path / "out", effort="rtn")
    assert report["recipe"]["format"] == "compressed-tensors"
    assert all(verdict["loads"] for verdict in report["engines"].values())
    stored = all_tensors(tmp_path / "out")
    assert "transformer.h.1.self_attention.query_key_value.weight" in stored
    assert "transformer.h.1.self_attention.dense.weight_packed" in stored


@pytest.mark.parametrize(("symmetric", "expected"), [(None, True), (False, False)])
def test_gptq_is_symmetric_unless_told_otherwise(source, out, symmetric, expected):
    report = quantize(source, out, effort="rtn", format="gptq", symmetric=symmetric)
    assert config_of(out)["quantization_config"]["sym"] is expected
    assert report["engines"]["vllm"]["loads"] is expected


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"skip": "q_proj"}, "run as one with packed layers"),
        ({"format": "gptq", "symmetric": False}, "without zero points"),
    ],
)
def test_what_the_target_cannot_load_is_refused_before_any_block(source, out, options, problem):
    with pytest.raises(saliq.SettingsError, match=f"would not run in vLLM.*{problem}"):
        quantize(source, out, target="vllm", **options)
    assert not out.exists()  # A run that had begun would have left its journal.


@pytest.mark.parametrize("family", ["llama", "falcon"])
def test_blocks_are_solved_into_the_results_layout(tmp_path, out, interrupt, family):
    source = save_family(tmp_path / "source", family)
    interrupt(source, out, blocks=1, effort="rtn")
    solved = load((out / "saliq-unfinished/block-00000.shard").read_bytes())
    quantize(source, out, effort="rtn")
    stored = all_tensors(out)
    assert solved and all(torch.equal(stored[key], tensor) for key, tensor in solved.items())


@pytest.mark.parametrize(
    "options",
    [{"effort": "standard"}, {"effort": "awq", "bits": 3}, {"effort": "rtn", "head_bits": 8}],
)
def test_a_bfloat16_models_steps_survive_the_engines_cast(tmp_path, out, options):
    quantize(save_tiny(tmp_path / "source", dtype=torch.bfloat16), out, **options)
    steps = [t for key, t in all_tensors(out).items() if key.endswith(("scales", "weight_scale"))]
    assert len(steps) >= 14
    assert all(torch.equal(each.bfloat16().float(), each.float()) for each in steps)
