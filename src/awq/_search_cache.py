"""llm-awq's search results (`--dump_awq`): channel scales to fold, then limits to clip to."""

import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from transformers.pytorch_utils import Conv1D

from saliq.core.errors import ModelError, OutputError
from saliq.core.files import write_atomically
from saliq.layers.activations import ScaledActivation

Scale = tuple[str, tuple[str, ...], Tensor]  # producer, consumers, scale [in]
Clip = tuple[str, Tensor]  # linear, limits [out, groups, 1]


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1 and value.is_floating_point()


def _is_stored_in_full(tensor: Tensor) -> bool:
    """A view that repeats one value may claim any size."""
    return 0 < tensor.nbytes <= tensor.untyped_storage().nbytes()


def _parse_scale(entry: Any, origin: str) -> Scale:
    match entry:
        case (str(producer), [*consumers], scale) if (
            all(isinstance(name, str) for name in consumers)
            and _is_vector(scale)
            and _is_stored_in_full(scale)
        ):
            if not (scale.isfinite() & (scale > 0)).all():
                raise ModelError(f"The scale of {producer} in {origin} is not positive and finite.")
            return producer, tuple(consumers), scale.detach()
    raise ModelError(f"A scale in {origin} is not (producer, consumers, vector).")


def _parse_clip(entry: Any, origin: str) -> Clip:
    match entry:
        case (str(linear), Tensor() as limits) if limits.ndim == 3 and _is_stored_in_full(limits):
            if not (limits >= 0).all():
                raise ModelError(f"The clip of {linear} in {origin} is negative or NaN.")
            return linear, limits.detach()
    raise ModelError(f"A clip in {origin} is not (linear, limits [out, groups, 1]).")


@dataclass(frozen=True)
class SearchCache:
    """Names are full module paths. Scales apply in order, and clips after all of them."""

    scales: list[Scale]
    clips: list[Clip]

    @classmethod
    def parse(cls, content: Any, origin: str = "the search results") -> "SearchCache":
        match content:
            case {"scale": [*scales], "clip": [*clips]}:
                return cls(
                    [_parse_scale(entry, origin) for entry in scales],
                    [_parse_clip(entry, origin) for entry in clips],
                )
        raise ModelError(f"Expected the lists `scale` and `clip` of an AWQ search in {origin}.")

    def as_dict(self) -> dict[str, Any]:
        return {"scale": list(self.scales), "clip": list(self.clips)}

    def within(self, prefix: str) -> "SearchCache":
        """The entries under the module `prefix`, such as one block."""
        start = prefix.removesuffix(".") + "."
        return SearchCache(
            [entry for entry in self.scales if entry[0].startswith(start)],
            [entry for entry in self.clips if entry[0].startswith(start)],
        )


def read_cache(path: Path) -> SearchCache:
    if not path.is_file():
        raise ModelError(f"No such file: {path}")
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ModelError(
            f"{path} is cut short, damaged, or not an AWQ search ({type(error).__name__}). "
            "Code in a pickle is never run."
        ) from error
    return SearchCache.parse(content, str(path))


def write_cache(path: Path, cache: SearchCache) -> None:
    def compact(tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True)  # A view would be saved with all of its base.

    content = SearchCache(
        [(producer, tuple(names), compact(scale)) for producer, names, scale in cache.scales],
        [(linear, compact(limits)) for linear, limits in cache.clips],
    ).as_dict()

    def write(partial: Path) -> None:
        with partial.open("wb") as file:
            torch.save(content, file)

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, write)
    except OSError as error:
        raise OutputError(f"{path} cannot be written: {error.strerror}.") from error


def _misfit(name: str, problem: str) -> ModelError:
    return ModelError(f"The search results do not belong to this model: {name} {problem}.")


def _weight(tensors: Mapping[str, Tensor], name: str, transposed: Collection[str]) -> Tensor:
    """A view with outputs first."""
    if (weight := tensors.get(f"{name}.weight")) is None:
        raise _misfit(name, "is not one of its layers")
    return weight.detach().T if name in transposed else weight.detach()


def _check_scale(entry: Scale, tensors: Mapping[str, Tensor], transposed: Collection[str]) -> None:
    producer, consumers, scale = entry
    for name in consumers:
        if _weight(tensors, name, transposed).shape[1:] != scale.shape:
            raise _misfit(name, f"does not have {len(scale)} inputs")
    if f"{producer}.weight" in tensors:
        weight = _weight(tensors, producer, transposed)
        if len(weight) < len(scale) or (weight.ndim == 1 and len(weight) != len(scale)):
            raise _misfit(producer, f"does not have {len(scale)} outputs")
    elif any(name.rpartition(".")[0] != producer.rpartition(".")[0] for name in consumers):
        # What has no weight is an activation, and that stands beside the linear that reads it.
        raise _misfit(producer, "is not one of its layers")


