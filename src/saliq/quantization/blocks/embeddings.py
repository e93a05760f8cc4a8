"""Before the first block: packing the embeddings, whose error the blocks then make up for."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from saliq.hf.paused_forward import current_role
from saliq.quantization.blocks.early import Solved, read_solved, solved_once
from saliq.quantization.blocks.head import solve_table
from saliq.quantization.blocks.streams import QUANTIZED
from saliq.quantization.resume.journal import Journal
from saliq.quantization.run import Run
from saliq.quantization.sensitivity.tables import table_statistics
from saliq.schemes.weight import QuantizedWeight


class PackedEmbeddings:
    """They are solved once and kept in the journal. The float ones must be lent to the model."""

    def __init__(self, run: Run, moments: Callable[[], Mapping[str, Tensor]]) -> None:
        assert run.plan.embeddings is not None
        self._run, self._table = run, run.plan.embeddings
        self._module: Any = run.source.model.get_submodule(self._table.name)
        self._path = Journal(run.work).embeddings_path
        self.record = solved_once(run, self._path, lambda: self._solve(moments()))

    def _solve(self, moments: Mapping[str, Tensor]) -> Solved:
        run, table = self._run, self._table
        statistics = table_statistics(run, table, moments)
        return {table: solve_table(run, table, self._module.weight.T, statistics, run.world)}

    def read(self) -> QuantizedWeight:
        return read_solved(self._run, self._path, [self._table])[self._table.name]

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
