"""Running a model's own `forward` a piece at a time.

Each batch is a coroutine that stops wherever the loop outside must act: before and after a block,
and at each linear that is being quantized. Masks, positions and whatever else passes between blocks
stay the model's business.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from saliq.core.torch_compat import tree_leaves, tree_map_only
from saliq.hf.skeleton import Block, replaced


@dataclass(frozen=True)
class Entering:
    """Answer `None` to run the block, or else the output to return in its place."""

    block: Block
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        return first_tensor((self.args, self.kwargs.get("hidden_states"), self.kwargs))


@dataclass(frozen=True)
class Multiplying:
    """Answer with the output of the linear, or of the module of experts."""

    linear: str
    inputs: Tensor
    routing: tuple[Tensor, ...] = ()  # for experts: each token's choices, and their shares


@dataclass(frozen=True)
class Leaving:
    """Answer `None`, or else another output."""

    output: Any


@dataclass(frozen=True)
class Finished:
    output: Any


Stop = Entering | Multiplying | Leaving | Finished


def first_tensor(structure: Any) -> Tensor:
    return next(leaf for leaf in tree_leaves(structure) if isinstance(leaf, Tensor))


class PausedForward:
    """`stop` is where it waits, and `None` before the first `resume` and after `close`."""

    def __init__(self, run: Callable[[], Any], role: str | None = None) -> None:
        """Hooks that run within it learn its `role` from `current_role`."""
        self._coroutine = greenlet(lambda _: Finished(run()))
        self._role = vars(self._coroutine)["role"] = role
        self.stop: Stop | None = None

    def resume(self, answer: Any = None) -> Stop:
        self.stop = None  # Lets the last stop's tensors go while the forward runs.
        stop: Stop = self._coroutine.switch(answer)
        self.stop = stop
        return stop

    def close(self) -> None:
        self.stop = None
        self._coroutine.throw()

    def clone(self) -> "PausedForward":
        """A forward that stands before the same block, with its own copy of the arguments."""
        entry = self.stop
        assert isinstance(entry, Entering)
        args, kwargs = tree_map_only(Tensor, Tensor.clone, (entry.args, entry.kwargs))
        visit = functools.partial(_visit_block, entry.block, *args, **kwargs)
        paused = PausedForward(visit, self._role)
        paused.resume()
        return paused


def current_role() -> str | None:
    return vars(getcurrent()).get("role")


def _wait(stop: Stop) -> Any:
    return getcurrent().parent.switch(stop)


def _visit_block(block: Block, /, *args: Any, **kwargs: Any) -> Any:
    output = _wait(Entering(block, args, kwargs))
    if output is None:
        output = block.call(*args, **kwargs)
    other = _wait(Leaving(output))
    return output if other is None else other


def _visit_linear(name: str, inputs: Tensor, *routing: Tensor) -> Tensor:
    return _wait(Multiplying(name, inputs, routing))


def standing_in(
    block: Block, names: Iterable[str], multiply: Callable[..., Tensor]
) -> AbstractContextManager[None]:
    """Have the modules `names` call `multiply(name, *arguments)`, however they are called."""

    def stand_in(name: str) -> tuple[nn.Module, Callable[..., Tensor]]:
        module = block.module.get_submodule(name)

        def forward(*args: Any, **kwargs: Any) -> Tensor:
            if kwargs:
                args = (
                    inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:]
                )
            return multiply(name, *args)

        return module, forward

    return replaced(map(stand_in, names))


def stopping_at_blocks(blocks: Iterable[Block]) -> AbstractContextManager[None]:
    return replaced((block.module, functools.partial(_visit_block, block)) for block in blocks)


def stopping_at_linears(block: Block, names: Iterable[str]) -> AbstractContextManager[None]:
    return standing_in(block, names, _visit_linear)
