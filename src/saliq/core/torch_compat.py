"""All that saliq takes from PyTorch's private parts, which any release may rename.

The exception is the tables of a module's parameters, buffers and children.
"""

import ctypes
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map_only", "tree_unflatten"]

# The method behind a module's `to`, `half` and the like.
MOVE_METHOD = "_apply"


def cpu_has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def cpu_has_float16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported()


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Of float32 matrices, which `torch.mm` gives to the BLAS."""
    # With gaps between a weight's rows, it takes a kernel that is a hundred times as slow.
    weight = right.contiguous().T if right.stride(-1) == 1 else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def request_amx() -> bool:
    """Linux kills a process that uses the tiles without having asked."""
    return cpu_has_amx() and torch.cpu._init_amx()


def openmp_parallel() -> ctypes.c_void_p | None:
    """`GOMP_parallel` of the OpenMP that PyTorch runs on, in builds that have one."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p)
    except (OSError, AttributeError):
        return None


def current_stream_handle(device: int) -> int:
    """The public way builds a Python object, at every launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def int_mm(left: Tensor, right: Tensor) -> Tensor:
    """The int32 product of int8 matrices."""
    return torch._int_mm(left, right)


def foreach_copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def version_of(tensor: Tensor) -> int:
    """Rises with each change in place. Tensors that were made in inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_observed(tensor: Tensor) -> bool:
    """Whether autograd, a compiler or a tensor subclass needs to see an operation on `tensor`.

    If none does, the dispatcher is skipped: it takes longer than a small product.
    """
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or (tensor.requires_grad and torch.is_grad_enabled())
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def wrapper_tensor(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of the subclass `kind`, with no storage."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def is_in_place(operation: Any) -> bool:
    """Of an operation as `__torch_dispatch__` gets it."""
    return operation._schema.is_mutable


def without_subclass_overrides() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def forward_hooks(modules: list[nn.Module]) -> list[Callable[..., Any]]:
    hooked = [one for one in modules if one._forward_pre_hooks or one._forward_hooks]
    tables = [table for one in hooked for table in (one._forward_pre_hooks, one._forward_hooks)]
    return [hook for table in tables for hook in table.values()]


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def add_state_dict_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Unlike the public kind, such a hook may return another state dict."""
    module._register_state_dict_hook(hook)


def become(module: nn.Module, kind: type[nn.Module], former_buffers: Iterable[str]) -> None:
    """Turn an object of a subclass into a plain `kind`."""
    module._non_persistent_buffers_set.difference_update(former_buffers)
    module.__class__ = kind


def storage_class(tensor: Tensor) -> Any:
    """What `torch.save` names as the kind of this tensor's storage."""
    return getattr(torch, tensor._typed_storage()._pickle_storage_type())


def tensor_rebuilder() -> Callable[..., Tensor]:
    """The function that a pickle of `torch.save` calls for each tensor."""
    return torch._utils._rebuild_tensor_v2
