"""Finding a block's scale groups from its data flow. Nothing here reads a module's name."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from saliq.core.scale_groups import Producer, Reader, ScaleGroup
from saliq.hf.experts import is_experts
from saliq.hf.linears import oriented
from saliq.hf.paused_forward import first_tensor
from saliq.structure.probe import Probe, fold_holds

# Rows are identified one digit at a time, in a base that float32 ratios resolve with ease.
_BASE = 256
_TOLERANCE = 1e-3


def _flat(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Trace:
    """One run, with the output of every possible producer multiplied by a factor per channel."""

    def __init__(self, probe: Probe, factors: Mapping[str, Tensor] | None = None) -> None:
        self.inputs: dict[str, Tensor] = {}
        self.factors: dict[str, Tensor] = {}  # in order of execution
        self._given = factors
        gains = [
            name.removesuffix(".weight")
            for name, tensor in probe.tensors.items()
            if name.endswith(".weight") and tensor.ndim == 1
        ]
        probe.run(self._on_input, self._on_output, gains)

    def _on_input(self, name: str, inputs: Tensor) -> Tensor:
        self.inputs.setdefault(name, _flat(inputs).clone())  # The solver sees the first call.
        return inputs

    def _on_output(self, name: str, outputs: Tensor) -> Tensor:
        if self._given is not None:
            return outputs * self._given.get(name, 1.0)
        ones = torch.ones(outputs.shape[-1], requires_grad=True)
        return outputs * self.factors.setdefault(name, ones)


def _sharing_inputs(inputs: Mapping[str, Tensor]) -> list[list[str]]:
    groups: list[list[str]] = []
    for name, tensor in inputs.items():
        same = next((group for group in groups if torch.equal(inputs[group[0]], tensor)), None)
        if same is None:
            groups.append([name])
        else:
            same.append(name)
    return groups


def _proportional_rows(trace: _Trace, consumer: str) -> Iterator[tuple[str, Tensor]]:
    """Modules, the nearest first, with a mask of the rows that `consumer`'s input is linear in.

    Along a direction that gives each input channel unit length, the gradient of a row's factor
    counts the channels proportional to that row, however the tokens are weighted.
    """
    inputs = trace.inputs[consumer]
    if not inputs.requires_grad:
        return
    values, factors = inputs.detach(), list(trace.factors.values())
    counts = []
    for emphasis in torch.rand(2, len(inputs), 1, generator=torch.Generator().manual_seed(0)):
        direction = emphasis * values / (emphasis * values.square()).sum(0).clamp(min=1e-30)
        counts.append(
            torch.autograd.grad(
                inputs, factors, direction, retain_graph=True, materialize_grads=True
            )
        )
    for name, first, second in reversed(list(zip(trace.factors, *counts, strict=True))):
        whole = first.round()
        rows = (whole >= 1) & ((first - whole).abs() + (second - whole).abs() < _TOLERANCE * whole)
        if whole[rows].sum() >= (values != 0).any(0).sum():
            yield name, rows


def _row_of_each_input(
    probe: Probe, consumer: str, inputs: Tensor, producer: str, rows: Tensor
) -> Tensor | None:
    """Mark each of `rows` with a factor that spells its index, and read that off the inputs."""
    indices = torch.arange(len(rows))
    found = torch.zeros(inputs.shape[1], dtype=torch.long)
    place = 1
    while place < len(rows):
        factors = torch.where(rows, 1 + (1 + indices // place % _BASE) / _BASE, 1.0)
        marked = _Trace(probe, {producer: factors}).inputs[consumer]
        digits = ((marked * inputs).sum(0) / inputs.square().sum(0) - 1) * _BASE - 1
        if not ((digits - digits.round()).abs() < 0.1).all():
            return None
        found += digits.round().long() * place
        place *= _BASE
    return found if found.min() >= 0 and found.max() < len(rows) else None


def _producers(probe: Probe, trace: _Trace, consumer: str) -> Iterator[Producer]:
    with torch.enable_grad():
        candidates = list(_proportional_rows(trace, consumer))
    for name, mask in candidates:
        rows = _row_of_each_input(probe, consumer, trace.inputs[consumer].detach(), name, mask)
        if rows is None:
            continue
        if name in probe.linears:
            if not is_experts(probe.entry.block.module.get_submodule(name)):
                yield Producer(name, "linear", rows)
        elif len(probe.tensors[f"{name}.weight"]) == len(mask):
            yield Producer(name, "gain", rows)
            yield Producer(name, "offset gain", rows)


def _stream_gains(probe: Probe) -> dict[str, float]:
    """The linears whose outputs are simply added to the block's input, each with its factor."""
    calls: dict[str, list[Tensor]] = defaultdict(list)

    def remember(name: str, output: Tensor) -> Tensor:
        calls[name].append(output.clone())
        return output

    probe.run(on_output=remember)
    outputs = {name: made[0] for name, made in calls.items() if len(made) == 1}
    hidden = probe.entry.hidden
    nudge = torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0))

    def with_others_frozen(nudged: str | None) -> Tensor:
        replays = {name: iter(made) for name, made in calls.items()}

        def freeze(name: str, output: Tensor) -> Tensor:
            frozen = next(replays[name], output)
            return frozen + (nudge.view(frozen.shape) if name == nudged else 0)

        return first_tensor(probe.run(on_output=freeze))

    plain = with_others_frozen(None)
    if plain.shape != hidden.shape:
        return {}
    gains = {}
    for name in [
        name for name, output in outputs.items() if _flat(output).shape == _flat(hidden).shape
    ]:
        change = with_others_frozen(name) - plain
        gain = float((change * nudge).sum() / nudge.square().sum())
        if gain and (change - gain * nudge).norm() < _TOLERANCE * change.norm():
            gains[name] = round(gain, 4)
    return gains


