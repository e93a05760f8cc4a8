"""A module's work on a GPU as CUDA graphs, for where launching it takes longer than running it."""

import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from saliq.core.capture import capturing, capturing_stream
from saliq.core.torch_compat import forward_hooks


class Replayed:
    """`run` must use no tensors but its input and those of `module`, and never wait for the GPU.

    Graphs hold `fused` in its place, which need not show its work to hooks or autograd.
    """

    def __init__(
        self,
        run: Callable[..., Tensor],
        module: nn.Module,
        fused: Callable[..., Tensor] | None = None,
    ) -> None:
        self._run, self._module, self._lock = run, module, threading.Lock()
        self._fused = fused or run
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._addresses: list[int] = []

    def __reduce__(self) -> tuple[object, ...]:
        """A copy captures anew."""
        return Replayed, (self._run, self._module, self._fused)

    def __call__(self, x: Tensor, *settings: Hashable) -> Tensor:
        is_hooked = bool(forward_hooks(list(self._module.modules())))
        if not x.is_cuda or x.requires_grad or is_hooked or torch.is_autocast_enabled("cuda"):
            return self._run(x, *settings)
        addresses = [t.data_ptr() for t in (*self._module.parameters(), *self._module.buffers())]
        with self._lock, torch.cuda.device(x.device), torch.inference_mode(False), torch.no_grad():
            if addresses != self._addresses:
                self._addresses, self._graphs = addresses, {}
            if (key := (x.shape, x.dtype, settings)) not in self._graphs:
                self._graphs[key] = self._captured(x.clone(), settings)
            graph, given, result = self._graphs[key]
            given.copy_(x)
            graph.replay()
            result = result.clone()
            # The next caller may be on another stream, and all graphs share their memory.
            torch.cuda.current_stream().synchronize()
            return result

    def _captured(
        self, given: Tensor, settings: tuple[Hashable, ...]
    ) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph, side = torch.cuda.CUDAGraph(), capturing_stream(given.device, 0)
        pool = next((other.pool() for other, _, _ in self._graphs.values()), None)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            self._fused(given, *settings)  # This builds the kernels.
            side.synchronize()
            with capturing(graph, pool):
                return graph, given, self._fused(given, *settings)
