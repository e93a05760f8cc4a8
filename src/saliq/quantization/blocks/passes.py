"""The passes through the model that a recipe calls for. Every rank makes them all.

An effort with a baseline first makes the baseline's result. It then makes its own, guided by the
Fisher pass, and keeps that only if its held-out KL is lower. So it is with tuned steps.
"""

import contextlib
import copy
import gc
from dataclasses import replace
from pathlib import Path

import torch

from saliq.calibration import Calibration
from saliq.core.divergence import Comparison
from saliq.core.exhaustion import is_out_of_memory
from saliq.quantization.blocks.loop import BlockLoop
from saliq.quantization.memory import budget, fitting
from saliq.quantization.memory.footprint import Footprint, Tokens
from saliq.quantization.plan import mix, widths
from saliq.quantization.resume.journal import (
    GUIDED_FOLDER,
    TUNED_FOLDER,
    Journal,
    intact_record,
    write_record,
)
from saliq.quantization.run import Run
from saliq.quantization.sensitivity.fisher_pass import FisherPass
from saliq.quantization.tuning.stage import tuned
from saliq.recipe.efforts import Effort

_BASELINE_FILE = "baseline.json"
_TYPES_FILE = "types.json"


class Worker:
    """Fits one rank's run to its memory, and holds it to that."""

    def __init__(self, run: Run) -> None:
        """The run's chunking has the largest sizes to use, and is replaced by one that fits."""
        self._run, device, world = run, run.device, run.world
        limits = budget.read_limits(run.max_memory, device)
        share, on_device = budget.host_share(world), budget.ranks_on_device(world, device)
        self._budget = budget.Budget.of(limits, device, share, on_device)
        tokens = Tokens.of(run.calibration, world.size)
        self.footprint = Footprint(run.source, run.plan, tokens, device)
        is_too_tight = not all(world.gather(fitting.can_fit(self.footprint, self._budget.planned)))
        if is_too_tight:
            self._drop_fisher_pass()
        own = fitting.fit(self.footprint, self._budget, run.chunking, run.is_resuming)
        # All must cut the rows into the same batches.
        run.chunking = replace(own, batch_tokens=min(world.gather(own.batch_tokens)))

    def _drop_fisher_pass(self) -> bool:
        """Whether there was one that the run can do without."""
        run, smaller = self._run, self.footprint.in_one_pass()
        if smaller is self.footprint:
            return False
        run.plan, self.footprint = run.plan.in_one_pass(), smaller
        run.progress.note("Memory is too tight for the pass that measures which errors matter.")
        return True

    def solve(self) -> Run:
        """Returns the pass to keep. If memory runs out, it goes on from the last finished block."""
        with budget.capped(self._run.device, self._budget.limits.device):
            while True:
                try:
                    return self._attempt()
                except Exception as error:
                    if not (is_out_of_memory(error) and self._shrink()):
                        raise
                gc.collect()
                torch.cuda.empty_cache()

    def _attempt(self) -> Run:
        run = self._run
        is_tight = self.footprint.peak(run.chunking).device > self._budget.planned.device // 2
        with contextlib.ExitStack() as stack:
            if is_tight or not run.chunking.overlaps_io:
                stack.enter_context(budget.without_fragments(run.device))
            return Passes(run).run()

    def _shrink(self) -> bool:
        """Several ranks cannot: the other ranks are somewhere inside the block."""
        run, footprint = self._run, self.footprint
        smaller = run.chunking.shrunk(footprint.tokens.longest_row, footprint.must_wait_in_block)
        if run.world.size > 1:
            return False
        if smaller is None:
            return self._drop_fisher_pass()
        run.chunking = smaller
        run.progress.note(f"Memory ran out. Going on {smaller.described()}.")
        return True


def _kl(run: Run) -> float:
    return sum(run.scores.values(), Comparison()).kl