def _divide_output(weight: Tensor, bias: Tensor | None, scale: Tensor, offset: bool) -> None:
    # llm-awq takes a fused projection's values to be its last rows.
    rows = weight[-len(scale) :]
    divisor = scale.to(rows).view(-1, *[1] * (rows.ndim - 1))
    if offset:
        rows.copy_((rows.float() + 1) / divisor - 1)
    else:
        rows.div_(divisor)
    if bias is not None:
        bias.detach()[-len(scale) :].div_(scale.to(bias))


def fold_scales(
    scales: Sequence[Scale],
    tensors: Mapping[str, Tensor],
    transposed: Collection[str] = (),
    offset_norms: Collection[str] = (),
) -> dict[str, Tensor]:
    """Fold `scales` into `tensors` in place, and return the divisors that activations need.

    `transposed` names GPT-2's `Conv1D` layers, and `offset_norms` those that use `1 + weight`.
    """
    for entry in scales:
        _check_scale(entry, tensors, transposed)
    divisors: dict[str, Tensor] = {}
    for producer, consumers, scale in scales:
        if f"{producer}.weight" in tensors:
            weight, bias = _weight(tensors, producer, transposed), tensors.get(f"{producer}.bias")
            _divide_output(weight, bias, scale, producer in offset_norms)
        else:
            divisors[producer] = scale * divisors.get(producer, 1)
        for name in consumers:
            weight = _weight(tensors, name, transposed)
            weight.mul_(scale.to(weight))
    return divisors


def _clipped_weights(
    clips: Sequence[Clip], tensors: Mapping[str, Tensor], transposed: Collection[str]
) -> list[Tensor]:
    weights = [_weight(tensors, name, transposed) for name, _ in clips]
    for weight, (name, limits) in zip(weights, clips, strict=True):
        outputs, groups, _ = limits.shape
        if weight.ndim != 2 or len(weight) != outputs or weight.shape[1] % groups:
            raise _misfit(name, f"does not have {outputs} rows of {groups} groups")
    return weights


def clamp_weights(
    clips: Sequence[Clip], tensors: Mapping[str, Tensor], transposed: Collection[str] = ()
) -> None:
    """Clamp the weights in `tensors` in place."""
    weights = _clipped_weights(clips, tensors, transposed)
    for weight, (_, limits) in zip(weights, clips, strict=True):
        bound = limits.to(weight)
        weight.unflatten(1, (limits.shape[1], -1)).clamp_(-bound, bound)


def _parameters(model: nn.Module) -> dict[str, Tensor]:
    found: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    if absent := next((name for name, tensor in found.items() if tensor.is_meta), None):
        raise ModelError(f"{absent} is offloaded and cannot be changed. Load with no device_map.")
    return found


def _transposed(model: nn.Module) -> set[str]:
    return {name for name, module in model.named_modules() if isinstance(module, Conv1D)}


def _adds_one(norm: nn.Module) -> bool:
    """Whether `norm` multiplies by `1 + weight`: only then does a weight of zero let values by."""
    blank = {name: torch.zeros_like(tensor) for name, tensor in norm.named_parameters()}
    ramp = torch.linspace(1, 2, len(blank["weight"])).to(blank["weight"])
    try:
        return bool(functional_call(norm, blank, ramp[None, None]).any())
    except TypeError:  # A gated norm takes a second input, and adds nothing.
        return False


def _producers(modules: Collection[str], scales: Sequence[Scale]) -> set[str]:
    producers = {producer for producer, _, _ in scales}
    if unknown := producers.difference(modules):
        raise ModelError(f"The search results are another model's: this has no {min(unknown)}.")
    return producers


def check_fit(skeleton: nn.Module, cache: SearchCache) -> None:
    """Raises what applying the `cache` would, from shapes alone."""
    tensors = dict(skeleton.named_parameters(remove_duplicate=False))
    transposed = _transposed(skeleton)
    _producers(dict(skeleton.named_modules()), cache.scales)
    for entry in cache.scales:
        _check_scale(entry, tensors, transposed)
    _clipped_weights(cache.clips, tensors, transposed)


@torch.no_grad()
def apply_scales(model: nn.Module, scales: Sequence[Scale]) -> None:
    tensors, modules = _parameters(model), dict(model.named_modules())
    producers = _producers(modules, scales)
    norms = [name for name in producers if tensors.get(f"{name}.weight", torch.empty(())).ndim == 1]
    offset_norms = {name for name in norms if _adds_one(modules[name])}
    divisors = fold_scales(scales, tensors, _transposed(model), offset_norms)
    like = next(iter(tensors.values()))
    for name, divisor in divisors.items():
        if isinstance(activation := modules[name], ScaledActivation):
            activation.scales = activation.scales * divisor.to(activation.scales)
        else:
            model.set_submodule(name, ScaledActivation(activation, divisor.to(like)))


@torch.no_grad()
def apply_clips(model: nn.Module, clips: Sequence[Clip]) -> None:
    clamp_weights(clips, _parameters(model), _transposed(model))
