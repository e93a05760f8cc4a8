"""`linear` and `grouped_linear` with whichever kernels each device chooses."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from saliq import kernels
from saliq.kernels.cpu import huge_pages
from saliq.kernels.weight import prepare_records
from saliq.schemes.weight import QuantizedWeight

from . import reference
from .reference import BFLOAT, FLOAT, HALF, assert_matches, random_weight

DTYPES = [HALF, BFLOAT, FLOAT]
# Outputs, inputs and group width: every standard group, per channel, and sizes off every tile.
SHAPES = [
    (128, 256, 128),
    (72, 192, 64),
    (200, 96, 32),
    (64, 200, 200),
    (3, 144, 48),
    (130, 768, 384),
    (66, 72, 24),
    (9, 35, 7),
]
ROWS = [1, 2, 3, 7, 16, 17, 33, 65, 129, 300]


@pytest.fixture(params=reference.DEVICES)
def device(request):
    return torch.device(request.param)


def prepared(device, *shape, **options):
    weight = random_weight(*shape, device=device, **options)
    return weight, kernels.prepare(weight, device)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_shape_at_every_size(device, shape, dtype):
    weight, packed = prepared(device, *shape)
    for rows in ROWS:
        x = torch.randn(rows, shape[1], device=device).to(dtype)
        bias = torch.randn(shape[0], device=device).to(dtype)
        reference.poison_free_memory((rows, shape[0]), dtype, device)
        actual, expected = kernels.linear(x, packed, bias), reference.product(x, weight, bias)
        # Three outputs are too few for a row's error to be near its average.
        assert_matches(*(t.flatten() if shape[0] < 16 else t for t in (actual, expected)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step_dtype", DTYPES)
def test_any_mix_of_dtypes(device, dtype, step_dtype):
    weight, packed = prepared(device, 128, 256, 128, step_dtype=step_dtype, symmetric=True)
    for rows, bias_dtype in zip((1, 17, 300), DTYPES, strict=True):
        x = torch.randn(rows, 256, device=device).to(dtype)
        bias = torch.randn(128, device=device).to(bias_dtype)
        assert_matches(kernels.linear(x, packed, bias), reference.product(x, weight, bias), dtype)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:3, ::2],
        lambda x: x.T[:40, :128],
        lambda x: x.flatten()[1:129],
        lambda x: x[0, :128].expand(5, -1),
        lambda x: x[:6].view(3, 4, 128).transpose(0, 1),
        lambda x: x[:0, :128],
        lambda x: x[:2, :128].view(2, 1, 128)[:, :0],
    ],
    ids=["strided", "transposed", "unaligned", "expanded", "batched", "empty", "empty-batches"],
)
def test_any_view_as_input(device, view):
    weight, packed = prepared(device, 128, 128, 128)
    x = view(torch.randn(128, 256, device=device).half())
    bias = torch.randn(256, device=device).half()[::2]
    assert_matches(kernels.linear(x, packed, bias), reference.product(x, weight, bias), HALF)


@pytest.mark.parametrize(("dtype", "size"), [(HALF, 6e4), (BFLOAT, 1e30), (FLOAT, 1e30)])
@pytest.mark.parametrize("rows", [1, 17, 300])
def test_large_activations(device, dtype, size, rows):
    weight, packed = prepared(device, 128, 256, 128)
    x = torch.randn(rows, 256, device=device)
    x[:, 5], x[:, 6] = size, -size
    x = x.to(dtype)
    assert_matches(kernels.linear(x, packed), reference.product(x, weight), dtype)


@pytest.mark.parametrize("rows", [3, 17, 300])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_row_stays_bad_and_spoils_no_other(device, rows, poison):
    _, packed = prepared(device, 128, 192, 64)
    x = torch.randn(rows, 192, device=device).half()
    x[2] = 0
    clean = kernels.linear(x, packed)
    x[1, 0] = poison
    spoiled = kernels.linear(x, packed)
    assert not spoiled[1].isfinite().any()
    assert torch.equal(spoiled[0], clean[0]) and torch.equal(spoiled[2:], clean[2:])
    assert not clean[2].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_for_an_adapter(device, dtype):
    weight, packed = prepared(device, 200, 256, 128)
    x = torch.randn(2, 3, 256, device=device).to(dtype).requires_grad_()
    bias = torch.randn(200, device=device).to(dtype).requires_grad_()
    gradient = torch.randn(2, 3, 200, device=device).to(dtype)
    result = kernels.linear(x, packed, bias)
    result += 1  # As LoRA layers do.
    result.backward(gradient)
    assert_matches(x.grad, gradient.double() @ reference.dense(weight), dtype)
    assert_matches(bias.grad, gradient.double().sum((0, 1)), dtype)


@pytest.mark.parametrize("rows", [1, 300])
def test_a_result_without_gradient_can_gain_one_in_place(device, rows):
    _, packed = prepared(device, 72, 128, 128)
    result = kernels.linear(torch.randn(1, rows, 128, device=device), packed)
    update = torch.ones_like(result, requires_grad=True)
    result += update
    result.sum().backward()
    assert torch.equal(update.grad, torch.ones_like(result))


@pytest.mark.parametrize("rows", [1, 300])
def test_autocast_changes_nothing(device, rows):
    _, packed = prepared(device, 128, 256, 128)
    x = torch.randn(rows, 256, device=device)
    with torch.autocast(device.type, BFLOAT):
        inside = kernels.linear(x, packed)
    assert torch.equal(inside, kernels.linear(x, packed))


def test_threads_share_a_weight(device):
    _, packed = prepared(device, 128, 256, 128)
    inputs = torch.randn(32, 4, 256, device=device).half()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: kernels.linear(x, packed), inputs))
    assert all(map(torch.equal, results, (kernels.linear(x, packed) for x in inputs)))


def test_the_kernel_depends_on_the_rows(device):
    _, packed = prepared(device, 128, 256, 128)
    names = [kernels.kernel_name(packed, rows, HALF) for rows in (1, 16, 512)]
    assert names[0] != names[2] and "portable" not in names


def test_the_compiler_sees_one_operation_for_each_product(device):
    _, packed = prepared(device, 128, 128, 128)
    experts, bounds = kernels.stack([packed, packed]), torch.tensor([0, 1, 3], device=device)
    calls = []

    def backend(graph, _inputs):
        calls.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph

    def both(x):
        return kernels.grouped_linear(kernels.linear(x, packed), experts, bounds)

    x = torch.randn(3, 128, device=device).half()
    assert torch.equal(torch.compile(both, backend=backend, fullgraph=True)(x), both(x))
    assert calls == ["saliq.linear.default", "saliq.grouped_linear.default"]


def test_the_registration_is_sound():
    _, packed = prepared(torch.device("cpu"), 72, 64, 32)
    x, bias = torch.randn(2, 3, 64, requires_grad=True), torch.randn(72, requires_grad=True)
    arguments = (x, bias, list(packed.tensors), *packed.description, False)
    outcomes = torch.library.opcheck(torch.ops.saliq.linear.default, arguments)
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("counts", [[1, 0, 1, 0, 0], [0, 70, 3, 0, 130], [400] * 5, [0] * 5])
@pytest.mark.parametrize("dtype", DTYPES)
def test_experts(device, counts, dtype):
    weights, packed = zip(*(prepared(device, 72, 256, 128) for _ in counts), strict=True)
    bounds = torch.tensor([0, *counts], device=device).cumsum(0, dtype=torch.int32)
    x = torch.randn(sum(counts) + 2, 256, device=device).to(dtype)
    actual = kernels.grouped_linear(x, kernels.stack(packed), bounds)
    assert_matches(actual, reference.grouped_product(x, weights, bounds.tolist()), dtype)


def test_gradients_through_experts(device):
    weights, packed = zip(*(prepared(device, 72, 128, 128) for _ in range(2)), strict=True)
    x = torch.randn(5, 128, device=device, requires_grad=True)
    exact = x.detach().double().requires_grad_()
    bounds = torch.tensor([0, 2, 5], device=device)
    kernels.grouped_linear(x, kernels.stack(packed), bounds).sum().backward()
    reference.grouped_product(exact, weights, bounds.tolist()).sum().backward()
    assert_matches(x.grad, exact.grad, FLOAT)


def assert_same_weight(actual, expected):
    for name in ("codes", "steps", "zeros"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name), rtol=0, atol=0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("step_dtype", [HALF, BFLOAT])
def test_packing_loses_nothing(device, shape, step_dtype):
    weight, packed = prepared(device, *shape, step_dtype=step_dtype)
    assert_same_weight(packed.restore(), weight)
    assert_same_weight(prepare_records(weight).restore(), weight)
    other = kernels.prepare(random_weight(*shape, step_dtype), device)
    assert_same_weight(kernels.stack([other, packed])[1].restore(), weight)


def test_joined_weights_give_their_outputs_in_turn(device):
    weights, parts = zip(*(prepared(device, n, 256, 64) for n in (128, 64, 70)), strict=True)
    joined, x = kernels.join(parts), torch.randn(3, 256, device=device).half()
    expected = torch.cat([reference.product(x, weight) for weight in weights], dim=1)
    assert_matches(kernels.linear(x, joined), expected, HALF)
    assert_same_weight(joined.outputs(128, 192).restore(), weights[1])
    assert kernels.join(parts[::-1]) is None
    assert kernels.join([parts[0], prepared(device, 64, 256, 128)[1]]) is None


@pytest.mark.parametrize("outputs", [128, 17 * 1024], ids=["small", "huge-pages"])
def test_a_weight_is_held_once_and_can_be_copied(device, outputs):
    weight, packed = prepared(device, outputs, 256, 128)
    kernels.linear(torch.ones(256, device=device), packed)
    assert sum(t.untyped_storage().nbytes() for t in packed.tensors) == outputs * (256 // 2 + 2 * 3)
    for copied in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert_same_weight(copied.restore(), weight)


def test_bad_arguments_are_refused():
    weight, packed = prepared(torch.device("cpu"), 8, 32, 32)
    x, experts = torch.ones(2, 32), kernels.stack([packed])
    wide = QuantizedWeight(weight.codes, weight.steps, weight.zeros, bits=7)
    cases = {
        "takes 32 inputs": lambda: kernels.linear(x[:, 1:], packed),
        "float16, bfloat16 or float32": lambda: kernels.linear(x.double(), packed),
        "bias needs shape": lambda: kernels.linear(x, packed, torch.ones(7)),
        "input must be too": lambda: kernels.linear(x.to("meta"), packed),
        "bias must be too": lambda: kernels.linear(x, packed, torch.ones(8, device="meta")),
        "2 integer bounds": lambda: kernels.grouped_linear(x, experts, torch.tensor([0])),
        "one shape": lambda: kernels.stack([packed, packed.outputs(0, 4)]),
        "at most 6 bits": lambda: kernels.prepare(wide, x.device),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_huge_pages_start_as_zeros_and_can_be_copied():
    made = huge_pages.zeros((3, huge_pages.HUGE_PAGE_BYTES + 1), BFLOAT, torch.device("cpu"))
    copied = copy.deepcopy(made)
    made[2, -1] = 1
    assert made.sum() == 1 and torch.equal(copied, torch.zeros_like(made))
