"""Every packing at random sizes, against its formula written out element by element."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from saliq.formats import awq_gemm
from saliq.formats import gguf as gguf_blocks
from saliq.formats.gptq import GptqLayout
from saliq.formats.layout import Slot
from saliq.formats.registry import LAYOUTS, recognise
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)


def gemv_fast_place(n, k):
    return n // 4, 64 * (k // 64) + 16 * (n % 4) + 8 * (k // 32 % 2) + k % 8, k // 8 % 4


# The row, column and nibble of the code of output n and input k.
PLACES = {
    "awq": lambda n, k: (k, n // 8, n % 8 // 2 + 4 * (n % 2)),
    "awq-gemv": lambda n, k: (n, k // 8, k % 8),
    "awq-gemv-fast": gemv_fast_place,
    "llm-awq": gemv_fast_place,
    "awq-marlin": lambda n, k: (
        k // 16,
        128 * (n // 64) + 16 * (n % 8) + 4 * (k % 8 // 2) + n // 16 % 4,
        4 * (k % 2) + 2 * (n // 8 % 2) + k // 8 % 2,
    ),
    "compressed-tensors": lambda n, k: (n, k // 8, k % 8),
    "gptq": lambda n, k: (k // 8, n, k % 8),
}


def random_weight(outputs, inputs, scheme, seed=0, dtype=torch.float16):
    """Steps run from float16's subnormals to near the most that fifteen of them may be."""
    rng = torch.Generator().manual_seed(seed)
    grid = (outputs, inputs // scheme.group_width(inputs))
    codes = torch.randint(16, (outputs, inputs), generator=rng, dtype=torch.uint8)
    zeros = torch.randint(16, grid, generator=rng, dtype=torch.uint8)
    steps = (2 ** (torch.rand(grid, generator=rng) * 35 - 23)).to(dtype)
    return QuantizedWeight(codes, steps, zeros.fill_(8) if scheme.symmetric else zeros)


@st.composite
def cases(draw, format):
    layout = LAYOUTS[format]
    symmetric = format == "awq-marlin" or draw(st.booleans())
    scheme = IntegerScheme(4, draw(st.sampled_from([32, 64, 128, 256, -1])), symmetric)
    outputs = layout.output_multiple * draw(st.integers(1, 5))
    inputs = max(64, scheme.group_size) * draw(st.integers(1, 11))
    assert layout.obstacle(outputs, inputs, scheme) is None
    dtype = draw(st.sampled_from(layout.step_dtypes))
    return random_weight(outputs, inputs, scheme, draw(st.integers(0, 1 << 30)), dtype), scheme


def assert_same(actual, expected):
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=0, rtol=0)
    assert (actual.bits, actual.levels) == (expected.bits, expected.levels)


WITH_WHOLE_ZEROS = [name for name in LAYOUTS if name not in ("mlx", "gguf")]


@pytest.mark.parametrize("format", WITH_WHOLE_ZEROS)
@seeded
@given(data=st.data())
def test_a_round_trip_keeps_everything(format, data):
    weight, scheme = data.draw(cases(format))
    layout = LAYOUTS[format]
    tensors = layout.encode(weight, scheme)
    found = {part: Slot(tuple(tensor.shape), tensor.dtype) for part, tensor in tensors.items()}
    slots = layout.slots(*weight.codes.shape, scheme)
    assert {part: slot.shape for part, slot in found.items()} == {
        part: slot.shape for part, slot in slots.items()
    }
    assert all(tensor.is_contiguous() for tensor in tensors.values())
    assert recognise(found) is layout
    assert_same(layout.decode(tensors, scheme), weight)
    assert_same(QuantizedWeight(weight.codes, *layout.decode_grid(tensors, scheme)), weight)


@pytest.mark.parametrize("format", WITH_WHOLE_ZEROS)
@seeded
@given(data=st.data())
def test_each_code_is_where_the_format_says(format, data):
    weight, scheme = data.draw(cases(format))
    weight.zeros.clamp_(min=1)  # GPTQ would mirror the others.
    words = LAYOUTS[format].encode(weight, scheme)[LAYOUTS[format].codes_part]
    n, k = torch.meshgrid(*map(torch.arange, weight.codes.shape), indexing="ij")
    row, column, nibble = PLACES[format](n, k)
    assert torch.equal(words[row, column].long() >> 4 * nibble & 15, weight.codes.long())


