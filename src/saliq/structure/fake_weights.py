"""A model run on made-up weights, to learn its structure without reading any.

Real weights would hide structure behind dead channels. The made-up linears have a low rank, so a
model of any size runs on a CPU in seconds.
"""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from saliq.core.errors import ModelError, SaliqError, first_line
from saliq.core.torch_compat import tree_leaves, version_of, without_subclass_overrides
from saliq.hf.auto_classes import listens
from saliq.hf.experts import Experts, is_experts
from saliq.hf.linears import is_linear, linear_shape, oriented
from saliq.hf.skeleton import lent, replaced, signature
from saliq.hf.speech import Listener
from saliq.hf.text_inputs import row_length_for, text_inputs
from saliq.structure.probe import agree

TOKENS = 12
_RANK = 48
_SHIFTS = 65521  # a prime


class _Watched(Tensor):
    """A weight that notices when something computes with it. Asking its dtype does not count."""

    was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_overrides():
            result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            for leaf in tree_leaves((args, kwargs)):
                if isinstance(leaf, cls):
                    leaf.was_read = True
        return result


def noise(*shape: int, seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _made_up(name: str, like: Tensor, seed: int) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    if like.ndim <= 1:
        values = noise(*like.shape, seed=seed)
        return (0.3 * values).exp() if name.endswith("weight") else 0.1 * values
    # Overlapping rows of one short vector: a matrix of any size in next to no memory.
    values = noise(sum(like.shape), seed=seed) * max(like.shape[-1], 1) ** -0.5
    return values.as_strided(like.shape, (1,) * like.ndim)


@functools.lru_cache(maxsize=32)
def _pool(length: int, variance: float) -> Tensor:
    return noise(length + _SHIFTS, seed=length) * variance**0.5


def _factor(rows: int, columns: int, seed: int) -> Tensor:
    """Cut from a pool, as thousands of experts could not each draw their own in good time."""
    start = seed * 7919 % _SHIFTS
    return _pool(rows * columns, 1 / rows)[start:][: rows * columns].view(rows, columns)


def _factors(out_features: int, in_features: int, seed: int) -> tuple[Tensor, Tensor]:
    return _factor(in_features, _RANK, 2 * seed), _factor(_RANK, out_features, 2 * seed + 1)


def _only_multiplies(linear: nn.Module) -> bool:
    """Whether a subclass of a linear computes `x W + b` and nothing else."""
    tensors = {name: _made_up(name, p, seed=0) for name, p in linear.named_parameters()}
    # A product would copy overlapping rows out. Pages that stay zero take no memory.
    sparse = torch.from_numpy(np.zeros(tensors["weight"].shape, np.float32))
    for rows in (slice(_RANK), slice(-_RANK, None)):
        sparse[rows] = tensors["weight"][rows]
    tensors["weight"] = sparse
    inputs = noise(1, 2, linear_shape(linear)[1], seed=0) * torch.tensor([[1.0], [100.0]])
    try:
        with lent(linear, tensors):
            actual = linear(inputs)
        weight = oriented(linear, tensors["weight"])
    except Exception:  # From the model's own code.
        return False
    expected = nn.functional.linear(inputs, weight, tensors.get("bias"))
    return isinstance(actual, Tensor) and actual.shape == expected.shape and agree(expected, actual)


def _plain_modules(model: nn.Module) -> set[nn.Module]:
    """The linears and modules of experts that saliq can stand in for."""
    tried: dict[tuple[object, ...], bool] = {}

    def is_plain(module: nn.Module) -> bool:
        if not is_linear(module):
            return is_experts(module)
        if type(module).forward in (nn.Linear.forward, Conv1D.forward):
            return True
        if (kind := signature(module)) not in tried:
            tried[kind] = _only_multiplies(module)
        return tried[kind]

    return set(filter(is_plain, model.modules()))


def _mixture(module: nn.Module, seed: int, inputs: Tensor, *routing: Tensor) -> Tensor:
    """Stands in for experts: it depends on their inputs, on which are chosen, and on the shares."""
    choices, shares = routing
    hidden = Experts.of(module).hidden
    first, second = _factors(hidden, hidden, seed)
    return (inputs @ first).tanh() @ second * (shares * (2 + choices.sin())).sum(-1, keepdim=True)


class FakeModel:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        parameters = model.named_parameters(remove_duplicate=False)
        self.weights = {name: _made_up(name, p, seed) for seed, (name, p) in enumerate(parameters)}
        self.plain = _plain_modules(model)
        for name, module in model.named_modules(remove_duplicate=False):
            if module in self.plain and is_linear(module):
                weight = f"{name}.weight"
                self.weights[weight] = self.weights[weight].as_subclass(_Watched)
        # For each plain module, the first input channel of each of its calls in the latest run.
        self.calls: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def is_read_directly(self, linear: str) -> bool:
        return getattr(self.weights.get(f"{linear}.weight"), "was_read", False)

    def _multiply(self, module: nn.Module, seed: int, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs:
            args = inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
        self.calls[module].append(args[0].detach()[..., 0].flatten().clone())
        if is_experts(module):
            return _mixture(module, seed, *args)
        first, second = _factors(*linear_shape(module), seed)
        return args[0] @ first @ second

    @contextmanager
    def active(self) -> Iterator[None]:
        """Within this, the model can be run, and whatever its code raises is a `ModelError`."""
        stand_ins = [
            (module, functools.partial(self._multiply, module, seed))
            for seed, module in enumerate(self.model.modules())
            if module in self.plain
        ]
        try:
            with torch.no_grad(), lent(self.model, self.weights), replaced(stand_ins):
                yield
        except SaliqError:
            raise
        except Exception as error:  # From the model's own code.
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise self.refusal(f"a trial run on text alone failed ({cause})") from error
        finally:
            _pool.cache_clear()

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"{type(self.model).__name__} cannot be quantized: {reason}.")

    def forward(self, text: int = 0) -> Any:
        """The model's output on a few tokens, which differ with `text`."""
        config = self.model.config
        vocabulary = getattr(config.get_text_config(), "vocab_size", None) or 100
        length = TOKENS if listens(config) else row_length_for(config, TOKENS)
        ids = ((torch.arange(length) * 7 + text) % min(vocabulary - 3, 97) + 3).tolist()
        self.calls.clear()
        if listens(config):
            listener = Listener(config)
            output = self.model(**listener.inputs(listener.noise(text), ids))
        else:
            output = self.model(**text_inputs(config, [ids]))
        if changed := next((name for name, t in self.weights.items() if version_of(t)), None):
            raise self.refusal(f"it rewrites its own weights as it runs, such as {changed}")
        return output
