"""Tensors that a GPU's kernels read over the bus, from the host's memory."""

import torch
from torch import Tensor


class _Pinned:
    """Pinned memory has one address for the host and for every GPU."""

    def __init__(self, size: int) -> None:
        self.memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.memory.data_ptr(), False),
            "version": 2,
        }


def in_host_memory(tensor: Tensor) -> Tensor:
    """A copy of a GPU's `tensor` that takes none of its memory, but is on it for all purposes."""
    with torch.cuda.device(tensor.device):
        pinned = _Pinned(tensor.nbytes)
        pinned.memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)
        return torch.as_tensor(pinned, device=tensor.device).view(tensor.dtype).view(tensor.shape)


def pinned_bytes(size: int) -> int:
    """PyTorch rounds up to a power of two."""
    return 1 << (size - 1).bit_length()
