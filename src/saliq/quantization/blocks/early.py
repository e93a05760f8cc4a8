"""What is packed before the first block: it is solved once, and kept in the journal."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from saliq.conversion.staging import write_tensors
from saliq.core.files import file_digest
from saliq.formats.gguf import BLOCKS_PART, WHOLE_BLOCKS
from saliq.quantization.plan.layers import Head
from saliq.quantization.report import outer_record
from saliq.quantization.resume.journal import intact_record, read_tensors, write_record
from saliq.quantization.run import Run
from saliq.schemes.weight import QuantizedWeight

# Each layer's weight, and its `error_energies`.
Solved = Mapping[Head, tuple[QuantizedWeight, Tensor]]


def solved_once(run: Run, path: Path, solve: Callable[[], Solved]) -> dict[str, Any]:
    """Returns the record of the shard at `path`. Only the leader's solution is kept."""
    record_path, world = path.with_suffix(".json"), run.world
    record = intact_record(record_path) if world.is_leader else None
    if not world.broadcast(record is not None):
        started, solved = time.perf_counter(), solve()
        if world.is_leader:
            shard = _encoded(run, solved)
            run.watch.check()
            write_tensors(path, shard)
            energies = {layer: own for layer, (_, own) in solved.items()}
            record = outer_record(run.plan, energies, shard, time.perf_counter() - started)
            write_record(
                record_path, record := record | {"digests": {path.name: file_digest(path)}}
            )
    return world.broadcast(record or {})


def _encoded(run: Run, solved: Solved) -> dict[str, Tensor]:
    plan = run.plan
    shard: dict[str, Tensor] = {}
    for layer, (weight, _) in solved.items():
        parts = plan.layout.encode(weight, plan.scheme_of(layer.name))
        key = run.source.module_key(layer.name)
        shard |= {f"{key}.{p}": parts[p].cpu() for p in ([BLOCKS_PART] if plan.mix else parts)}
    return shard


def read_solved(run: Run, path: Path, layers: Sequence[Head]) -> dict[str, QuantizedWeight]:
    stored, plan = read_tensors(path), run.plan
    layout, weights = WHOLE_BLOCKS if plan.mix else plan.layout, {}
    for name in (layer.name for layer in layers):
        prefix = f"{run.source.module_key(name)}."
        keys = [key for key in stored if key.startswith(prefix)]
        parts = {key.removeprefix(prefix): stored.pop(key).to(run.device) for key in keys}
        weights[name] = layout.decode(parts, plan.scheme_of(name))
    return weights
