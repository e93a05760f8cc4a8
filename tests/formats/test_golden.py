"""One layer as the other tools pack it. Each must be read, and written again, bit for bit."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from saliq.formats import gguf as gguf_blocks
from saliq.formats.layout import Slot
from saliq.formats.registry import LAYOUTS, recognise
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

GOLDEN = Path(__file__).parents[1] / "data" / "golden"
FILES = {
    "autoawq_gemm": "awq",
    "autoawq_gemv": "awq-gemv",
    "autoawq_gemv_fast": "awq-gemv-fast",
    "autoawq_marlin": "awq-marlin",
    "llmawq_v1": "awq-gemv",
    "llmawq_v2": "llm-awq",
    "llmawq_v2_bf16": "llm-awq",
    "compressed_tensors_asym": "compressed-tensors",
    "compressed_tensors_sym": "compressed-tensors",
    "gptq_v1": "gptq",
}
SYMMETRIC = ("autoawq_marlin", "compressed_tensors_sym")
exactly = {"atol": 0, "rtol": 0}


def golden(name):
    tensors = load_file(GOLDEN / f"{name}.safetensors")
    tensors.pop("bias", None)
    return tensors, tensors.pop("expected_weight"), IntegerScheme(symmetric=name in SYMMETRIC)


def source_weight(name):
    source = load_file(GOLDEN / "source.safetensors")
    if name in SYMMETRIC:
        return QuantizedWeight(source["q_sym"], source["s_sym"], torch.full_like(source["z"], 8))
    zeros = source["z"].clamp(min=1) if name == "gptq_v1" else source["z"]
    return QuantizedWeight(source["q"], source["s"], zeros)


@pytest.mark.parametrize(("name", "format"), FILES.items())
def test_recognised_read_and_written_back(name, format):
    tensors, expected, scheme = golden(name)
    layout = recognise({part: Slot(tuple(t.shape), t.dtype) for part, t in tensors.items()})
    assert layout is LAYOUTS[format]
    weight = layout.decode(tensors, scheme)
    torch.testing.assert_close(weight.dequantize().to(expected.dtype), expected, **exactly)
    torch.testing.assert_close(layout.encode(weight, scheme), tensors, **exactly)


@pytest.mark.parametrize("name", [name for name in FILES if name != "llmawq_v2_bf16"])
def test_written_from_the_source(name):
    tensors, _, scheme = golden(name)
    written = LAYOUTS[FILES[name]].encode(source_weight(name), scheme)
    torch.testing.assert_close(written, tensors, **exactly)


@pytest.mark.parametrize(("name", "fields"), [("gguf_q4_0", 1), ("gguf_q4_1", 2)])
def test_gguf_blocks(name, fields):
    """llama.cpp chose these minimums freely, so only they cannot come from a zero point."""
    tensors, expected, _ = golden(name)
    blocks = tensors["blocks"].view(128, 8, -1)
    header = blocks[..., : 2 * fields].contiguous().view(torch.float16)
    steps, minimums = header[..., 0], header[..., 1].float() if fields == 2 else -8 * header[..., 0]
    levels = (expected.view(128, 8, 32) - minimums[..., None]) / steps[..., None]
    zeros = (-minimums / steps).round().clamp(0, 15).byte()
    weight = QuantizedWeight(levels.round().byte().flatten(1), steps, zeros)

    written = gguf_blocks.encode(weight, IntegerScheme(group_size=32, symmetric=fields == 1))
    wanted = blocks.clone()
    if fields == 2:
        wanted[..., 2:4] = (-steps.float() * zeros).half()[..., None].view(torch.uint8)
    assert torch.equal(written, wanted.flatten(1))
