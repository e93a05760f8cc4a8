"""A fused model shares a model's tensors and runs its code, but is rewired with fused ops."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PretrainedConfig

from saliq.core.torch_compat import tree_leaves, tree_map_only
from saliq.engine.cache.layout import KVLayout
from saliq.engine.runners.fused.attention import Pass, current_pass
from saliq.engine.runners.fused.graphs import StateBuffers
from saliq.engine.runners.fused.passes import Inputs
from saliq.hf.internals import have_hooks, set_attention
from saliq.kernels import chained
from saliq.kernels.fused_ops import FusedOps
from saliq.layers.experts import PackedExperts

# A function's name, and its arguments: shapes for the tensors.
Operation = tuple[str, tuple[Any, ...]]


@dataclass(frozen=True)
class FusedForward:
    """The tokens go through as one sequence with no cache, and only fused ops tell them apart.

    A model that needs one gets a cache like the `sample`, which comes with the name of its
    argument. With opaque states each token is a sequence, so prompts are left to the model.
    """

    fused_model: Any
    ops: FusedOps
    layout: KVLayout
    caps_scores: bool
    sample: tuple[str, Any]

    def __call__(
        self, inputs: Inputs, buffers: StateBuffers | None
    ) -> tuple[Tensor, Tensor | None]:
        logits = self.within(current := self.begun(inputs), inputs, buffers)
        return logits, current.hidden

    @cached_property
    def _modules(self) -> list[Any]:
        return list(self.fused_model.modules())

    def is_hooked(self) -> bool:
        return have_hooks(self._modules)

    def state_buffers(self, rows: int) -> StateBuffers | None:
        return StateBuffers(self.sample[1], rows) if self.layout.needs_cache else None

    def begun(self, inputs: Inputs) -> Pass:
        return Pass(self.ops, self.layout, inputs.rows, self.caps_scores)

    def within(self, current: Pass, inputs: Inputs, buffers: StateBuffers | None) -> Tensor:
        size = (-1, 1) if self.layout.has_opaque_states else (1, -1)
        cache = {} if buffers is None else {self.sample[0]: buffers.cache}
        with current.running(), chained():
            outputs = self.fused_model(
                input_ids=inputs.tokens.view(size),
                position_ids=inputs.positions.view(size),
                logits_to_keep=inputs.picks if len(inputs.picks) else 0,
                use_cache=buffers is not None,
                return_dict=True,
                **cache,
            )
        return outputs.logits.flatten(0, 1)


def show_hidden_states(fused_model: Any) -> None:
    base = fused_model.base_model
    forward = base.forward

    def showing(*args: Any, **kwargs: Any) -> Any:
        outputs = forward(*args, **kwargs)
        current_pass().hidden = getattr(outputs, "last_hidden_state", None)
        return outputs

    vars(base)["forward"] = showing


def shallow_copy(model: nn.Module, attention: str | None = None) -> nn.Module:
    """`attention` names the function that the fused model's layers call."""
    return _copied(model, attention, {})


def _copied(module: Any, attention: str | None, made: dict[int, Any]) -> Any:
    if module is None or isinstance(module, PackedExperts):
        return module
    if id(module) not in made:
        fused_model = made[id(module)] = object.__new__(type(module))
        children = {name: _copied(one, attention, made) for name, one in module._modules.items()}
        vars(fused_model).update(vars(module), _modules=children)
        if attention and isinstance(vars(fused_model).get("config"), PretrainedConfig):
            fused_model.config = copy.deepcopy(module.config, made)
            set_attention(fused_model.config, attention)
    return made[id(module)]


@dataclass
class Call:
    """One module's turn in a forward pass. `operations` leaves out those of its `children`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any = None
    operations: list[Operation] = field(default_factory=list)
    children: list[nn.Module] = field(default_factory=list)


class Recorder(TorchFunctionMode):
    """`calls` has each module's last call, in the order in which the modules first finished."""

    def __init__(self) -> None:
        self.calls: dict[nn.Module, Call] = {}
        self._open = [Call((), {})]

    @contextmanager
    def watching(self, fused_model: nn.Module) -> Iterator[None]:
        modules = list(_own_modules(fused_model))
        for module in modules:
            vars(module)["forward"] = partial(self._run, module, module.forward)
        try:
            with self:
                yield
        finally:
            for module in modules:
                del vars(module)["forward"]

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        self._open.append(Call((), {}))
        try:
            yield
        finally:
            self._open.pop()

    def _run(
        self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        call = Call(*self._kept((args, kwargs)))
        self._open[-1].children.append(module)
        self._open.append(call)
        output = forward(*args, **kwargs)
        self._open.pop()
        call.output, self.calls[module] = self._kept(output), call
        return output

    def _kept(self, values: Any) -> Any:
        """Some models add to a tensor in place."""
        with self.looking_away():
            return tree_map_only(Tensor, Tensor.clone, values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        if name != "get":  # A shape, a dtype or a device.
            given = tree_leaves((args, kwargs))
            described = (one.shape if isinstance(one, Tensor) else one for one in given)
            self._open[-1].operations.append((name, tuple(described)))
        return func(*args, **kwargs or {})


def _own_modules(fused_model: nn.Module) -> Iterator[nn.Module]:
    """Those that are not the model's too."""
    found, waiting = set(), [fused_model]
    while waiting:
        module = waiting.pop()
        if module not in found and not isinstance(module, PackedExperts):
            found.add(module)
            waiting += module.children()
            yield module
