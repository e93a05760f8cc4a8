"""The keys under which a result holds experts, one by one, and a table that is tied."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from saliq.core.errors import ModelError
from saliq.hf.origins import LoadingRules, Origin
from saliq.hf.skeleton import tied_names, vocabulary_tables

_PER_EXPERT = re.compile(r"(?P<module>.+)\.(?P<index>\d+)\.(?P<projection>\w+)\.weight")


def published_keys(model: PreTrainedModel, name: str) -> list[str]:
    """The keys that transformers itself saves the tensor `name` under."""
    return list(revert_weight_conversion(model, {name: model.state_dict()[name].to("meta")}))


def as_published(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's `tensors`, by name, as transformers itself saves them."""
    reverted: dict[str, Tensor] = revert_weight_conversion(model, dict(tensors))
    # Pieces of one stack would share their memory, which safetensors refuses.
    return {
        key: t.clone(memory_format=torch.contiguous_format) if t is not tensors.get(key) else t
        for key, t in reverted.items()
    }


def per_expert_templates(keys: Iterable[str], count: int) -> list[str]:
    """`<module>.{}.<projection>` for each projection, if `keys` go expert by expert."""
    indices = defaultdict(set)
    for key in keys:
        if (match := _PER_EXPERT.fullmatch(key)) is None:
            return []
        indices[f"{match['module']}.{{}}.{match['projection']}"].add(int(match["index"]))
    for template, found in indices.items():
        if missing := set(range(count)) - found:
            raise ModelError(f"The tensor {template.format(min(missing))}.weight is missing.")
    return list(indices)


def expert_templates(
    model: PreTrainedModel, name: str, origin: Origin, roles: list[str], count: int
) -> list[str]:
    """For each of the `roles` in the stack `name`, a key with a gap for the expert's number.

    A fused source gets the keys that its family is published with, which serving engines read.
    """
    if origin.name == name and len(own := per_expert_templates(origin.keys, count)) == len(roles):
        return own
    if origin.keys == (name,):
        published = [key for key in published_keys(model, name) if _PER_EXPERT.fullmatch(key)]
        if len(published) == len(roles) * count:
            return per_expert_templates(published, count)
    stored, _, leaf = origin.keys[0].rpartition(".")
    module = stored if name.endswith(f".{leaf}") else name.rpartition(".")[0]
    return [f"{module}.{{}}.{role}" for role in roles]


def _key_like_neighbours(model: PreTrainedModel, name: str, keys: Mapping[str, str]) -> str:
    """A checkpoint may prefix its keys otherwise than the running model does its names."""
    rules = LoadingRules(model)
    parent = name
    while parent := parent.rpartition(".")[0]:
        for neighbour, key in keys.items():
            rest = neighbour.removeprefix(parent)
            if neighbour.startswith(f"{parent}.") and key.endswith(rest):
                candidate = key.removesuffix(rest) + name.removeprefix(parent)
                if rules.destination(candidate) == (name, None):
                    return candidate
    return name


def moved_to_embeddings(model: PreTrainedModel, keys: Mapping[str, str]) -> dict[str, str]:
    """From the head's key to the embeddings', if only the head's is stored. Else empty.

    `keys` has the stored key of each of the model's tensors that has one. vLLM and llama.cpp's
    converter look for a tied table under the embeddings' key alone.
    """
    embeddings, _ = vocabulary_tables(model)
    module = next((name for name, found in model.named_modules() if found is embeddings), None)
    name = f"{module}.weight"
    tied = [other for other in tied_names(model).get(name, ()) if other in keys]
    if name in keys or not tied:
        return {}
    return {keys[tied[0]]: _key_like_neighbours(model, name, keys)}
