"""The real mlx-lm, on MLX's CPU build."""

import os

import pytest
import torch
from consumers.engines import INSTALLED, Engine
from consumers.judging import IDS, distances, expected_logprobs
from runs import quantize
from tiny import save_tiny

import saliq
from saliq.formats.mlx import MODEL_TYPES
from saliq.hf.config import read_config

pytestmark = pytest.mark.consumers

_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
SETTINGS = {
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": _EXPERTS | {"head_dim": 16},
}


@pytest.fixture(scope="module")
def mlx(tmp_path_factory):
    python = os.environ.get("MLX_PYTHON", INSTALLED / "mlx/bin/python")
    engine = Engine(python, "load_mlx.py", tmp_path_factory, PYTHONPATH="")
    yield engine
    engine.close()


def source_of(folder, family):
    return save_tiny(folder / "source", family, dtype=torch.bfloat16, **SETTINGS.get(family, {}))


def assert_right(mlx, folder, tolerance=1e-3, **options):
    seen = mlx.observe(folder, IDS, **options)
    assert "error" not in seen, seen
    assert distances(seen["logprobs"], expected_logprobs(folder)).max() < tolerance
    assert seen["dtype"] == "mlx.core.bfloat16"


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_every_family(tmp_path, mlx, family):
    quantize(source_of(tmp_path, family), tmp_path / "out", format="mlx", effort="awq")
    assert_right(mlx, tmp_path / "out")
    assert (
        read_config(tmp_path / "out").rope_parameters
        == read_config(tmp_path / "source").rope_parameters
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"bits": 3, "head_bits": 8, "skip": "layers.0.mlp"}),
        ("llama", {"bits": 5, "head_bits": 6}),
        ("qwen3_moe", {"target_bits": 4.2}),
        ("gemma3_text", {"embedding_bits": 8}),  # They are its head too.
    ],
)
def test_other_widths(tmp_path, mlx, family, options):
    quantize(source_of(tmp_path, family), tmp_path / "out", format="mlx", **options)
    assert_right(mlx, tmp_path / "out")


def test_a_tied_table_that_was_loaded_and_saved(tmp_path, mlx):
    source = source_of(tmp_path, "gemma3_text")
    quantize(source, tmp_path / "out", format="mlx", effort="rtn", embedding_bits=8)
    saliq.load(tmp_path / "out", torch.bfloat16, "cpu").save_pretrained(tmp_path / "saved")
    assert_right(mlx, tmp_path / "saved")


def test_a_converted_result(tmp_path, mlx):
    quantize(source_of(tmp_path, "qwen2"), tmp_path / "awq", effort="rtn")
    saliq.convert(tmp_path / "awq", tmp_path / "out", "mlx")
    assert_right(mlx, tmp_path / "out")


def test_we_read_what_it_quantizes(tmp_path, mlx):
    """Its embeddings are packed too."""
    source = source_of(tmp_path, "llama")
    assert_right(mlx, tmp_path / "theirs", quantized_from=str(source))
