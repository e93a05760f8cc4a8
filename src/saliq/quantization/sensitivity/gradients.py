"""Gradients through one block of the original model, taken at the outputs of its linears."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from saliq.core.exhaustion import is_out_of_memory
from saliq.core.products import add_product, product
from saliq.core.torch_compat import tree_map_only
from saliq.hf.paused_forward import Entering, first_tensor, standing_in
from saliq.quantization.blocks.forward import BlockForward, ExpertsProjection, Projection
from saliq.quantization.blocks.streams import Batch
from saliq.quantization.memory.chunking import TRYING_COPIES
from saliq.recipe.efforts import Effort
from saliq.solver import output_feedback

# Is given a layer's name, and its inputs and the gradient at its outputs, as `[tokens, width]`.
Tap = Callable[[str, Tensor, Tensor], None]


class NoGradientError(Exception):
    """The model's code cannot be run backwards."""


@contextlib.contextmanager
def objections_of_autograd() -> Iterator[None]:
    """Raises `NoGradientError` for them."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise NoGradientError(str(error)) from error


def pulled_back(outputs: Tensor, gradient: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
    """On this thread: autograd's own would need another cuBLAS workspace, and warn of it."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(outputs, leaves, gradient, materialize_grads=True)


def with_stand_in(structure: Any, tensor: Tensor) -> tuple[Any, Tensor]:
    """`structure` with a copy of `tensor` in its place, and the leaf that the copy comes from."""
    leaf = tensor.detach().requires_grad_()
    return tree_map_only(Tensor, lambda t: leaf.clone() if t is tensor else t, structure), leaf


