"""Before the first block: packing the vision tower, whose error the blocks then make up for.

A few pictures wait at each linear, in the original's stream and the quantized one's, while it is
solved. It gets no channel scale, so the tower's other tensors stay as they are.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from saliq.core.errors import ModelError
from saliq.core.products import operand_dtype
from saliq.core.torch_compat import tree_leaves, tree_map_only
from saliq.core.world import SINGLE_PROCESS
from saliq.hf.linears import oriented
from saliq.hf.paused_forward import (
    Entering,
    Multiplying,
    PausedForward,
    current_role,
    standing_in,
    stopping_at_blocks,
    stopping_at_linears,
)
from saliq.hf.skeleton import Block, tower_of
from saliq.quantization.blocks.early import Solved, read_solved, solved_once
from saliq.quantization.blocks.forward import Projection
from saliq.quantization.blocks.head import solve_table
from saliq.quantization.blocks.streams import QUANTIZED
from saliq.quantization.plan.layers import Head
from saliq.quantization.plan.tower import LEAST_PICTURES, TOWER_TOKENS
from saliq.quantization.resume.journal import Journal
from saliq.quantization.run import Run
from saliq.schemes.weight import QuantizedWeight
from saliq.solver.statistics import Accumulator
from saliq.vision.drawn import drawn_picture
from saliq.vision.prompts import Prompt
from saliq.vision.rows import DrawnRow, ShownRow
from saliq.vision.viewers import open_viewer

_DRAWN_PICTURES = 32
_TILES_OF_A_PICTURE = 2

Pair = tuple[PausedForward, PausedForward]  # the original's, and the quantized one's


def _prompts(run: Run) -> Iterator[Prompt]:
    shown = (row for row in run.calibration.rows if isinstance(row, ShownRow))
    if rows := [row for row in shown if not isinstance(row, DrawnRow)]:  # Those are too few.
        return (row.prompt() for row in rows)
    if run.plan.effort.is_calibrated:
        run.progress.note("The tower is calibrated on drawn pictures. Give --calib real ones.")
    viewer = open_viewer(run.source.folder, run.source.trust_remote_code)
    return (viewer.encode_raw([drawn_picture(n), "Clouds."]) for n in range(_DRAWN_PICTURES))


def _few_tiles(arguments: Any) -> Any:
    """Where a picture comes as a batch of tiles, a few of each show more than all of one."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    if any(t.ndim < 3 or len(t) != len(tensors[0]) for t in tensors):
        return arguments
    last = len(tensors[0]) - 1  # often the whole picture, made small
    places = sorted({last * (n + 1) // _TILES_OF_A_PICTURE for n in range(_TILES_OF_A_PICTURE)})
    return tree_map_only(Tensor, lambda tensor: tensor[places], arguments)


def _tower_calls(run: Run) -> Iterator[Callable[[], Any]]:
    """The tower's call for each picture, as the model makes it."""
    model = run.source.model
    tower = Block(0, "", cast(torch.nn.Module, tower_of(model)))
    for prompt in _prompts(run):
        inputs = prompt.inputs_on(run.device, torch.float32)
        with contextlib.closing(PausedForward(functools.partial(model, **inputs))) as forward:
            with stopping_at_blocks([tower]):
                stop = forward.resume()
            if not (isinstance(stop, Entering) and stop.block is tower):
                raise ModelError(f"{type(model).__name__} does not call its tower on a picture.")
            args, kwargs = _few_tiles((stop.args, stop.kwargs))
        yield functools.partial(tower.call, *args, **kwargs)


def _rows(forward: PausedForward) -> Tensor:
    return cast(Multiplying, forward.stop).inputs.flatten(0, -2)


def _waits_at(pair: Pair) -> str | None:
    return pair[0].stop.linear if isinstance(pair[0].stop, Multiplying) else None


class PackedTower:
    """The float tower must be lent to the model."""

    def __init__(self, run: Run) -> None:
        self._run, self._path = run, Journal(run.work).tower_path
        self._layers = {layer.name: layer for layer in run.plan.tower}
        self._whole = Block(0, "", run.source.model)
        self.record = solved_once(
            run, self._path, lambda: self._solve() if run.world.is_leader else {}
        )

    def _float_weight(self, name: str) -> Tensor:
        module: Any = self._whole.module.get_submodule(name)
        return oriented(module, module.weight).T

    def _multiply(self, name: str, weight: QuantizedWeight | None, inputs: Tensor) -> Tensor:
        floats = self._float_weight(name) if weight is None else weight.dequantize().T
        bias: Any = self._whole.module.get_submodule(name).bias
        return Projection(floats.to(operand_dtype(self._run.device)), bias)(inputs)

    def _started(self, stack: contextlib.ExitStack) -> list[Pair]:
        pairs: list[Pair] = []
        tokens, is_calibrated = 0, self._run.plan.effort.is_calibrated
        for call in _tower_calls(self._run):
            pair = PausedForward(call), PausedForward(call)
            for forward in pair:
                stack.enter_context(contextlib.closing(forward)).resume()
            pairs.append(pair)
            tokens += len(_rows(pair[0])) if _waits_at(pair) else 0
            if not is_calibrated or (tokens >= TOWER_TOKENS and len(pairs) >= LEAST_PICTURES):
                break
        return pairs

    def _solved(self, layer: Head, pairs: list[Pair]) -> tuple[QuantizedWeight, Tensor]:
        run, weight = self._run, self._float_weight(layer.name)
        identity = torch.eye(len(weight), device=run.device)
        dtype, with_drift = operand_dtype(run.device), run.plan.effort.input_feedback
        accumulator = Accumulator(identity, dtype, with_drift=with_drift)
        for original, quantized in pairs:
            accumulator.add(_rows(quantized), _rows(original), None)
        statistics = accumulator.finish() if pairs else accumulator.finish().with_shrinkage()
        return solve_table(run, layer, weight, statistics, SINGLE_PROCESS)

    def _solve(self) -> Solved:
        self._run.progress.note(f"Quantizing the {len(self._layers)} layers of the vision tower.")
        solved: dict[Head, tuple[QuantizedWeight, Tensor]] = {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(stopping_at_linears(self._whole, self._layers))
            pairs = self._started(stack)
            while name := next(filter(None, map(_waits_at, pairs)), None):
                layer, waiting = self._layers[name], [p for p in pairs if _waits_at(p) == name]
                if layer not in solved:
                    solved[layer] = self._solved(layer, waiting)
                for pair in waiting:
                    for forward, weight in zip(pair, (None, solved[layer][0]), strict=True):
                        inputs = cast(Multiplying, forward.stop).inputs
                        forward.resume(self._multiply(name, weight, inputs))
        return {one: solved.get(one) or self._solved(one, []) for one in self._layers.values()}

    @contextlib.contextmanager
    def in_quantized_stream(self) -> Iterator[None]:
        weights = read_solved(self._run, self._path, self._run.plan.tower)

        def multiply(name: str, inputs: Tensor) -> Tensor:
            weight = weights[name] if current_role() == QUANTIZED else None
            return self._multiply(name, weight, inputs)

        with standing_in(self._whole, self._layers, multiply):
            yield
