"""Loading a whole model through transformers, with no tensor left to chance."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import _get_device_map
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import GENERATION_CONFIG_NAME, logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from saliq.core.errors import ModelError, SaliqError, first_line
from saliq.hf.auto_classes import auto_class
from saliq.hf.skeleton import build_skeleton, dtype_plan

# A quantizer is the only place where transformers lets others edit a model between building
# and filling it. Ours has a name of its own, so "awq" means what it meant before.
_METHOD = "saliq-edit"


class Edit:
    """What is done to a model around transformers' loading. By default, nothing."""

    def before_loading(self, model: PreTrainedModel) -> None:
        """May replace modules. All is still on the meta device."""

    def reserved_bytes(self, name: str) -> int | None:
        """The room that the tensor `name` stands for, if that is more than its own."""
        return None

    def after_loading(self, model: PreTrainedModel) -> None:
        """Every stored tensor that the model has a place for is in it, or offloaded."""


class Editor(HfQuantizer, ABC):
    """Carries out an `Edit` inside `from_pretrained`."""

    @abstractmethod
    def make_edit(self, model: PreTrainedModel, files: list[str] | None) -> Edit: ...

    def _convert_model_for_quantization(self, model: PreTrainedModel) -> None:
        """transformers' stand-ins for experts are made for its own AWQ layers."""

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **given: Any) -> None:
        self._edit, self._model = self.make_edit(model, given["checkpoint_files"]), model
        self._dtype: Any = model.config.dtype
        self._edit.before_loading(model)
        _untie_replaced(model)
        self.expected = dict(model.state_dict())

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: Tensor) -> float:
        # Of a part of the model, transformers asks only to count what cannot be offloaded.
        reserved = self._edit.reserved_bytes(param_name) if model is self._model else None
        return reserved or param.element_size()

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        self.finish(model)

    def finish(self, model: PreTrainedModel) -> None:
        self._edit.after_loading(model)
        _cast_renamed(model, self._dtype, self.expected)
        del self._edit, self._model, self.expected  # The quantizer stays on the model.

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


@register_quantization_config(_METHOD)
@dataclass
class _EditConfig(QuantizationConfigMixin):
    edit: Callable[[], Edit]  # A function, because configurations are copied deeply.


@register_quantizer(_METHOD)
class _StrictEditor(Editor):
    quantization_config: _EditConfig

    def make_edit(self, model: PreTrainedModel, files: list[str] | None) -> Edit:
        return self.quantization_config.edit()

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **_: Any) -> None:
        """`load_pretrained` checks the result before it finishes."""


def stored_quantization(config: PretrainedConfig) -> Any:
    """The `quantization_config` entry, or `None`. Some multimodal models nest it."""
    holders = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(c, "quantization_config", None) for c in holders)), None)


def load_pretrained(
    folder: Path,
    config: PretrainedConfig,
    dtype: torch.dtype,
    trust_remote_code: bool,
    edit: Edit | None = None,
    tensors: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> PreTrainedModel:
    """The model, on the CPU unless `options` for `from_pretrained` say otherwise.

    `tensors` are used instead of the folder's weight files. The result declares no quantization.
    """
    config = copy.deepcopy(config)
    config.quantization_config = {"quant_method": _METHOD, "edit": lambda: edit or Edit()}
    options |= {"config": config, "dtype": dtype, "output_loading_info": True}
    options["ignore_mismatched_sizes"] = True  # Refused below, by name.
    with _quiet(), _explained(folder):
        if tensors is not None:
            model, report = _from_tensors(folder, dict(tensors), trust_remote_code, options)
        elif kind := _class_with_own_loader(config):
            model, report = _through_own_loader(kind, folder, options)
        else:
            loader = auto_class(config).from_pretrained
            model, report = loader(folder, trust_remote_code=trust_remote_code, **options)
    editor = cast(Editor, model.hf_quantizer)
    _refuse_incomplete(folder, model, report, editor.expected)
    editor.finish(model)
    _remove_editor(model)
    return model.eval()


def _class_with_own_loader(config: PretrainedConfig) -> Any:
    mapping = auto_class(config)._model_mapping
    kind = mapping.get(type(config), None)
    return kind if isinstance(kind, type) and "from_pretrained" in vars(kind) else None


def _through_own_loader(
    kind: Any, folder: Path, options: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Such a loader expects a model back from the usual one, so the report is taken on the way."""
    reports = []

    def load(_: type, *args: Any, **kwargs: Any) -> PreTrainedModel:
        model, report = super(kind, kind).from_pretrained(*args, **kwargs)
        reports.append(report)
        return model

    between = type("Reporting", kind.__bases__, {"from_pretrained": classmethod(load)})
    loader: Any = type(kind.__name__, (kind, between), {})
    return loader.from_pretrained(folder, **options), reports[0]


def _from_tensors(
    folder: Path, tensors: dict[str, Tensor], trust_remote_code: bool, options: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    kind: Any = type(build_skeleton(copy.deepcopy(options["config"]), trust_remote_code))
    if (folder / GENERATION_CONFIG_NAME).is_file():
        options = options | {"generation_config": GenerationConfig.from_pretrained(folder)}
    model, report = kind.from_pretrained(None, state_dict=tensors, **options)
    model.name_or_path = model.config.name_or_path = str(folder)
    return model, report


def choose_devices(
    model: PreTrainedModel, strategy: str, max_memory: dict[Any, Any] | None
) -> dict[str, Any]:
    """The device map that `from_pretrained` would have made."""
    return _get_device_map(model, strategy, max_memory, None)


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' loading report would precede our one message, and give other advice."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (SaliqError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Model classes raise whatever they like.
        raise ModelError(f"transformers cannot load {folder}: {first_line(error)}") from error


def _untie_replaced(model: PreTrainedModel) -> None:
    """A head that is stored packed has no `weight` to share with the embeddings."""
    names = model.state_dict().keys()
    for target in model.all_tied_weights_keys.keys() - names:
        del model.all_tied_weights_keys[target]
        model.config.tie_word_embeddings = False


def _refuse_incomplete(
    folder: Path, model: PreTrainedModel, report: Mapping[str, Any], expected: Mapping[str, Tensor]
) -> None:
    if missing := sorted(report["missing_keys"]):
        others = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelError(f"The tensor {missing[0]} is missing from {folder}{others}.")
    # Under a quantizer, transformers 5.17 compares no shapes.
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    shapes |= {name: stored for name, stored, _ in report["mismatched_keys"]}
    for name, tensor in expected.items():
        if shapes[name] != tensor.shape:
            raise ModelError(
                f"The tensor {name} in {folder} has the shape {list(shapes[name])}, "
                f"but the configuration calls for {list(tensor.shape)}."
            )


def _cast_renamed(
    model: PreTrainedModel, dtype: torch.dtype, expected: Mapping[str, Tensor]
) -> None:
    """Under a quantizer, transformers 5.17 leaves a renamed tensor in its stored dtype."""
    planned = dtype_plan(model, dtype)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in expected and tensor.is_floating_point():
            tensor.data = tensor.data.to(planned(name) or expected[name].dtype)


def _remove_editor(model: PreTrainedModel) -> None:
    # Marked as quantized, a model refuses `half()` and `float()`.
    for name in ("hf_quantizer", "is_quantized", "quantization_method"):
        delattr(model, name)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
            vars(module.config).pop("quantization_config", None)
