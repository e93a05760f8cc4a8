"""Checking and timing every kernel that a device has for packed products."""

import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from saliq.core.errors import first_line
from saliq.core.version import __version__
from saliq.kernels import choice, input_rounding
from saliq.kernels.spec import Kernel, MatmulSpec
from saliq.kernels.weight import KernelWeight, prepare, stack
from saliq.schemes import WIDTHS
from saliq.schemes.minifloat import E4M3
from saliq.schemes.named import SCHEMES
from saliq.schemes.weight import QuantizedWeight

INTEGERS = {f"int{bits}": bits for bits in sorted(WIDTHS, key=lambda bits: bits != 4)}
# Those that have kernels on a GPU, one for each kind of weight.
GPU_SCHEMES = ("nvfp4a16", "mxfp4", "fp8", "w8a8", "w4afp8")
GROUP_SIZE = 128
# Outputs and inputs that fill no tile.
_ODD_SHAPE = (203, 3 * GROUP_SIZE)
_EXPERTS = 4
# A row's relative error. The kernels that round activations to 8 bits come nearest to it.
TOLERANCE = 0.012
_REPLAYS, _CPU_REPEATS = 25, 3


@dataclass(frozen=True)
class Workload:
    size: int  # the inputs and the outputs of the weight that is timed
    rows: tuple[int, ...]
    copies: int  # of that weight, which together outgrow the caches

    @classmethod
    def for_device(cls, device: torch.device) -> "Workload":
        if device.type == "cuda":
            return cls(8192, (1, 16, 64, 256, 2048), 8)
        return cls(2048, (1, 16, 256), 8)


@dataclass(frozen=True)
class Trial:
    scheme: str
    bits: int
    rows: int
    kernel: str
    is_chosen: bool  # Otherwise it takes over where the one before it cannot be built.
    error: float | None = None  # of the worst row, over the shapes and the experts
    microseconds: float | None = None
    float_microseconds: float | None = None  # PyTorch's, on the expanded weight
    fault: str | None = None


def random_weight(outputs: int, inputs: int, scheme: str, device: torch.device) -> QuantizedWeight:
    named = None if scheme in INTEGERS else SCHEMES[scheme]
    bits = named.bits if named else INTEGERS[scheme]
    groups = (outputs, inputs // (named.group_width(inputs) if named else GROUP_SIZE))
    draw = partial(torch.randint, 1 << bits, dtype=torch.uint8, device=device)
    steps = (1 + torch.rand(groups, device=device)) / (32 << bits)
    if named is None:
        return QuantizedWeight(draw((outputs, inputs)), steps.half(), draw(groups), bits)
    zeros = torch.full_like(steps, 0 if named.elements else named.middle_code, dtype=torch.uint8)
    spread = torch.randn(outputs, inputs, device=device).mul_(2 ** (bits / 4 * 3 - 2))
    codes, steps = named.nearest(spread, zeros[:1, :1]), E4M3.rounded(steps * 2**16) / 2**16
    return QuantizedWeight(codes, steps, zeros, bits, named.levels, 2**16, named.inputs)


def replay_microseconds(run: Callable[[], object], replays: int = _REPLAYS) -> float:
    """In a CUDA graph, so that the host's time does not count."""
    run()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        run()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays)]
    graph.replay()
    for start, end in events:
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in events)


def _microseconds(calls: Sequence[Callable[[], object]], device: torch.device) -> float:
    """Of one of the `calls`."""

    def run() -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return 1e6 * (time.perf_counter() - start)

    if device.type == "cuda":
        with torch.cuda.device(device):
            return replay_microseconds(run) / len(calls)
    return min(run() for _ in range(_CPU_REPEATS)) / len(calls)


def _error(actual: Tensor, x: Tensor, weight: QuantizedWeight) -> float:
    x = x if weight.inputs is None else input_rounding.rounded(weight.inputs, x.float())
    expected = x.double() @ weight.dequantize().double().T
    errors = (actual.double() - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(torch.inf).max())


def _errors_on_odd_shapes(name: str, scheme: str, x: Tensor) -> Iterator[float]:
    """Alone and as experts, as far as the kernel of this `name` takes them."""
    weights = [random_weight(*_ODD_SHAPE, scheme, x.device) for _ in range(_EXPERTS)]
    packed, x = [prepare(w, x.device) for w in weights], x[:, : _ODD_SHAPE[1]].contiguous()
    for kernel in choice.built(MatmulSpec.of(packed[0], len(x), x.dtype)):
        if kernel.name == name:
            yield _error(kernel.multiply(x, packed[0], None), x, weights[0])
    joined, shares = stack(packed).joined, x.tensor_split(_EXPERTS)
    bounds = torch.tensor([0, *map(len, shares)], device=x.device).cumsum(0).int()
    for kernel in choice.built(MatmulSpec.of(joined, len(x), x.dtype, _EXPERTS)):
        if kernel.name == name and kernel.takes_experts:
            results = kernel.multiply(x, joined, bounds).tensor_split(_EXPERTS)
            each = zip(results, shares, weights, strict=True)
            yield from (_error(result, own, weight) for result, own, weight in each if len(own))


def _tried(
    trial: Trial, kernel: Kernel, x: Tensor, weight: QuantizedWeight, copies: list[KernelWeight]
) -> Trial:
    try:
        errors = [_error(kernel.multiply(x, copies[0], None), x, weight)]
        errors += _errors_on_odd_shapes(kernel.name, trial.scheme, x)
        if max(errors) > TOLERANCE:
            return replace(trial, error=max(errors), fault="wrong results")
        calls = [partial(kernel.multiply, x, packed, None) for packed in copies]
        return replace(trial, error=max(errors), microseconds=_microseconds(calls, x.device))
    except Exception as error:  # Drivers and Triton each have errors of their own.
        return replace(trial, fault=first_line(error))


def trials(device: torch.device, dtype: torch.dtype, workload: Workload) -> Iterator[Trial]:
    size, float_times = workload.size, {}
    inputs = [torch.randn(rows, size, device=device).to(dtype) for rows in workload.rows]
    floats = [torch.randn(size, size, device=device).to(dtype) for _ in range(workload.copies)]
    for x in inputs:
        calls = [partial(functional.linear, x, weight) for weight in floats]
        float_times[len(x)] = _microseconds(calls, device)
    del floats, calls
    for scheme in (*INTEGERS, *(GPU_SCHEMES if device.type == "cuda" else ())):
        weight = random_weight(size, size, scheme, device)
        copies = [prepare(weight, device) for _ in range(workload.copies)]
        for x in inputs:
            spec = MatmulSpec.of(copies[0], len(x), dtype)
            for place, kernel in enumerate(list(choice.built(spec)) or [choice.choose(spec)]):
                trial = Trial(scheme, weight.bits, len(x), kernel.name, is_chosen=place == 0)
                trial = replace(trial, float_microseconds=float_times[len(x)])
                yield _tried(trial, kernel, x, weight, copies)


def machine(device: torch.device) -> dict[str, str]:
    """What the kernels depend on. It names no person, host or path."""
    found = {"saliq": __version__, "torch": torch.__version__}
    found["system"] = f"{platform.system()} {platform.machine()}"
    if device.type != "cuda":
        vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        return found | {"device": f"CPU with {vectors}", "threads": str(threads)}
    chip = torch.cuda.get_device_properties(device)
    described = f"{chip.name}, sm_{chip.major}{chip.minor}, {chip.multi_processor_count} SMs"
    return found | {"device": described}
