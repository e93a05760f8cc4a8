"""What loading and running a packed model take from the insides of transformers and accelerate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import (
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    modeling_utils,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.quantizers import auto
from transformers.utils import output_capturing
from transformers.utils.quantization_config import QuantizationConfigMixin

from saliq.core.torch_compat import forward_hooks

__all__ = ["QuantizationConfigMixin", "bytes_to_unicode"]


def plain_decoder(tokenizer: PreTrainedTokenizerBase) -> Callable[[list[int]], str]:
    """`decode` with no special tokens and no cleaning. Its wrappers take most of its time."""
    kind, usual = type(tokenizer), PreTrainedTokenizerFast
    if kind.decode is usual.decode and kind._decode is usual._decode:
        return partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=True)
    options: dict[str, Any] = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return lambda tokens: str(tokenizer.decode(tokens, **options))


def has_attention_interface(model: PreTrainedModel) -> bool:
    return model._supports_attention_backend or model._supports_sdpa


def attention_of(config: PretrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention(config: PretrainedConfig, name: str) -> None:
    """For this config alone, and with no check that the model knows of `name`."""
    config._attn_implementation_internal = name


def have_hooks(modules: list[nn.Module]) -> bool:
    """Those with which transformers collects hidden states stay on, but idle, and do not count."""
    origins = (getattr(hook, "__module__", None) for hook in forward_hooks(modules))
    return any(origin != output_capturing.__name__ for origin in origins)


def dispatch_hooks(module: nn.Module) -> list[Any]:
    """What accelerate has put on a module of a model that is spread over devices."""
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def rebind_dispatched_forward(module: nn.Module) -> None:
    """After a change of class, accelerate's hook would go on calling the old one's `forward`."""
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def arguments_left_in_place(model: PreTrainedModel) -> Any:
    """The names of those that accelerate must not carry between devices."""
    return model._skip_keys_device_placement


def free_memory_by_device() -> dict[int | str, int]:
    from transformers.integrations.accelerate import get_max_memory

    return get_max_memory()


def skip_initializing(module: nn.Module) -> None:
    """Even on the meta device that is slow, for the many thousand layers of a mixture."""
    vars(module)["_is_hf_initialized"] = True


def ignore_unexpected_keys(model: PreTrainedModel, pattern: str) -> None:
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*ignored, pattern}


@contextmanager
def keeping_weight_conversions(model: PreTrainedModel) -> Iterator[None]:
    """They give tensors their published names when the model is saved."""
    conversions = model._weight_conversions
    yield
    model._weight_conversions = conversions


def replace_quantizer(method: str, quantizer: Any, config: Any) -> None:
    """`register_quantizer` refuses a name that is taken."""
    auto.AUTO_QUANTIZER_MAPPING[method] = quantizer
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[method] = config


def wrap_quantizer_lookup(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """For every `from_pretrained` of this process."""
    modeling_utils.get_hf_quantizer = wrap(auto.get_hf_quantizer)
