"""Tiny random models that AutoAWQ 0.2.9 quantized and saved, with the logits that it computed."""

from pathlib import Path

import pytest
import torch
import transformers
from conversion.samples import assert_same_tensors
from safetensors.torch import load_file

import saliq
from saliq.quantization.inspection import inspect
from saliq.recipe.settings import Recipe

DATA = Path(__file__).parents[1] / "data" / "autoawq"
pytestmark = pytest.mark.parametrize("family", ["llama", "gpt_neox"])


@torch.no_grad()
def test_it_computes_what_autoawq_did(tmp_path, family):
    expected = load_file(DATA / f"{family}-logits.safetensors")
    saliq.convert(DATA / family, tmp_path, "dense", dtype="float32")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for model in (dense, saliq.load(DATA / family, "float32", "cpu")):
        logits = model(expected["ids"]).logits
        torch.testing.assert_close(logits, expected["logits"].float(), atol=0.01, rtol=0)


def test_it_comes_back_from_another_layout(tmp_path, family):
    saliq.convert(DATA / family, tmp_path / "b", "awq-gemv-fast")
    saliq.convert(tmp_path / "b", tmp_path / "c")
    assert_same_tensors(tmp_path / "c", DATA / family)


def test_only_its_activation_scales_would_stop_an_engine(family):
    engines = inspect(DATA / family, Recipe(), False)["engines"]
    assert engines["transformers"]["loads"]
    assert engines["vllm"]["loads"] == (family == "llama")
