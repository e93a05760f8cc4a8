"""The processes that share one job. Every one of them must make the same calls, in order."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from saliq.core.errors import TeamError, first_line

Value = TypeVar("Value")

# Below this, a message costs more in waiting than its copy does.
_PARCEL_BYTES = 16 << 20
# Of a GPU's tensor, this much is on the host at a time.
_STAGED_BYTES = 64 << 20


def _parcels(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    parcel: list[Tensor] = []
    for tensor in tensors:
        if parcel and sum(t.nbytes for t in (*parcel, tensor)) > _PARCEL_BYTES:
            yield parcel
            parcel = []
        parcel.append(tensor)
    if parcel:
        yield parcel


class World:
    """The ranks of a job, as in torch.distributed. This one has a single process."""

    rank = 0
    size = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This rank's part of `range(count)`."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks, in place. Each rank may hold it on its GPU or on the host."""
        return tensor

    def sum_each(self, tensors: Iterable[Tensor]) -> None:
        """As `sum`, for tensors of one type and any layout. Small ones travel together."""
        for parcel in _parcels(tensors) if self.size > 1 else ():
            if len(parcel) == 1 and parcel[0].is_contiguous():
                self.sum(parcel[0])
                continue
            sizes = [tensor.numel() for tensor in parcel]
            joined = parcel[0].new_empty(sum(sizes))
            places = [p.view(t.shape) for p, t in zip(joined.split(sizes), parcel, strict=True)]
            for place, tensor in zip(places, parcel, strict=True):
                place.copy_(tensor)
            self.sum(joined)
            for place, tensor in zip(places, parcel, strict=True):
                tensor.copy_(place)

    def gather(self, value: Value) -> list[Value]:
        return [value]

    def broadcast(self, value: Value) -> Value:
        """The leader's `value`."""
        return value

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """The leader's `tensor`. Unlike machines may differ in their last bits."""
        if self.size == 1:
            return tensor
        return self.sum(tensor.contiguous() if self.is_leader else tensor.new_zeros(tensor.shape))


SINGLE_PROCESS = World()


@contextlib.contextmanager
def noticing_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise
        raise TeamError(
            f"Another rank has stopped ({first_line(error).rpartition('] ')[2][:120]}). Finished "
            "blocks are kept: run the job again, with any number of ranks."
        ) from error


class DistributedWorld(World):
    """`hosts` is a gloo group. `gpus` is an NCCL group of the same ranks, if each has its own."""

    def __init__(self, hosts: Any, gpus: Any = None) -> None:
        self._hosts = hosts
        self._gpus = gpus
        self.rank = dist.get_rank(hosts)
        self.size = dist.get_world_size(hosts)

    @noticing_loss()
    def sum(self, tensor: Tensor) -> Tensor:
        values = tensor.contiguous()
        if self._all_hold_on_gpus(values):
            dist.all_reduce(values, group=self._gpus)
        else:
            for part in values.view(-1).split(_STAGED_BYTES // values.itemsize):
                staged = part.cpu()
                dist.all_reduce(staged, group=self._hosts)
                part.copy_(staged)
        return tensor.copy_(values)

    def _all_hold_on_gpus(self, tensor: Tensor) -> bool:
        """A rank that is short of memory holds on the host what the others hold on their GPUs.

        Asking is also a barrier: gloo notices a dead peer at once, and NCCL only at its timeout.
        """
        if self._gpus is None:
            return False
        is_on_gpu = torch.tensor(int(tensor.is_cuda), device="cpu")
        dist.all_reduce(is_on_gpu, dist.ReduceOp.MIN, self._hosts)
        return bool(is_on_gpu)

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        with noticing_loss():
            dist.all_gather_object(values, value, self._hosts)
        return values

    def broadcast(self, value: Value) -> Value:
        values = [value]
        with noticing_loss():
            dist.broadcast_object_list(values, 0, self._hosts)
        return value if self.is_leader else values[0]