class Passes:
    def __init__(self, run: Run) -> None:
        self._run = copy.copy(run)  # Its plan may get widths, which another attempt chooses anew.
        self._fisher_pass = FisherPass(run)
        plan = run.plan
        self._measures_first = plan.fisher_rows > 0 and bool(plan.measures_sensitivity or plan.mix)

    def run(self) -> Run:
        run, effort = self._run, self._run.plan.effort
        if self._measures_first:
            self._fisher_pass.run()
        if run.plan.measures_sensitivity and run.plan.mix:
            run.plan = mix.with_types(run.plan, self._measured_types())
        elif run.plan.measures_sensitivity:
            found = self._fisher_pass.sensitivity(), self._finished_widths()
            run.plan = widths.with_widths(run.source, run.plan, run.recipe, *found)
        if effort.baseline is not None:
            solved = self._against(effort.baseline)
            return self._tuned_if_better(solved) if effort.tunes_steps and solved.trial else solved
        return self._block_pass(effort, run.calibration, run.work, self._fisher_pass)

    def _finished_widths(self) -> dict[str, int]:
        world = self._run.world
        records = world.broadcast(Journal(self._run.work).recover() if world.is_leader else [])
        return {layer["name"]: layer["bits"] for record in records for layer in record["layers"]}

    def _measured_types(self) -> dict[str, str]:
        """They are kept, since finished blocks can be read only in the types that they have."""
        run, path = self._run, self._run.work / _TYPES_FILE
        record = run.world.broadcast(intact_record(path) if run.world.is_leader else None)
        if record is None:
            types = mix.measured_types(run.plan, self._fisher_pass.sensitivity())
            record = {"types": types, "digests": {}}
            if run.world.is_leader:
                write_record(path, record)
        return dict(record["types"])

    def _block_pass(
        self, effort: Effort, calibration: Calibration, folder: Path, fisher_pass: FisherPass
    ) -> Run:
        if effort.model_gradients:
            fisher_pass.run()
            if not fisher_pass.has_found_moments():
                effort = effort.in_one_pass()
        run, world = self._run.for_pass(effort, calibration, folder), self._run.world
        if world.is_leader:
            folder.mkdir(exist_ok=True)
        run.records = world.broadcast(Journal(folder).recover() if world.is_leader else [])
        if done := len(run.records):
            run.progress.note(f"Resuming after block {done} of {len(run.source.blocks)}.")
        run.scores = BlockLoop(run, fisher_pass).run()
        return run

    def _baseline(self, effort: Effort) -> Run:
        run, fisher_pass = self._run, self._fisher_pass
        fewer = replace(run.calibration, rows=run.calibration.rows[: effort.samples])
        if not self._measures_first:  # With a pass of its own, it is just what that effort gives.
            own = run.for_pass(effort, fewer, run.work)
            own.survey = run.survey.with_name(f"{run.survey.name}-{effort.name}")
            fisher_pass = FisherPass(own)
        return self._block_pass(effort, fewer, run.work, fisher_pass)

    def _against(self, baseline: Effort) -> Run:
        run, world, note = self._run, self._run.world, self._run.progress.note
        first, path = None, run.work / _BASELINE_FILE
        to_beat = world.broadcast(intact_record(path) if world.is_leader else None)
        if to_beat is None:
            note(f"First the {baseline.name} result, which is the one to beat.")
            first = self._baseline(baseline)
            if not any(score.tokens for score in first.scores.values()):
                note("The model makes no predictions to compare, so that result stands.")
                return first
            to_beat = {"kl": _kl(first), "digests": {}}
            if world.is_leader:
                run.watch.check()
                write_record(path, to_beat)
        self._fisher_pass.run()
        note("Quantizing again, guided by those measurements.")
        folder = run.work / GUIDED_FOLDER
        guided = self._block_pass(run.plan.effort, run.calibration, folder, self._fisher_pass)
        is_better = _kl(guided) < to_beat["kl"]
        name = "guided" if is_better else baseline.name
        note(
            f"Held-out KL is {_kl(guided):.4g} against the {baseline.name} {to_beat['kl']:.4g}, "
            f"so the {name} result is kept."
        )
        kept = guided if is_better else first or self._baseline(baseline)
        kept.trial = {"standard_kl": to_beat["kl"], "guided_kl": _kl(guided), "kept": name}
        return kept

    def _tuned_if_better(self, solved: Run) -> Run:
        run = self._run
        whole = solved.for_pass(run.plan.effort, run.calibration, solved.work)
        if (result := tuned(whole, run.work / TUNED_FOLDER, self._fisher_pass)) is None:
            return solved
        is_better = _kl(result) < _kl(solved)
        run.progress.note(
            f"Held-out KL is {_kl(result):.4g} against {_kl(solved):.4g} before tuning, so the "
            f"{'tuned' if is_better else 'earlier'} steps are kept."
        )
        kept, trial = result if is_better else solved, {"tuned_kl": _kl(result)}
        kept.trial = (solved.trial or {}) | trial | ({"kept": "tuned"} if is_better else {})
        return kept
