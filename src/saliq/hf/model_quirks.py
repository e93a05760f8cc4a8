"""What a model's class tells transformers' loader, through names that are private to it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel


def kept_in_float32(model: PreTrainedModel) -> tuple[str, ...]:
    return tuple(model._keep_in_fp32_modules or ())


def may_be_missing(model: PreTrainedModel, name: str) -> bool:
    return any(re.search(p, name) for p in model._keys_to_ignore_on_load_missing or ())


def may_be_unexpected(model: PreTrainedModel, name: str) -> bool:
    return any(re.search(p, name) for p in model._keys_to_ignore_on_load_unexpected or ())


@contextmanager
def _without_weight(model: nn.Module, name: str, keeps_class: bool) -> Iterator[None]:
    layer = model.get_submodule(name)
    stand_in = object.__new__(type(layer) if keeps_class else nn.Module)
    vars(stand_in).update(vars(layer), _parameters={"bias": None})
    model.set_submodule(name, stand_in)
    try:
        yield
    finally:
        model.set_submodule(name, layer)


def initializer_needs_weight(model: PreTrainedModel, name: str, keeps_class: bool) -> bool:
    """transformers runs the initializers even over what it has loaded, and some read a `weight`.

    Other libraries' packed layers have none. `keeps_class` if the layer `name` stays of its class.
    """
    steps, owner = name.split("."), model
    with torch.device("meta"), torch.no_grad(), _without_weight(model, name, keeps_class):
        for depth in range(len(steps) + 1):
            module = model.get_submodule(".".join(steps[:depth]))
            owner = module if isinstance(module, PreTrainedModel) else owner
            try:
                owner._init_weights(module)
            except Exception as error:  # Others come of the meta device, and are not our question.
                if isinstance(error, AttributeError) and "'weight'" in str(error):
                    return True
    return False
