"""Other widths than 4 in the layouts that hold them, against whole-number arithmetic."""

import gguf
import pytest
import torch

from saliq.formats import gguf as gguf_blocks
from saliq.formats.quant_config import parse_entry
from saliq.formats.registry import FORMATS, LAYOUTS
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

each_width = pytest.mark.parametrize("bits", [2, 3, 5, 6, 8])


def random_weight(outputs, inputs, width, bits, symmetric=False):
    torch.manual_seed(0)
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    zeros = torch.randint(1 << bits, (outputs, inputs // width), dtype=torch.uint8)
    zeros = zeros.fill_(1 << bits - 1) if symmetric else zeros
    return QuantizedWeight(codes, torch.rand(zeros.shape).half(), zeros, bits)


def stream(words):
    return sum((word % 2**32) << 32 * index for index, word in enumerate(words.tolist()))


def side_by_side(values, bits):
    return sum(value << bits * index for index, value in enumerate(values.tolist()))


@each_width
def test_compressed_tensors(bits):
    weight, scheme = random_weight(37, 96, 32, bits=bits), IntegerScheme(bits, 32)
    tensors = LAYOUTS["compressed-tensors"].encode(weight, scheme)
    slots = LAYOUTS["compressed-tensors"].slots(37, 96, scheme)
    assert {part: (t.shape, t.dtype) for part, t in tensors.items()} == slots
    assert stream(tensors["weight_packed"][5]) == side_by_side(weight.codes[5], bits)
    assert stream(tensors["weight_zero_point"][:, 2]) == side_by_side(weight.zeros[:, 2], bits)
    read = LAYOUTS["compressed-tensors"].decode(tensors, scheme)
    assert read.bits == bits and all(map(torch.equal, read.tensors, weight.tensors))


@pytest.mark.parametrize("bits", [2, 3, 8])
def test_gptq_mirrors_a_zero_point_of_0(bits):
    weight, scheme = random_weight(64, 96, 32, bits=bits), IntegerScheme(bits, 32)
    weight.zeros.clamp_(min=1)[10, 0] = 0  # At 3 bits, it straddles two words.
    tensors = LAYOUTS["gptq"].encode(weight, scheme)
    assert stream(tensors["qweight"][:, 5]) == side_by_side(weight.codes[5], bits)
    mirrored = weight.zeros[:, 0].index_fill(0, torch.tensor(10), scheme.max_code)
    assert stream(tensors["qzeros"][0]) == side_by_side(mirrored - 1, bits)
    assert tensors["scales"][0, 10] == -weight.steps[10, 0]
    assert all(map(torch.equal, LAYOUTS["gptq"].decode(tensors, scheme).tensors, weight.tensors))


@each_width
def test_gguf_holds_the_weights(bits):
    scheme = IntegerScheme(group_size=64).at(bits)
    weight = random_weight(5, 128, 64, symmetric=scheme.symmetric, bits=bits)
    kind = gguf.GGMLQuantizationType[gguf_blocks.type_name(scheme)]
    read = gguf.dequantize(gguf_blocks.encode(weight, scheme).numpy(), kind)
    rounded_minimum = 2**-7 if kind.name == "Q5_1" else 0  # Of a float16 under 32.
    assert (torch.from_numpy(read) - weight.dequantize()).abs().max() <= rounded_minimum


@each_width
def test_experts_of_one_width_share_a_target(bits):
    experts = [f"model.layers.{b}.mlp.experts.{e}.w1" for b in (1, 11) for e in range(2)]
    named = dict.fromkeys(experts[:3], IntegerScheme().at(bits))
    entry = FORMATS["compressed-tensors"].make_entry(IntegerScheme(), experts, ["lm_head"], named)
    targets = [group["targets"] for group in entry["config_groups"].values()]
    assert targets == [
        ["Linear", experts[3]],
        [experts[2], r"re:(.*\.)?layers\.1\.mlp\.experts\.\d+\."],
    ]
    assert parse_entry(entry, "").widths == {4: False, bits: bits == 8}
