"""Before the first block: packing the embeddings, whose error the blocks then make up for."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from saliq.conversion.staging import write_tensors
from saliq.core.files import file_digest
from saliq.formats.gguf import BLOCKS_PART, WHOLE_BLOCKS
from saliq.hf.paused_forward import current_role
from saliq.quantization.blocks.head import solve_table
from saliq.quantization.blocks.streams import QUANTIZED
from saliq.quantization.report import table_record
from saliq.quantization.resume.journal import Journal, intact_record, read_tensors, write_record
from saliq.quantization.run import Run
from saliq.quantization.sensitivity.tables import table_statistics
from saliq.schemes.weight import QuantizedWeight


class PackedEmbeddings:
    """They are solved once and kept in the journal. The float ones must be lent to the model."""

    def __init__(self, run: Run, moments: Callable[[], Mapping[str, Tensor]]) -> None:
        assert run.plan.embeddings is not None
        self._run, self._table = run, run.plan.embeddings
        self._module: Any = run.source.model.get_submodule(self._table.name)
        self._scheme = run.plan.scheme_of(self._table.name)
        self._path = Journal(run.work).embeddings_path
        self._prefix = f"{run.source.module_key(self._table.name)}."
        record_path, world = self._path.with_suffix(".json"), run.world
        record = intact_record(record_path) if world.is_leader else None
        if not world.broadcast(record is not None):
            record = self._solve(moments())
            if world.is_leader:
                write_record(record_path, record)
        self.record: dict[str, Any] = world.broadcast(record or {})

    def _solve(self, moments: Mapping[str, Tensor]) -> dict[str, Any]:
        run, table, started = self._run, self._table, time.perf_counter()
        statistics = table_statistics(run, table, moments)
        weight, energies = solve_table(run, table, self._module.weight.T, statistics)
        if not run.world.is_leader:
            return {}
        parts = run.plan.layout.encode(weight, self._scheme)
        kept = [BLOCKS_PART] if run.plan.mix else parts
        shard = {self._prefix + part: parts[part].cpu() for part in kept}
        run.watch.check()
        write_tensors(self._path, shard)
        record = table_record(run.plan, table, energies, shard, time.perf_counter() - started)
        return record | {"digests": {self._path.name: file_digest(self._path)}}

    def read(self) -> QuantizedWeight:
        run, stored = self._run, read_tensors(self._path)
        parts = {key.removeprefix(self._prefix): t.to(run.device) for key, t in stored.items()}
        return (WHOLE_BLOCKS if run.plan.mix else run.plan.layout).decode(parts, self._scheme)

    @contextlib.contextmanager
    def in_quantized_stream(self) -> Iterator[None]:
        weight = self.read()

        def rounded(module: Any, inputs: tuple[Tensor], outputs: Tensor) -> Tensor | None:
            if current_role() != QUANTIZED:
                return None
            original = module.weight[inputs[0]]
            # Some multiply the rows that they look up by a constant.
            gain = outputs.norm() / original.norm().clamp(min=torch.finfo().tiny)
            return weight.rows(inputs[0].flatten()).dequantize().view(outputs.shape) * gain

        with self._module.register_forward_hook(rounded):
            yield