@seeded
@given(cases("awq"))
def test_the_size_of_gemm_is_predicted(case):
    weight, scheme = case
    stored = sum(tensor.nbytes for tensor in awq_gemm.encode(weight).values())
    assert awq_gemm.encoded_bytes(*weight.codes.shape, scheme) == stored


@pytest.mark.parametrize("group_size", [64, -1])
def test_marlin_steps_are_where_the_format_says(group_size):
    scheme = IntegerScheme(4, group_size, True)
    weight, n = random_weight(192, 128, scheme), torch.arange(192)
    by_group = 64 * (n // 64) + 8 * (n % 8) + n // 8 % 8
    by_channel = 32 * (n // 32) + 8 * (n % 8 // 2) + 2 * (n // 8 % 4) + n % 2
    stored = LAYOUTS["awq-marlin"].encode(weight, scheme)["scales"]
    assert torch.equal(stored[:, by_channel if group_size == -1 else by_group].T, weight.steps)


@pytest.mark.parametrize(
    ("group_size", "inputs", "length"), [(128, 1152, 16), (64, 576, 16), (32, 64, 32), (-1, 640, 8)]
)
def test_gemv_pads_with_zeros(group_size, inputs, length):
    scheme = IntegerScheme(4, group_size)
    weight = random_weight(8, inputs, scheme)
    steps = LAYOUTS["awq-gemv"].encode(weight, scheme)["scales"]
    assert steps.shape == (8, length)
    assert LAYOUTS["awq-gemv"].count_groups(steps) == weight.steps.shape[1]


@seeded
@given(cases("gptq"))
def test_a_plain_gptq_reader_gets_the_same_weights(case):
    weight, scheme = case
    tensors = LAYOUTS["gptq"].encode(weight, scheme)
    shifts = 4 * torch.arange(8)
    codes = (tensors["qweight"][:, None].long() >> shifts[:, None] & 15).flatten(0, 1)
    zeros = (tensors["qzeros"][..., None].long() >> shifts & 15).flatten(1) + 1
    assert zeros.max() <= 15
    index = tensors["g_idx"]
    dense = (codes - zeros[index]) * tensors["scales"][index].float()
    assert torch.equal(dense.T, weight.dequantize())


@pytest.mark.parametrize(
    ("layout", "word"),
    [
        (GptqLayout(), 0x6543210F),
        (GptqLayout(borrows=True), 0x654320FF),
        (GptqLayout(version=2), 0x76543210),
    ],
)
def test_each_way_of_storing_a_gptq_zero_point_of_0(layout, word):
    tensors = {"qzeros": torch.tensor([[word]], dtype=torch.int32), "scales": torch.ones(1, 8)}
    assert layout.decode_grid(tensors, IntegerScheme())[1].flatten().tolist() == list(range(8))


@seeded
@given(cases("awq"))
def test_the_gguf_library_reads_our_blocks(case):
    weight, scheme = case
    kind = gguf.GGMLQuantizationType[gguf_blocks.type_name(scheme)]
    read = torch.from_numpy(gguf.dequantize(gguf_blocks.encode(weight, scheme).numpy(), kind))
    steps = weight.steps.float().repeat_interleave(weight.group_width, dim=1)
    assert ((read - weight.dequantize()) / steps).abs().max() <= (0 if scheme.symmetric else 0.0074)


def test_offsets_that_hide_no_whole_zero_point_are_refused():
    scheme, layout = IntegerScheme(), LAYOUTS["llm-awq"]
    tensors = layout.encode(random_weight(8, 128, scheme), scheme)
    tensors["scaled_zeros"] = -2.5 * tensors["scales"]
    with pytest.raises(ValueError, match="not whole zero points"):
        layout.decode(tensors, scheme)


@pytest.mark.parametrize(
    ("format", "size", "scheme", "reason"),
    [
        ("awq", (12, 128), IntegerScheme(), "12 outputs are not a multiple of 8"),
        ("awq", (8, 192), IntegerScheme(), "192 inputs are not a multiple of 128"),
        ("awq-gemv", (8, 96), IntegerScheme(4, 48), "groups hold 48"),
        ("awq-gemv-fast", (8, 96), IntegerScheme(4, 32), "96 inputs are not a multiple of 64"),
        ("awq-marlin", (64, 128), IntegerScheme(), "has zero points"),
        (
            "awq-marlin",
            (32, 128),
            IntegerScheme(symmetric=True),
            "32 outputs are not a multiple of 64",
        ),
    ],
)
def test_obstacles(format, size, scheme, reason):
    assert reason in LAYOUTS[format].obstacle(*size, scheme)
