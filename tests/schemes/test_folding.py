"""Folding a scale leaves the function as it was."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from saliq.core.scale_groups import Producer, Reader
from saliq.schemes import folding
from saliq.schemes.integer import IntegerScheme
from saliq.schemes.weight import QuantizedWeight

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
seeds = st.integers(0, 2**32)
widths = st.integers(1, 40)


def drawn(seed, width, repeats=1):
    """Some of `width` rows, each feeding `repeats` inputs in any order, and a scale for those."""
    torch.manual_seed(seed)
    rows = torch.randperm(width)[: 1 + seed % width].repeat(repeats)
    return rows, torch.randn(width).exp()[rows]


@seeded
@given(
    seeds,
    widths,
    st.sampled_from(["gain", "offset gain"]),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
def test_norm_fold_is_exact_in_the_stored_type(seed, width, kind, dtype):
    rows, wanted = drawn(seed, width)
    offset = float(kind == "offset gain")
    weight = (torch.randn(width) * (torch.rand(width) > 0.2) - offset).to(dtype)
    folded, scale = folding.fold_gain(Producer("n", kind, rows), {"n.weight": weight}, wanted)
    before, after = weight.float() + offset, folded["n.weight"].float() + offset
    assert folded["n.weight"].dtype == dtype and (scale > 0).all()
    torch.testing.assert_close(after * folding.row_scales(rows, scale, width), before)
    sizeable = before[rows].abs() > 0.5
    torch.testing.assert_close(scale[sizeable], wanted[sizeable], rtol=0.25, atol=0)


@seeded
@given(seeds, widths, st.integers(1, 3))
def test_linear_fold_divides_its_outputs(seed, width, repeats):
    rows, scale = drawn(seed, width, repeats)
    producer = Producer("v", "linear", rows)
    codes, zeros = (torch.randint(16, (width, n), dtype=torch.uint8) for n in (32, 2))
    weight = QuantizedWeight(codes, (torch.rand(width, 2) + 0.1).half(), zeros)
    bias = torch.randn(width)
    after = folding.fold_steps(producer, weight, scale, IntegerScheme()).dequantize()
    torch.testing.assert_close(
        after[rows] * scale[:, None], weight.dequantize()[rows], rtol=1e-3, atol=0
    )
    torch.testing.assert_close(
        folding.fold_bias(producer, {"v.bias": bias}, scale)["v.bias"][rows] * scale, bias[rows]
    )
    others = sorted(set(range(width)) - set(rows.tolist()))
    assert torch.equal(after[others], weight.dequantize()[others])


@seeded
@given(seeds, widths, st.sampled_from([0, 1]))
def test_reader_sees_the_same_product(seed, width, axis):
    torch.manual_seed(seed)
    inputs, scale, weight = torch.randn(3, width), torch.randn(width).exp(), torch.randn(width, 5)
    stored = {"r.weight": weight.T if axis else weight}
    folded = folding.fold_readers([Reader("r.weight", axis)], stored, scale)["r.weight"]
    torch.testing.assert_close(inputs / scale @ (folded.T if axis else folded), inputs @ weight)


@seeded
@given(seeds, widths)
def test_bounds_keep_everything_in_float16(seed, width):
    torch.manual_seed(seed)
    gain, consumers = (10 ** (4.5 * torch.rand(*shape)) for shape in [(width,), (width, 3)])
    producer = Producer("n", "gain", torch.arange(width))
    least = folding.smallest_scale(producer, {"n.weight": gain}, None)
    assert (gain / least).half().isfinite().all()
    assert (consumers * folding.largest_scale(consumers)[:, None]).half().isfinite().all()
