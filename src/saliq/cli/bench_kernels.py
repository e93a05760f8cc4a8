"""`saliq bench --kernels`: a report on this machine's kernels, to read or to send."""

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from saliq.cli.replying import remark
from saliq.cli.summaries import show

if TYPE_CHECKING:
    from saliq.evaluation.kernel_check import Trial

SCHEMA_VERSION = 1
_LINE = "{:<8} {:>5}  {:<16}{:>8}{:>11}{:>9}  {}"


def _line(trial: "Trial") -> str:
    error = "" if trial.error is None else f"{trial.error:.1e}"
    time = gain = ""
    if trial.microseconds and trial.float_microseconds:
        time = f"{trial.microseconds:,.1f}"
        gain = f"{trial.float_microseconds / trial.microseconds:.2f}x"
    note = f"FAILED: {trial.fault}" if trial.fault else "" if trial.is_chosen else "fallback"
    return _LINE.format(trial.scheme, trial.rows, trial.kernel, error, time, gain, note).rstrip()


def _as_json(trial: "Trial") -> dict[str, object]:
    return asdict(trial) | ({"error": None} if trial.error == math.inf else {})


def bench_kernels(device: str, dtype: str, threads: int | None, as_json: bool) -> None:
    """Exits with 1 if a kernel fails."""
    if not as_json:
        remark("Checking the kernels. Each is compiled when it is first met.")
    import torch

    from saliq.core.devices import resolve_device
    from saliq.evaluation.kernel_check import Workload, machine, trials
    from saliq.runtime.dtypes import parse_dtype

    place = resolve_device(device)
    activations = parse_dtype(dtype) or (torch.float16 if place.type == "cuda" else torch.float32)
    if threads is not None:
        torch.set_num_threads(threads)
    workload, done = Workload.for_device(place), []
    head = machine(place) | {"activations": str(activations).removeprefix("torch.")}
    head["weight"] = f"{workload.size} x {workload.size}"
    if not as_json:
        show((name.capitalize(), text) for name, text in head.items())
        print("\n" + _LINE.format("Weights", "Rows", "Kernel", "Error", "Time, us", "vs float", ""))
    for trial in trials(place, activations, workload):
        done.append(trial)
        if not as_json:  # At once, since a fault on a GPU may end the process.
            print(_line(trial), flush=True)
    if as_json:
        report = {"schema_version": SCHEMA_VERSION, **head, "trials": list(map(_as_json, done))}
        print(json.dumps(report))
    if any(trial.fault for trial in done):
        raise typer.Exit(1)
