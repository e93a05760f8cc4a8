"""The rows to tune on: the calibration's, and many more that the model writes."""

from pathlib import Path
from random import Random

from saliq.core.errors import ModelError, ResourceError, first_line
from saliq.hf.config import context_length
from saliq.quantization import own_text
from saliq.quantization.blocks.batching import GRADIENT_ROW_LENGTH, gradient_rows
from saliq.quantization.opening import tokenizer_for
from saliq.quantization.resume.journal import intact_record, write_record
from saliq.quantization.run import Run
from saliq.source import whole

_INSTEAD = "Only the calibration rows are tuned on; --calib and --samples give more."


def _own_rows(run: Run, folder: Path) -> list[list[int]]:
    """Each batch is stored as soon as it is written."""
    rows: list[list[int]] = []

    def path() -> Path:
        return folder / f"text-{len(rows):07d}.json"

    def keep(written: list[list[int]]) -> None:
        write_record(path(), {"rows": written, "digests": {}}, indent=None)
        rows.extend(written)

    while record := intact_record(path()):
        rows += record["rows"]
    count = run.plan.effort.own_rows_per_sample * run.recipe.samples
    if len(rows) >= count:
        return rows
    if not whole.can_write(run.source) or (tokenizer := tokenizer_for(run)) is None:
        run.progress.note(f"This model cannot write text. {_INSTEAD}")
        return rows
    context = context_length(run.source.config) or GRADIENT_ROW_LENGTH
    length = min(run.recipe.seq_len, context, GRADIENT_ROW_LENGTH)
    try:
        numbers = range(len(rows), count)
        own_text.write(run, tokenizer, numbers, length, keep, "Writing text", _INSTEAD)
    except ResourceError as error:
        run.progress.note(str(error))
    except ModelError as error:
        cause = first_line(error.__cause__ or error)
        run.progress.note(f"This model fails to write text ({cause}). {_INSTEAD}")
    return rows


def tuning_rows(run: Run, folder: Path) -> list[list[int]]:
    """In the order of their use. The leader writes them."""
    own = run.world.broadcast(_own_rows(run, folder) if run.world.is_leader else [])
    rows = [*map(list, gradient_rows(run, len(run.calibration.rows))), *own]
    Random(f"tuning {run.recipe.seed}").shuffle(rows)
    return rows
