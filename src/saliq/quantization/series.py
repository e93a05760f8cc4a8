"""Several results from one command, each in a folder of its own.

They are made one after another. Those that need the same Fisher pass share it.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash

from saliq.checkpoint.hub.resolving import model_folder
from saliq.checkpoint.vila import find_vila
from saliq.conversion.destination import clear, foreign_names, locked, refuse_foreign
from saliq.core.names import UNFINISHED_FOLDER
from saliq.quantization.opening import open_source
from saliq.quantization.output import check_apart
from saliq.quantization.run import Run
from saliq.recipe.scheme_choice import NAMES

_SURVEYS = "surveys"


@contextlib.contextmanager
def sharing(out: Path, runs: Sequence[Run]) -> Iterator[None]:
    """Holds `out`. What they share outlives an interruption."""
    if names := foreign_names(out, UNFINISHED_FOLDER) - set(NAMES):
        raise refuse_foreign(out, names, "this command")
    work = out / UNFINISHED_FOLDER
    if names := {entry.name for entry in work.glob("*.json")}:  # a single run's, still unfinished
        raise refuse_foreign(work, names, "this command")
    for run in runs:
        _check(run)
        run.shared = work / _SURVEYS
    with locked(work, out, keep_with=_SURVEYS):
        yield
        clear(work)


def _check(run: Run) -> None:
    """What the last of them would be refused for is said before the first begins."""
    if isinstance(run.model, str | Path) and not run.stream_source:
        folder = model_folder(run.model, revision=run.revision)
        check_apart(folder, run.out.parent)
        folder = vila.llm if (vila := find_vila(folder)) else folder
        open_source(folder, run.recipe, run.trust_remote_code, run.adapter)


def survey_name(run: Run) -> str:
    """The same for runs whose Fisher passes find the same."""
    plan, recipe = run.plan, run.recipe
    deciding = (
        *(run.identity["model"], run.calibration.fingerprint, sorted(plan.packed)),
        *(recipe.effort, recipe.seed, recipe.rotate, bool(plan.mix)),
        repr(plan.measured_scheme) if plan.measures_sensitivity else None,
    )
    return xxhash.xxh3_64_hexdigest(json.dumps(deciding).encode())
