import copy

import pytest
import torch
from torch import nn

from saliq.core.replaying import Replayed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_follows_shapes_weights_and_hooks(device):
    module, seen = nn.Linear(8, 8, device=device).requires_grad_(False), []
    replayed = Replayed(module.forward, module)
    inputs = [torch.randn(rows, 8, device=device) for rows in (3, 5, 3)]
    with torch.inference_mode():
        results = [replayed(x.clone()) for x in inputs]
    torch.testing.assert_close(results, [module(x) for x in inputs])
    module.weight = nn.Parameter(2 * module.weight, requires_grad=False)
    torch.testing.assert_close(replayed(inputs[0]), module(inputs[0]))
    torch.testing.assert_close(copy.deepcopy(replayed)(inputs[0]), module(inputs[0]))
    hooked = Replayed(module, module)
    module.register_forward_hook(lambda *_: seen.append(1))
    hooked(inputs[0]), hooked(inputs[0])
    assert len(seen) == 2
