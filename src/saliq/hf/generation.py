"""The insides of transformers' `generate`: its preparations, and what they give."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers import LogitsProcessor
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

__all__ = ["GenerateDecoderOnlyOutput"]

ONE_TOKEN_AT_A_TIME = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)

# One sequence and a growing cache, whatever the generation config asks for.
_PLAIN_DECODING = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": None,
    "cache_implementation": None,
    "stop_strings": None,
    "max_length": None,
}


class Rules(NamedTuple):
    """A generation config, as transformers resolved it for one prompt."""

    prompt: Tensor
    processors: list[LogitsProcessor]
    do_sample: bool


def without_pixels(media: Mapping[str, Any]) -> Mapping[str, Any]:
    dropped = MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL
    return {name: value for name, value in media.items() if name not in dropped}


class _PreparedError(Exception):
    """Carries the preparations out of `generate`, past any wrapper that expects tokens."""


def _hand_over(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> NoReturn:
    rules = Rules(input_ids, list(logits_processor), bool(generation_config.do_sample))
    raise _PreparedError(model, model_kwargs, rules)


def prepare(
    model: Any, prompt: list[int], media: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[Any, dict[str, Any], Rules]:
    """The model that `generate` would run in its loop, the inputs, and the rules of sampling."""
    ids = torch.tensor([prompt], device=model.device)
    inputs = {name: _placed(value, model) for name, value in media.items()}
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    # Fine-tuning often leaves the cache switched off.
    settings = {"max_new_tokens": 1, "use_cache": True, **_PLAIN_DECODING, **settings}
    try:
        model.generate(**inputs, **settings, custom_generate=_hand_over)
    except _PreparedError as prepared:
        return prepared.args
    raise TypeError(f"{type(model).__name__}.generate ignores `custom_generate`.")


def _placed(value: Any, model: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    # Floats with fewer dimensions are not pixels, but such things as a video's frame rate.
    is_pixels = value.is_floating_point() and value.ndim > 1
    return value.to(model.device, model.dtype if is_pixels else value.dtype)


def inputs_after(model: Any, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """With the cache, mask and positions for one more token."""
    return model._update_model_kwargs_for_generation(
        outputs, inputs, is_encoder_decoder=model.config.is_encoder_decoder
    )


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


class Override:
    """Stands for one model's method `name`. `function` gets the model and the usual method first.

    A strong reference would keep a deleted model on the GPU.
    """

    def __init__(self, model: Any, name: str, function: Callable[..., Any]) -> None:
        self._model, self._name, self._function = weakref.ref(model), name, function

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(), self._name, self._function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        usual = getattr(type(model), self._name).__get__(model)
        return self._function(model, usual, *args, **kwargs)
