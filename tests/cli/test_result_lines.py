"""What `quantize`, `convert` and `inspect` print of a result."""

import shutil

import pytest
from tiny import save_tiny
from typer.testing import CliRunner

from saliq import ModelError
from saliq.cli import app


def lines(*words):
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source, out = save_tiny(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("out")
    return out, lines("quantize", source, out, "--effort", "rtn")


def test_a_run_ends_with_the_lines_that_load_it(run):
    out, printed = run
    assert printed[-5:] == [
        f"saliq saliq.load('{out}')",
        "vLLM pip install vllm",
        f"vllm serve {out}",
        "transformers pip install transformers accelerate gptqmodel",
        f"AutoModelForCausalLM.from_pretrained('{out}', device_map='auto')",
    ]


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        (
            "compressed-tensors",
            "transformers pip install transformers accelerate compressed-tensors",
        ),
        ("gptq", "transformers pip install transformers accelerate gptqmodel optimum"),
        ("awq-gemv", "vLLM stops with an error. It reads every AWQ checkpoint as gemm"),
        ("dense", "transformers pip install transformers accelerate"),
        ("gguf", "llama.cpp llama-cli --model {out}/model-Q4_1.gguf"),
    ],
)
def test_so_does_a_conversion(run, tmp_path, format, expected):
    printed = lines("convert", run[0], tmp_path, "--format", format)
    assert expected.format(out=tmp_path) in [line.split(", but")[0] for line in printed]


def test_the_recipe_shows_only_what_is_set(run):
    (recipe,) = (line for line in lines("inspect", run[0]) if line.startswith("Recipe"))
    assert "effort rtn" in recipe and "format awq" in recipe
    assert not any(word in recipe for word in ("None", "False", "[]"))


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_inspect_fails_on_a_damaged_result(run, tmp_path, name):
    file = shutil.copytree(run[0], tmp_path / "out") / name
    if name == "tokenizer.json":
        file.unlink()
    else:
        content = file.read_bytes()
        quarter = len(content) // 4
        file.write_bytes(content[: 2 * quarter] + bytes(quarter) + content[3 * quarter :])
    result = CliRunner().invoke(app, ["inspect", str(file.parent)])
    assert result.exit_code != 0
    assert isinstance(result.exception, ModelError) and name in str(result.exception)