def _float_inputs(probe: Probe) -> dict[Reader, Tensor]:
    """What is given to each module that owns a matrix which stays float."""
    root = probe.entry.block.module
    matrices = {
        name: (name.rpartition(".")[0], parameter)
        for name, parameter in root.named_parameters()
        if parameter.ndim == 2 and name.rpartition(".")[0] not in ("", *probe.linears)
    }
    seen: dict[str, Tensor] = {}

    def remember(name: str, inputs: Tensor) -> Tensor:
        seen[name] = _flat(inputs).clone()
        return inputs

    probe.run(remember, readers=sorted({owner for owner, _ in matrices.values()}))
    found = {}
    for name, (owner, parameter) in matrices.items():
        if owner in seen and (width := seen[owner].shape[1]) in parameter.shape:
            turned = oriented(root.get_submodule(owner), parameter) is not parameter
            transposed = turned or parameter.shape[1] != width
            found[Reader(name, 0 if transposed else 1)] = seen[owner]
    return found


def routers(probe: Probe) -> list[str]:
    """The linears that only serve to choose experts: their shares need them, their inputs don't."""
    calls = []

    def multiply(name: str, *arguments: Tensor) -> Tensor:
        if len(arguments) > 1:
            calls.append(arguments)
        return probe.multiply(name, *arguments)

    def needed(tensor: Tensor) -> set[str]:
        if not tensor.requires_grad:
            return set()
        factors = list(trace.factors.values())
        slopes = torch.autograd.grad(tensor.sum(), factors, retain_graph=True, allow_unused=True)
        return {name for name, s in zip(trace.factors, slopes, strict=True) if s is not None}

    with torch.enable_grad():
        trace = _Trace(replace(probe, multiply=multiply))
        found = {name for call in calls for name in needed(call[-1]) - needed(call[0])}
    return [name for name in probe.linears if name in found]


def observe(probe: Probe) -> list[ScaleGroup]:
    """The groups of `probe.linears`, in order of execution. Each fold has been proved."""
    with torch.enable_grad():
        trace = _Trace(probe)
    gains = _stream_gains(probe)
    float_inputs = _float_inputs(probe)
    groups: list[ScaleGroup] = []
    for consumers in _sharing_inputs(trace.inputs):
        plain = ScaleGroup(tuple(consumers), None, tuple(gains.get(n, 0.0) for n in consumers))
        inputs = trace.inputs[consumers[0]]
        readers = tuple(r for r, given in float_inputs.items() if torch.equal(given, inputs))
        trials = (
            replace(plain, producer=producer, readers=tried)
            for producer in _producers(probe, trace, consumers[0])
            for tried in dict.fromkeys((readers, ()))
        )
        groups.append(next((t for t in trials if fold_holds(probe, [*groups, t])), plain))
    return groups
