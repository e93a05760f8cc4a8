"""A model without its weights, which are lent to it a few at a time."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PretrainedConfig, PreTrainedModel

from saliq.core.errors import ModelError, first_line
from saliq.hf.auto_classes import auto_class

_FILLERS = (torch.empty, torch.zeros, torch.ones, torch.randn)
_LARGEST_BUFFER = 1 << 27  # values; a table of positions stays well below it


@dataclass(frozen=True, eq=False)
class Block:
    index: int
    name: str
    module: nn.Module

    def path(self, local_name: str) -> str:
        return f"{self.name}.{local_name}"

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """The block's own code, whatever has `replaced` it."""
        return type(self.module).forward(self.module, *args, **kwargs)


def _without_storage(_module: nn.Module, _name: str, value: nn.Parameter) -> Any:
    # One that is on the meta device already is being tied, and must keep its identity.
    return None if value.is_meta else nn.Parameter(value.to("meta"), requires_grad=False)


class _UnfilledStacks(TorchFunctionMode):
    """Models make gigabytes of experts before the hook above could take them away."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FILLERS:
            stack = func(*args, **kwargs | {"device": "meta"})
            if stack.ndim == 3 and stack.is_floating_point() and stack.numel() > _LARGEST_BUFFER:
                return stack
        return func(*args, **kwargs)


def language_part(model: PreTrainedModel) -> PreTrainedModel:
    """The model; or, if it has no `forward` and only chains others, the first of those.

    Qwen's Omni models are such chains: one part writes text, and the rest turn it into speech.
    """
    if type(model).forward is not nn.Module.forward:
        return model
    return next((part for part in model.children() if isinstance(part, PreTrainedModel)), model)


def build_skeleton(config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Parameters are on the meta device. Computed buffers, such as rotary tables, are real."""
    hook = register_module_parameter_registration_hook(_without_storage)
    try:
        with torch.random.fork_rng(devices=[]), _UnfilledStacks():
            model = auto_class(config).from_config(
                config, dtype=torch.float32, trust_remote_code=trust_remote_code
            )
    except Exception as error:  # Model classes raise whatever they like.
        raise ModelError(
            f"A {config.model_type!r} model cannot be built from its config: {first_line(error)}"
        ) from error
    finally:
        hook.remove()
    if (part := language_part(model)) is not model:
        model.forward = part.forward
    return model.eval().requires_grad_(False)


def dtype_plan(model: PreTrainedModel, dtype: torch.dtype) -> Callable[[str], torch.dtype | None]:
    """Gives the type of a tensor that `model` keeps apart when the rest is `dtype`, by its name."""
    plan = {rule.replace("*", ".*"): kept for rule, kept in model._get_dtype_plan(dtype).items()}
    return lambda name: next((kept for rule, kept in plan.items() if re.search(rule, name)), None)


def signature(root: nn.Module) -> tuple[object, ...]:
    """Modules that agree in this run the same code on the same shapes."""
    settings = [
        (type(module), *(v for v in vars(module).values() if isinstance(v, float | bool | str)))
        for module in root.modules()
    ]
    tensors = (*root.named_parameters(), *root.named_buffers())
    return (*settings, *((name, tensor.shape) for name, tensor in tensors))


def vocabulary_tables(model: PreTrainedModel) -> tuple[nn.Module | None, nn.Module | None]:
    """The embeddings and the head, as far as the model tells. They may be one module."""

    def table(get: Callable[[], Any]) -> nn.Module | None:
        try:
            found = get()
        except (NotImplementedError, AttributeError):
            return None
        return found if isinstance(found, nn.Module) else None

    part = language_part(model)
    embeddings, head = table(part.get_input_embeddings), table(part.get_output_embeddings)
    # A model that names no head may well multiply by its embeddings.
    return embeddings, embeddings if head is None else head


def tower_of(model: Any) -> nn.Module | None:
    """The vision tower, without its projector."""
    part: Any = language_part(model)
    tower = part.get_encoder(modality="image") if hasattr(part, "get_image_features") else None
    return tower if isinstance(tower, nn.Module) and tower not in (part, part.base_model) else None


def tied_names(model: nn.Module) -> dict[str, list[str]]:
    """For each parameter, all the names under which the model holds it."""
    by_identity = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        by_identity[id(parameter)].append(name)
    return {name: names for names in by_identity.values() for name in names}


@contextmanager
def lent(root: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Put `tensors` in the place of `root`'s parameters and buffers of those names."""
    with ExitStack() as undo:
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            owner = root.get_submodule(path)
            table: dict[str, Any] = owner._buffers if leaf in owner._buffers else owner._parameters
            undo.callback(table.__setitem__, leaf, table[leaf])
            table[leaf] = tensor
        yield


@contextmanager
def replaced(forwards: Iterable[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Have each module call the function beside it instead of its own `forward`."""
    with ExitStack() as undo:
        for module, forward in forwards:
            attributes = vars(module)
            if "forward" in attributes:
                undo.callback(attributes.__setitem__, "forward", attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = forward
        yield
