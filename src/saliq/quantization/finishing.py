"""From finished blocks to a result that only needs moving in."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from saliq.checkpoint.reader import TensorReader
from saliq.checkpoint.weight_files import list_tensors
from saliq.checkpoint.weights import Weights, read_by_file
from saliq.conversion.card import making
from saliq.conversion.card.composing import stage_card
from saliq.conversion.inventory import describe_files
from saliq.conversion.joined_experts import are_joined
from saliq.conversion.packed import PackedCheckpoint
from saliq.conversion.staging import Staging
from saliq.conversion.writer import Writer
from saliq.core import stored_scales
from saliq.core.names import CARD_FILE, REPORT_FILE, SCALES_FILE
from saliq.formats.layout import Layout
from saliq.formats.registry import FORMATS
from saliq.quantization.drafts import with_finished_drafts
from saliq.quantization.memory.budget import Memory
from saliq.quantization.output import Manifest
from saliq.quantization.plan.forecast import layer_map_of, location_of, sizes_and_schemes
from saliq.quantization.report import make_report
from saliq.quantization.resume import shards
from saliq.quantization.resume.journal import Journal
from saliq.quantization.run import Run
from saliq.source.model import Source


class _ResultTensors(Weights):
    """The journal's shards, and the source's tensors that no block owns and that are not `gone`."""

    def __init__(self, source: Source, blocks: Sequence[Path], gone: Collection[str]) -> None:
        self.folder, self._source, self._reader = source.folder, source.checkpoint, TensorReader()
        stored, moved = source.checkpoint.tensors, source.moved_keys()
        owned = source.stored_keys(set(source.origins) - set(source.outer_names()))
        self._origins = {
            moved.get(key, key): key for key in sorted(set(stored) - owned - set(gone))
        }
        self.tensors = {key: info for file in blocks for key, info in list_tensors(file).items()}
        self.tensors |= {key: stored[origin] for key, origin in self._origins.items()}

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        wanted = set(names)
        origins = {key: self._origins[key] for key in wanted if key in self._origins}
        solved = read_by_file(self.tensors, wanted - origins.keys(), self._reader.read)
        copied = self._source.read(origins.values())
        return solved | {key: copied[origin] for key, origin in origins.items()}


class _FinishedBlocks(PackedCheckpoint):
    def layout_of(self, layer: str) -> Layout:
        return shards.stored_layout(self.layout, self.parts(layer))


def needs_rewriting(run: Run) -> bool:
    """Whether the blocks, those that are stored already too, are not as the result has them."""
    source, plan = run.source, run.plan
    if run.is_resuming:
        parts = {key.rpartition(".")[2] for key in Journal(run.work).stored_keys()}
        if shards.stored_layout(plan.layout, parts) is not plan.layout:
            return True
    format, (_, schemes) = FORMATS[plan.format], sizes_and_schemes(source, plan)
    is_apart = format.layout is not plan.layout or format.suffix is not None
    return is_apart or are_joined(source.stored_config, format, schemes)


def _writer(run: Run) -> Writer:
    source, plan, journal = run.source, run.plan, Journal(run.work)
    count = len(source.blocks) + bool(plan.head)
    blocks = [journal.shard_path(index) for index in range(count)]
    gone = list(run.scan.redundant)
    if plan.head:
        gone.append(source.own_key(plan.parameter(plan.head.name)))
    if plan.embeddings:
        blocks.append(journal.embeddings_path)
        gone += source.stored_keys(source.ties[plan.parameter(plan.embeddings.name)])
    if plan.tower:
        blocks.append(journal.tower_path)
        gone += source.stored_keys(plan.parameter(layer.name) for layer in plan.tower)
    tensors = _ResultTensors(source, blocks, gone)
    packed = _FinishedBlocks(
        location_of(source),
        with_finished_drafts(tensors, run),
        None,
        FORMATS[plan.layout.format],
        *sizes_and_schemes(source, plan),
    )
    packed.has_fp8_cache = run.recipe.kv_cache is not None
    return Writer(
        packed,
        layer_map_of(source, packed),
        FORMATS[plan.format],
        source.side_files,
        shards=() if needs_rewriting(run) else blocks,
        target=run.recipe.target,
        mix=plan.mix,
        trust_remote_code=run.trust_remote_code,
    )


def _add_scales(staging: Staging, source: Source, journal: Journal) -> None:
    scales: dict[str, Tensor] = {}
    for block in source.blocks:
        scales |= shards.scales_in(block, journal.read_replay(block.index))
    staging.add_tensors(SCALES_FILE, *stored_scales.file_content(scales, source.rotation_seed))


def seal_result(run: Run, kept: Run, predicted: Memory) -> dict[str, Any]:
    """Of the pass that is `kept`. It then needs only `Output.publish`. Returns the report."""
    staging, writer = Staging(run.work), _writer(kept)
    _add_scales(staging, run.source, Journal(kept.work))
    writer.write_folder(staging)
    vision = run.vila.stage(staging, run.calibration, run.device) if run.vila else None
    report = make_report(kept, writer, vision, predicted, staging.files)
    for text in (*writer.modelfile_notes(), *stage_card(staging, writer, making.of_report(report))):
        run.progress.note(text)
    for key, entries in describe_files({CARD_FILE: staging.files[CARD_FILE]}).items():
        report[key] |= entries
    run.watch.check()
    staging.add_json(REPORT_FILE, report)
    Manifest(run.work).write(staging.files)
    return report
