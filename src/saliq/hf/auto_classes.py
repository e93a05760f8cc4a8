"""Which of transformers' classes builds a model, and what that class reads."""

import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers import PretrainedConfig
from transformers.models.auto import modeling_auto

from saliq.core.errors import ModelError

_CLASSIFIERS: dict[str, Any] = {
    "SEQ_CLS": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}

_GENERATING_AUTO_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
)
_ENCODER_DECODER_AUTO_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq")
_AUTO_CLASS_BY_SUFFIX = {
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForTokenClassification": "AutoModelForTokenClassification",
    "ForQuestionAnswering": "AutoModelForQuestionAnswering",
    "ForMaskedLM": "AutoModelForMaskedLM",
}


def classifier_class(task: str, model_type: str) -> str | None:
    """The name of the class for a `task` as peft calls it, if that is one of classifying."""
    return _CLASSIFIERS.get(task, {}).get(model_type)


def causal_class_name(model_type: str) -> str:
    return str(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])


def _architecture(config: PretrainedConfig) -> str:
    return str((config.architectures or [""])[0])


def _arguments(config: PretrainedConfig) -> Collection[str]:
    """Of the `forward` of the class that was saved. Empty unless that is transformers' own."""
    if not type(config).__module__.startswith("transformers."):
        return ()
    saved: Any = getattr(transformers, _architecture(config), None)
    forward = getattr(saved, "forward", nn.Module.forward)
    return () if forward is nn.Module.forward else inspect.signature(forward).parameters


def is_encoder_decoder(config: PretrainedConfig) -> bool:
    """A decoder that was saved alone, such as BartForCausalLM, may keep the whole's config."""
    if _architecture(config).endswith("ForCausalLM"):
        return False
    return any(getattr(holder, "is_encoder_decoder", False) for holder in (config, type(config)))


def _is_built_by(auto: str, config: PretrainedConfig) -> bool:
    built = _built_class(auto, config)
    return built is not None and _architecture(config) in (built, "")


def listens(config: PretrainedConfig) -> bool:
    """Whether it is an encoder-decoder that writes down speech."""
    text, speech = _ENCODER_DECODER_AUTO_CLASSES
    return (
        is_encoder_decoder(config)
        and _is_built_by(speech, config)
        and not _is_built_by(text, config)
    )


def require_text_input(config: PretrainedConfig, folder: Path) -> None:
    refusal = f"{_architecture(config) or folder} cannot be quantized"
    if listens(config):
        return
    if is_encoder_decoder(config) and not _is_built_by("AutoModelForSeq2SeqLM", config):
        raise ModelError(
            f"{refusal}: it is an encoder-decoder, and of those saliq calibrates only the ones "
            "that write text from text or speech."
        )
    if (arguments := _arguments(config)) and "input_ids" not in arguments:
        raise ModelError(f"{refusal}: it does not read text, which is what saliq calibrates on.")


def _own_auto_class(config: PretrainedConfig, architecture: str) -> str | None:
    """Remote code says which builds each of its classes, whatever they are called."""
    names = [
        name
        for name, reference in (getattr(config, "auto_map", None) or {}).items()
        if str(reference).endswith(f".{architecture}") and hasattr(transformers, name)
    ]
    return "AutoModelForCausalLM" if "AutoModelForCausalLM" in names else min(names, default=None)


def _built_class(name: str, config: PretrainedConfig) -> str | None:
    """The name of the model class that the auto class `name` has for `config`."""
    mapping = getattr(transformers, name)._model_mapping
    return getattr(mapping[type(config)], "__name__", "") if type(config) in mapping else None


def _guessed_auto_class(config: PretrainedConfig, architecture: str) -> str:
    for suffix, name in _AUTO_CLASS_BY_SUFFIX.items():
        if architecture.endswith(suffix):
            return name
    if architecture.endswith("Model") and not architecture.endswith("HeadModel"):
        return "AutoModel"
    if not architecture.endswith("ForCausalLM") and hasattr(config, "vision_config"):
        return "AutoModelForImageTextToText"
    return "AutoModelForCausalLM"


def auto_class(config: PretrainedConfig) -> Any:
    """The `AutoModel...` class that builds the architecture which was saved."""
    architecture = _architecture(config)
    guess = _guessed_auto_class(config, architecture)
    if not type(config).__module__.startswith("transformers."):
        return getattr(transformers, _own_auto_class(config, architecture) or guess)
    names = [*_GENERATING_AUTO_CLASSES, guess, "AutoModelForMaskedLM"]
    if is_encoder_decoder(config):
        names[-1:] = _ENCODER_DECODER_AUTO_CLASSES
    built = {name: _built_class(name, config) for name in names}
    exact = [name for name, found in built.items() if found == architecture]
    # A missing classifier must not turn into a language model.
    others = () if guess in _AUTO_CLASS_BY_SUFFIX.values() else _GENERATING_AUTO_CLASSES
    usable = [name for name in (guess, *others) if built[name] is not None]
    return getattr(transformers, (*exact, *usable, guess)[0])
