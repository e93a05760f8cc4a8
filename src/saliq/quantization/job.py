"""A quantization job from end to end: open, check, start or resume, solve, write."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from saliq.checkpoint.hub.remote import folder_to_stream
from saliq.checkpoint.hub.resolving import model_folder
from saliq.conversion.replacing import before_replacing, needless_copies
from saliq.core.errors import OutputError
from saliq.core.text import counted
from saliq.formats.registry import FORMATS
from saliq.hf import in_memory
from saliq.hf.auto_classes import listens
from saliq.quantization import drawn_rows, own_text, series, speech
from saliq.quantization.blocks.passes import Worker
from saliq.quantization.finishing import needs_rewriting, seal_result
from saliq.quantization.memory import budget, disk, fitting
from saliq.quantization.memory.chunking import Chunking
from saliq.quantization.memory.footprint import Footprint, Tokens
from saliq.quantization.opening import open_run, tokenizer_for
from saliq.quantization.output import Output, check_apart
from saliq.quantization.plan.forecast import stored_layers
from saliq.quantization.report import describe_environment, identity_of, read_report
from saliq.quantization.resume import identity as identities
from saliq.quantization.resume.journal import Header, Journal
from saliq.quantization.run import Run, StoppedByCaller
from saliq.quantization.scan import file_stamp, scan

_SOURCE_COPY = "source"  # a model that was given in memory, or the fetched shards of a remote one


def lead(run: Run) -> dict[str, Any]:
    """Do the job, as the only rank or the leading one. Returns the report."""
    budget.read_limits(run.max_memory, run.device)  # A bad one is refused before any download.
    output = Output(run.out)
    try:
        with disk.explaining_exhaustion(run.out), run.progress:
            folder = _source_folder(run)
            with output.claimed():
                try:
                    _quantize(run, folder or _saved_copy(run), output)
                finally:
                    shutil.rmtree(run.work / _SOURCE_COPY, ignore_errors=True)
                return run.world.broadcast(read_report(run.out))
    except StoppedByCaller as stop:
        error = stop.error
    raise error


def _quantize(run: Run, folder: Path, output: Output) -> None:
    stored, report = _stored_header(run), output.report(run.overwrite)
    finished = report if output.holds_model() and not run.overwrite else None
    if earlier := identity_of(finished) if finished else stored and stored.identity:
        run.recipe = identities.as_begun(run.recipe, earlier["recipe"])

    open_run(run, folder, fetched=run.work.absolute() / _SOURCE_COPY)
    _check(run, stored, is_finished=finished is not None)
    changes = identities.differences(stored.identity, run.identity) if stored else []
    if finished is not None:
        _confirm_finished(run, output, finished, has_other_work=bool(changes))
        return
    if changes and not run.overwrite:
        raise identities.refuse_other_job(run.out, "an unfinished", changes)
    if stored is None and report is not None and not run.overwrite:
        raise OutputError(f"{run.out} holds part of an earlier result. --overwrite replaces it.")

    with run.watch.explaining():
        if stored is None or changes:
            _solve(run, output, _start(run, output))
        elif not output.manifest.is_sound():  # If it is, the result needs only moving in.
            output.manifest.withdraw()
            _solve(run, output, _resume(run, stored))
    for text in output.publish(folder):
        run.progress.note(text)


def _source_folder(run: Run) -> Path | None:
    """`None` for a model in memory."""
    if run.stream_source:
        folder = folder_to_stream(run.model, run.revision)
    elif isinstance(run.model, str | os.PathLike):
        folder = model_folder(run.model, revision=run.revision)
    else:
        return None
    check_apart(folder, run.out)
    return folder


def _saved_copy(run: Run) -> Path:
    folder = run.work / _SOURCE_COPY
    shutil.rmtree(folder, ignore_errors=True)
    in_memory.save_copy(run.model, run.tokenizer, folder, run.trust_remote_code)
    return folder


def _stored_header(run: Run) -> Header | None:
    journal = Journal(run.work)
    try:
        if (header := journal.header()) is not None:
            journal.calibration()
        return header
    except OutputError as error:
        if run.overwrite:
            return None
        raise OutputError(f"{error} --overwrite starts again.") from error


def _check(run: Run, stored: Header | None, is_finished: bool) -> None:
    """Every check that needs no long work, the quickest first."""
    source, device = run.source, run.device
    memory = budget.Budget.of(budget.read_limits(run.max_memory, device), device)
    if not is_finished:
        fitting.check(Footprint(source, run.plan, Tokens.of(run.calibration), device), memory)
    if own_text.is_asked(run) and run.calibration.rows and not (is_finished or stored):
        own_text.choose_dtype(source, memory, device)
    if stored is not None and stored.scan.stamp == file_stamp(source.checkpoint):
        run.scan = stored.scan
    else:
        with run.watch.explaining():
            run.scan = scan(source, room=(memory.planned.host - budget.in_use(device).host) // 2)
    if run.scan.oversized:
        run.source, run.plan = run.open_source(oversized=run.scan.oversized)
    run.identity = identities.identify(run)
    run.watch.check()


def _confirm_finished(
    run: Run, output: Output, report: dict[str, Any], has_other_work: bool
) -> None:
    inventory, side_files = output.inventory(), run.source.side_files
    if changes := identities.differences(identity_of(report), run.identity):
        raise identities.refuse_other_job(run.out, "a finished", changes)
    if damage := inventory.damage():
        raise OutputError(f"{' '.join(damage[:3])} --overwrite makes the result again.")
    run.progress.note(f"{run.out} is already finished; there is nothing to do.")
    copied = run.vila.copied(side_files) if run.vila else set(side_files)
    for text in needless_copies(inventory, copied):
        run.progress.note(text)
    if has_other_work:
        run.progress.note(f"{output.work} holds another job's unfinished run.")
    else:
        output.clear_work()


def _start(run: Run, output: Output) -> Worker:
    if own_text.is_asked(run) and run.calibration.rows:
        run.calibration = own_text.sampled(run, tokenizer_for(run))
    if listens(run.source.config):
        run.calibration = speech.transcribed(run)
    else:
        run.calibration = drawn_rows.with_pictures(run)
    longest_row, ranks = Tokens.of(run.calibration).longest_row, run.world.size
    run.chunking = Chunking.fastest(run.device).shared(run.calibration.tokens, longest_row, ranks)
    worker = _enlist(run)
    run.watch.check()
    output.clear_work(keep=[output.work / _SOURCE_COPY])
    header = Header(
        identity=run.identity,
        scan=run.scan,
        batch_tokens=run.chunking.batch_tokens,
        solver_bytes=run.chunking.solver_bytes,
        environment=describe_environment(run),
    )
    Journal(run.work).start(header, run.calibration)
    return worker


def _resume(run: Run, stored: Header) -> Worker:
    run.identity, run.scan, run.is_resuming = stored.identity, stored.scan, True
    kept = Journal(run.work).calibration()
    if kept.media_rows and not run.calibration.media_rows:
        run.calibration = drawn_rows.resumed(run, kept)
    else:
        run.calibration = kept.with_media_of(run.calibration)
    run.chunking = Chunking(stored.batch_tokens, stored.solver_bytes)
    worker, now = _enlist(run), describe_environment(run)
    changed = [name for name, was in stored.environment.items() if now.get(name) != was]
    sizes = run.chunking.batch_tokens, run.chunking.solver_bytes
    if sizes != (stored.batch_tokens, stored.solver_bytes):
        changed.append("memory budget")
    if changed:
        run.progress.note(
            f"This run began with another {', '.join(changed)}. It goes on, but its last "
            "bits may differ from an unbroken run's."
        )
    return worker


def _enlist(run: Run) -> Worker:
    """Fit the run to every rank's memory, and see that the disk has room beside any old result."""
    if run.shared is not None:
        run.survey = run.shared / series.survey_name(run)
    run.world.broadcast(run.for_followers())
    worker, plan = Worker(run), run.plan
    needs = disk.estimate(run.source, plan, worker.footprint, run.chunking, run.world.size)
    if needs_rewriting(run):
        needs = disk.with_rewriting(needs, FORMATS[plan.format].is_float, plan.scheme.bits)
    if run.vila:
        needs = replace(needs, output=needs.output + run.vila.size)
    fetched = list((run.work / _SOURCE_COPY).glob("*.safetensors")) if run.stream_source else []
    room = sum(path.stat().st_size for path in (*Journal(run.work).long_work(), *fetched))
    disk.check_disk(run.out, needs, room)
    return worker


def _solve(run: Run, output: Output, worker: Worker) -> None:
    _announce(run, output)
    kept = worker.solve()
    report = seal_result(run, kept, predicted=worker.footprint.peak(run.chunking))
    for warning in report["warnings"]:
        run.progress.note(f"Warning: {warning}")


def _announce(run: Run, output: Output) -> None:
    source, calibration, note = run.source, run.calibration, run.progress.note
    ranks = f" in {run.world.size} ranks" if run.world.size > 1 else ""
    layers = sum(1 for _ in stored_layers(source, run.plan))
    note(
        f"Quantizing {layers} layers in the {len(source.blocks)} blocks of "
        f"{type(source.model).__name__} on {run.device}{ranks}, at effort {run.recipe.effort}."
    )
    for text in (*run.plan.notes, *run.left_behind, *calibration.notes):
        note(text)
    if calibration.rows:
        rows = counted(len(calibration.rows), "row")
        note(f"Calibration: {calibration.tokens} tokens in {rows}, from {calibration.origin}.")
    if not (run.chunking.waits_in_block and run.chunking.overlaps_io):
        note(f"Memory is tight, so this runs {run.chunking.described()}.")
    if output.holds_model():
        note(before_replacing(output.inventory()))
