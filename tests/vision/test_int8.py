import copy

import pytest
import torch
import transformers
from torch import nn

from saliq.core.errors import ModelError
from saliq.runtime.int8_tower import use_kernels
from saliq.vision.int8 import Int8Linear, int8_product, to_int8
from saliq.vision.smoothing import recording_maxima, smooth

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SHAPES = [(1, 1, 1), (3, 5, 31), (16, 8, 32), (17, 70, 100), (130, 1152, 4304)]


def codes(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    values = torch.randint(-127, 128, shape, dtype=torch.int8, generator=generator)
    values[0] = -127  # The largest sums, which would saturate 16 bits if added carelessly.
    return values


def exact(inputs, weight):
    return (inputs.double() @ weight.double().T).int()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "columns", "depth"), SHAPES)
def test_the_product_is_exact(device, rows, columns, depth):
    inputs, weight = codes(rows, depth), codes(columns, depth)
    found = int8_product(inputs.to(device), weight.to(device))
    assert found.dtype == torch.int32
    assert torch.equal(found.cpu(), exact(inputs, weight))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bias", [False, True])
def test_each_token_has_its_own_scale(device, dtype, bias):
    torch.manual_seed(0)
    linear = nn.Linear(72, 20, bias).requires_grad_(False)
    inputs = torch.randn(2, 3, 72) * torch.tensor([1e-2, 1, 1e3])[:, None]
    inputs[1, 1] = 0
    plain, expected = nn.Sequential(Int8Linear.from_linear(linear)).to(device), linear(inputs)
    use_kernels(packed := copy.deepcopy(plain), dtype)
    assert not isinstance(packed[0], Int8Linear)
    for found in (layer(inputs.to(device, dtype)) for layer in (plain, packed)):
        assert found.dtype == dtype
        assert ((found.cpu() - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()


@pytest.fixture
def encoder():
    """With one loud channel after each norm, which the weights barely use."""
    torch.manual_seed(0)
    config = transformers.SiglipVisionConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
    )
    encoder = transformers.SiglipVisionModel(config).encoder.eval().requires_grad_(False)
    for name, parameter in encoder.named_parameters():
        if "layer_norm" in name:
            parameter.normal_(0.5, 0.2)[5] = 60
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "fc1.weight")):
            parameter[:, 5] /= 60
    return encoder


def test_smoothing_keeps_the_function_and_helps_int8(encoder):
    inputs = torch.randn(2, 30, 32)
    with recording_maxima(encoder) as maxima:
        expected = encoder(inputs).last_hidden_state
    normed = encoder.layers[0].layer_norm1(inputs)
    assert torch.equal(maxima["layers.0.self_attn.k_proj"], normed.abs().amax((0, 1)))

    smoothed = copy.deepcopy(encoder)
    smooth(smoothed, {f"vision_tower.vision_model.encoder.{n}": v for n, v in maxima.items()})
    torch.testing.assert_close(smoothed(inputs).last_hidden_state, expected, atol=1e-4, rtol=0)
    errors = []
    for model in (encoder, smoothed):
        to_int8(model)
        errors.append((model(inputs).last_hidden_state - expected).norm())
    assert errors[1] < errors[0] / 3


def test_maxima_of_another_tower_change_nothing(encoder):
    before = copy.deepcopy(encoder.state_dict())
    maxima = {f"layers.0.{name}": torch.ones(32) for name in ("self_attn.q_proj", "mlp.fc1")}
    with pytest.raises(ModelError, match=r"layers\.1\.self_attn\.q_proj"):
        smooth(encoder, maxima)
    torch.testing.assert_close(encoder.state_dict(), before, atol=0, rtol=0)