class _Tapped(torch.autograd.Function):
    """Keeps the weight as it is stored, where autograd would keep a cast copy of every one."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, _anchor: Tensor, weight: Tensor, bias: Any, *rest: Any
    ) -> Tensor:
        ctx.dtype, ctx.name, ctx.tap = rest
        ctx.inputs, ctx.weight = inputs.detach(), weight
        # Models change outputs in place, which autograd forbids of a view that is made here.
        return Projection(weight.to(ctx.dtype), bias)(inputs).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gradient = (t.reshape(-1, t.shape[-1]) for t in (ctx.inputs, gradients[0]))
        ctx.tap(ctx.name, inputs, gradient.float())
        earlier = None
        if ctx.needs_input_grad[0]:
            earlier = product(gradient.to(ctx.dtype), ctx.weight.to(ctx.dtype).T)
            earlier = earlier.view(ctx.inputs.shape).to(ctx.inputs.dtype)
        return earlier, ctx.weight.new_zeros((), dtype=torch.float32), *[None] * 5


@dataclass(frozen=True)
class _TappedExperts(ExpertsProjection):
    multiply: Callable[[str, Tensor, Tensor, Tensor | None, int], Tensor]

    def _can_group(self, stack: str, inputs: Tensor) -> bool:
        return False

    def expert(self, stack: str, index: int) -> Any:
        weight, bias = self.stacks[stack][index], self.bias(stack, index)
        return lambda inputs: self.multiply(stack, inputs, weight, bias, index)


class GradientTape:
    """Runs a block's linears so that `tap` hears of each on the way back."""

    def __init__(
        self, forward: BlockForward, tap: Tap, weights: Mapping[str, Tensor] | None = None
    ) -> None:
        """`weights` stand in for the original's."""
        self._forward, self._weights = forward, weights or forward.weights
        self._tap = tap
        # Ties every linear into the graph, whether or not its inputs are.
        self._anchor = torch.zeros((), device=forward.device, requires_grad=True)

    def tap_at(self, weight: Tensor, expert: int | None) -> Tap:
        """For the product with one `weight`, which may be an expert's."""
        return self._tap

    def _product(
        self, name: str, inputs: Tensor, weight: Tensor, bias: Any, expert: int | None = None
    ) -> Tensor:
        tap = self.tap_at(weight, expert)
        return _Tapped.apply(inputs, self._anchor, weight, bias, self._forward.dtype, name, tap)

    def multiply(self, name: str, inputs: Tensor, *routing: Tensor) -> Tensor:
        forward = self._forward
        if (layout := forward.experts.get(name)) is None:
            return self._product(
                name, inputs, self._weights[name], forward.floats.get(f"{name}.bias")
            )
        stacks = {stack: self._weights[f"{name}.{stack}"] for stack in layout.stacks}
        experts = _TappedExperts(
            layout,
            stacks,
            forward.dtype,
            lambda stack, *rest: self._product(f"{name}.{stack}", *rest),
        )
        return experts(inputs, *routing)

    @contextlib.contextmanager
    def recording(self, multiply: Callable[..., Tensor] | None = None) -> Iterator[None]:
        """Within a staged block. Raises `NoGradientError` for whatever autograd objects to."""
        forward = self._forward
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(
                standing_in(forward.entry.block, forward.consumers, multiply or self.multiply)
            )
            if forward.device.type == "cuda":  # The fused kernels sum gradients in no fixed order.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            with objections_of_autograd():
                yield

    def rewind(self, outputs: Tensor, gradient: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradient at `leaves`."""
        return pulled_back(outputs, gradient, *leaves, self._anchor)[:-1]

    def through(self, entry: Entering, gradient: Tensor) -> Tensor:
        """From the `gradient` at the block's output to that at its hidden states."""
        with self.recording():
            (args, kwargs), leaf = with_stand_in((entry.args, entry.kwargs), entry.hidden)
            return self.rewind(first_tensor(entry.block.call(*args, **kwargs)), gradient, leaf)[0]


def _dampings(effort: Effort) -> tuple[float, ...]:
    if effort.is_fisher_thorough:
        return output_feedback.FINE_DAMPINGS
    return (
        output_feedback.COARSE_DAMPINGS if effort.model_gradients else output_feedback.ONE_DAMPING
    )


class GradientMoments:
    """For each of some linears, those of the gradient within bands of outputs, in two halves."""

    def __init__(self, forward: BlockForward, linears: list[str], widest: int) -> None:
        self._forward = forward
        self._sums: dict[str, Tensor] = {}
        for name in linears:
            width = output_feedback.band_width(outputs := forward.weights[name].shape[1], widest)
            self._sums[name] = torch.zeros(2, outputs // width, width, width, device=forward.device)

    def add(self, name: str, gradient: Tensor, batch: Batch, first_token: int = 0) -> None:
        """Each row of the `batch` counts the same, from its `first_token` on."""
        if name not in self._sums:
            return
        assert batch.gradient_row is not None
        sums = self._sums[name][batch.gradient_row % 2]
        rows = batch.positions // batch.row_length
        by_row = gradient.unflatten(0, (1 if len(gradient) % rows else rows, -1))[:, first_token:]
        energies = torch.linalg.vector_norm(by_row, dim=-1, keepdim=True).square_()
        # A few tokens have most of the energy, and would be all that the moments know of.
        mean = energies.mean(1, keepdim=True).clamp_(min=1e-30)
        evened = by_row.new_empty(by_row.shape, dtype=self._forward.dtype)
        torch.mul(by_row, (energies / mean + 1e-3) ** -0.25 / mean.sqrt(), out=evened)
        bands = evened.flatten(0, 1).unflatten(1, (len(sums), -1)).transpose(0, 1)
        if gradient.is_cuda:
            add_product(sums, bands.mT, bands)
            return
        for total, band in zip(sums, bands, strict=True):
            add_product(total, band.T, band)

    def finish(self, effort: Effort) -> dict[str, Tensor]:
        """Over all ranks, of the linears for which held-out tokens confirm a gain."""
        self._forward.run.world.sum_each(self._sums.values())
        found: dict[str, Tensor | None] = dict.fromkeys(self._sums)
        for names in self._tried_together():
            linears = [self._sums.pop(name) for name in names]
            tried = output_feedback.confirmed(
                linears, effort.output_feedback_turns, _dampings(effort)
            )
            found |= zip(names, tried, strict=True)
        return {name: own for name, own in found.items() if own is not None}

    def _tried_together(self) -> list[list[str]]:
        """Linears with bands of one width, as far as the solver's room goes."""
        sets: list[list[str]] = []
        width = room = 0
        for name, sums in sorted(self._sums.items(), key=lambda item: item[1].shape[-1]):
            size = TRYING_COPIES * sums[0].nbytes
            if sums.shape[-1] != width or size > room:
                sets.append([])
                width, room = sums.shape[-1], self._forward.run.chunking.solver_bytes
            sets[-1].append(name)
            room -= size
        return sets
