"""From one set of finished blocks to another, with the same codes and tuned steps.

This is the second phase of EfficientQAT (Chen et al., 2024), with the KL as its loss.
"""

import shutil
import time
from dataclasses import replace
from pathlib import Path

from saliq.core.errors import first_line
from saliq.quantization.blocks.batching import TUNING_ROWS
from saliq.quantization.blocks.forward import BlockForward
from saliq.quantization.blocks.loop import BlockLoop
from saliq.quantization.memory.paging import Pager
from saliq.quantization.memory.transfers import copied
from saliq.quantization.resume import shards
from saliq.quantization.resume.journal import Journal
from saliq.quantization.run import Run
from saliq.quantization.sensitivity.fisher_pass import FisherPass
from saliq.quantization.sensitivity.gradients import NoGradientError
from saliq.quantization.tuning.descent import Descent
from saliq.quantization.tuning.factors import StepFactors
from saliq.quantization.tuning.text import tuning_rows

_SECONDS_BETWEEN_SAVES = 60.0


def _descended(run: Run, folder: Path) -> StepFactors:
    rows, world = tuning_rows(run, folder), run.world
    factors = StepFactors(folder, updates=-(-len(rows) // TUNING_ROWS))
    run.progress.note(f"Tuning the steps on {sum(map(len, rows))} tokens.")
    run.progress.start(factors.done, factors.updates, "tuned")
    descent, saved = Descent(run, factors, folder), time.perf_counter()
    while factors.done < factors.updates:
        descent.update(rows[factors.done :: factors.updates])
        is_due = time.perf_counter() - saved >= _SECONDS_BETWEEN_SAVES
        if world.is_leader and (is_due or factors.done == factors.updates):
            run.watch.check()
            factors.save()
            saved = time.perf_counter()
        run.progress.block_done(factors.done)
    return factors


def _write_blocks(run: Run, factors: StepFactors, journal: Journal) -> None:
    solved, pager = Journal(run.work), Pager(run.chunking, run.device, run.work)
    for block in run.source.blocks:
        shard, replay = copied(solved.read_block(block.index), run.device)
        originals = BlockForward(run, block, run.source.read_block(block), [], pager).weights
        layers = shards.from_stored(run, block, originals, shard, replay)
        own = factors.of(block, layers, run.device)
        changed = shards.with_steps_times(run, block, originals, shard, replay, own)
        stored = ({key: t.cpu().contiguous() for key, t in part.items()} for part in changed)
        journal.commit_block(block.index, run.records[block.index], *stored)
    for path in (solved.embeddings_path, solved.tower_path):
        for file in filter(Path.exists, (path, path.with_suffix(".json"))):
            shutil.copyfile(file, journal.folder / file.name)


def tuned(solved: Run, folder: Path, fisher_pass: FisherPass) -> Run | None:
    """Its blocks are in `folder`, and it has been scored. `None` if no gradient can be had."""
    world, journal = solved.world, Journal(folder)
    if world.is_leader:
        folder.mkdir(exist_ok=True)
    try:
        factors = _descended(solved, folder)
    except NoGradientError as error:
        solved.progress.note(f"No step is tuned, as the head has no gradient: {first_line(error)}")
        return None
    if world.is_leader:
        _write_blocks(solved, factors, journal)
    solved.progress.note("Scoring the tuned steps.")
    # Only a packed head is still to be solved.
    rows = solved.calibration.rows if solved.plan.head else []
    run = solved.for_pass(solved.plan.effort, replace(solved.calibration, rows=rows), folder)
    run.records = world.broadcast(journal.recover() if world.is_leader else [])
    run.scores = BlockLoop(run, fisher_pass).run()
    run.calibration = solved.calibration
    return run
