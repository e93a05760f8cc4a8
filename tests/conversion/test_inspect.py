"""`saliq inspect` on anybody's checkpoint. tests/consumers checks its verdicts on the engines."""

import json
import shlex
import struct

import pytest
import torch
from conversion.samples import CASES, DOWN, WIDE, edit_entry, edit_tensors, quantized
from runtime.checkpoints import edit_json, save_packed
from tiny import save_tiny, tiny_model
from typer.testing import CliRunner

from saliq import ModelError, convert
from saliq.cli import app


def run(*words):
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def inspect(path, *options):
    return json.loads(run("inspect", path, "--json", *options))


def problems(path, engine, *options):
    verdict = inspect(path, *options)["engines"][engine]
    fatal = [finding for finding in verdict["findings"] if finding["fatal"]]
    assert verdict["loads"] == (not fatal)
    return fatal


MAIN_CASES = (
    *("sound", "legacy file", "wrong group size", "marlin", "regex", "half of qkv", "gpt2"),
    *("experts as awq", "falcon with ones", "not ignored", "uneven gptq", "head not named"),
)


@pytest.mark.parametrize(
    "case", [c if c in MAIN_CASES else pytest.param(c, marks=pytest.mark.slow) for c in CASES]
)
def test_each_problem_is_found_and_its_command_fixes_it(tmp_path, case):
    make, *expected = CASES[case]
    folder = make(tmp_path / "it's a $model")
    for engine, words in zip(("transformers", "vllm"), expected, strict=True):
        found = problems(folder, engine)
        if words is None:
            assert found == []
            continue
        assert words in found[0]["problem"]
        if found[0]["fix"].startswith("saliq convert"):
            _, *command = shlex.split(found[0]["fix"])
            run(*command)
            if "dense" in command:
                assert inspect(command[2])["kind"] == "source"
            else:
                assert problems(command[2], engine) == []


def test_a_file_of_llm_awq(tmp_path):
    save_packed(tmp_path / "a")
    convert(tmp_path / "a", file := tmp_path / "w-v2.pt", "llm-awq")
    model = ("--model", save_tiny(tmp_path / "float"))
    found = inspect(file, *model)
    assert (found["format"], found["group_size"]) == ("llm-awq", 32)
    _, *command = shlex.split(problems(file, "vllm", *model)[0]["fix"])
    run(*command)
    assert problems(command[2], "vllm") == []


def test_what_people_see(tmp_path):
    result = quantized(tmp_path / "a", source := save_tiny(tmp_path / "float", **WIDE))
    shown = run("inspect", result)
    assert "awq: 4 bits, group size 128, with zero points" in shown
    assert "transformers  should load it" in shown
    assert "Valid tensor-parallel degrees: 1." in shown
    report = json.loads((result / "saliq-report.json").read_text())
    assert inspect(result)["size"] == report["size"]
    assert inspect(source, "--tensor-parallel", "2")["group_size"] == 64
    assert "14 layers to 4 bits, group size 128" in run("inspect", source)


def test_names_from_the_files_cannot_command_a_terminal(tmp_path):
    save_packed(tmp_path)
    edit_tensors(tmp_path, {"model.layers.0.\x1b[2Jx.weight": torch.ones(2, 2)})
    assert r"\x1b[2Jx" in run("inspect", tmp_path)


def test_tensors_that_do_not_fit_the_model(tmp_path):
    save_packed(tmp_path)
    edit_json(tmp_path / "config.json", intermediate_size=1 << 24)
    assert "calls for [64, 16777216]" in problems(tmp_path, "vllm")[0]["problem"]


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 5}, "the bit width 5"),
    ],
)
def test_other_methods_are_described_but_not_judged(tmp_path, entry, reason):
    edit_json(save_tiny(tmp_path) / "config.json", quantization_config=entry)
    assert inspect(tmp_path)["engines"] is None
    assert reason in run("inspect", tmp_path)
    with pytest.raises(ModelError, match=reason):
        convert(tmp_path, tmp_path.with_name("out"))


def header(content, length=None):
    text = json.dumps(content).encode()
    return struct.pack("<Q", len(text) if length is None else length) + text


def tensor(shape, end):
    return {"x.qweight": {"dtype": "I32", "shape": shape, "data_offsets": [0, end]}}


@pytest.mark.parametrize(
    "content",
    [
        b"",
        header({}, 1 << 62),
        header({}, 90_000_000),
        header(tensor([1 << 20, 1 << 20], 1 << 42)),
        header(tensor([1 << 62, 1 << 62], 4)) + bytes(4),
        header(tensor([-1, -1], 4)) + bytes(4),
        struct.pack("<Q", 100_000) + b"[" * 100_000,
    ],
    ids=range(7),
)
def test_corrupt_headers(tmp_path, content):
    save_packed(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match="cut short or damaged"):
        inspect(tmp_path)
    with pytest.raises(ModelError, match="cut short or damaged"):
        convert(tmp_path, tmp_path.with_name("out"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{DOWN}.qweight": torch.empty(1 << 40, 0, dtype=torch.int32)}, "calls for a matrix"),
        ({f"{DOWN}.scales": torch.ones(4)}, "calls for a matrix"),
        ({f"{DOWN}.qzeros": torch.ones(4, 8)}, r"qzeros in .* is torch\.float32"),
        ({f"{DOWN}.qzeros": None}, "qzeros is missing"),
        ({f"{DOWN}.g_idx": torch.ones(128)}, "g_idx in .* is no part of"),
    ],
)
def test_packed_tensors_that_make_no_sense(tmp_path, changes, message):
    save_packed(tmp_path)
    with pytest.raises(ModelError, match=message):
        inspect(edit_tensors(tmp_path, changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_size": "128"}, "impossible group size"),
        ({"modules_to_not_convert": "visual"}, "not a list of names"),
        ({"modules_to_not_convert": ["("]}, "cannot be used"),
        ({"modules_to_not_convert": ["((a{999}){999}){999}"]}, "repeats too often"),
    ],
)
def test_entries_that_make_no_sense(tmp_path, changes, message):
    save_packed(tmp_path)
    with pytest.raises(ModelError, match=message):
        inspect(edit_entry(tmp_path, **changes))


def test_sizes_in_a_configuration_allocate_nothing(tmp_path):
    """GPT-J builds a table as long as its context."""
    save_packed(tmp_path, tiny_model("gptj", rotary_dim=8))
    edit_json(tmp_path / "config.json", n_positions=1 << 36)
    assert inspect(tmp_path)["format"] == "awq"
