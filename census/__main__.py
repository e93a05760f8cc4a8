"""`python -m census [types...] [--jobs N] [--keep-passes] [--write-docs]`"""

import argparse
import multiprocessing
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from census import __doc__ as description
from census.ledger import RESULTS, Ledger
from census.subjects import Subject, all_subjects
from census.tables import PAGE, totals, with_tables
from census.verdicts import Verdict, examine


def _arguments(known: set[str], argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m census", description=description)
    add = parser.add_argument
    add("types", nargs="*", help="model types (default: all)")
    add("--jobs", type=int, default=1, help="processes to use")
    add("--keep-passes", action="store_true", help="skip the types that passed in an earlier run")
    add("--write-docs", action="store_true", help="rewrite the tables in docs/census.md")
    add("--ledger", type=Path, default=RESULTS, help="the folder that keeps the verdicts")
    arguments = parser.parse_args(argv)
    if unknown := sorted(set(arguments.types) - known):
        parser.error(f"transformers {transformers.__version__} has no such type: {unknown[0]}")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    return arguments


def _prepare_process() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _examined(subjects: Sequence[Subject], jobs: int) -> Iterator[Verdict]:
    if jobs == 1:
        _prepare_process()
        yield from map(examine, subjects)
        return
    # Forked before torch has started a thread, workers need not import it again.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with ProcessPoolExecutor(jobs, context, _prepare_process) as pool:
        yield from pool.map(examine, subjects)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if any of the chosen types failed."""
    everything = all_subjects()
    arguments = _arguments({subject.model_type for subject in everything}, argv)
    ledger = Ledger(arguments.ledger)
    chosen = [s for s in everything if s.model_type in arguments.types or not arguments.types]
    due = [s for s in chosen if not (arguments.keep_passes and ledger.has_passed(s))]
    for subject, verdict in zip(due, _examined(due, arguments.jobs), strict=True):
        ledger.record(subject, verdict)
        facts = f"[{verdict.groups}] KL ratio {verdict.kl_ratio} " if verdict.groups else ""
        print(f"{subject}: {verdict.outcome} {facts}{verdict.detail}", flush=True)

    verdicts = {subject: ledger.verdicts[subject] for subject in chosen}
    print(f"\n{totals(verdicts)}")
    if arguments.write_docs:
        if missing := set(everything) - ledger.verdicts.keys():
            sys.exit(f"The docs list every type, and {len(missing)} have no verdict yet.")
        page = with_tables(PAGE.read_text("utf-8"), ledger.verdicts, transformers.__version__)
        PAGE.write_text(page, "utf-8")
    return int(any(verdict.outcome == "FAILED" for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
