"""Tasks of EleutherAI's lm-evaluation-harness, run by the harness itself."""

import difflib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from saliq import kernels
from saliq.core.errors import CalibrationError, SaliqError, SettingsError, first_line

_FILE_SUFFIXES = (".yaml", ".yml")


class Harness:
    """`tasks` are the harness's names or task files. They are checked before any model loads."""

    def __init__(
        self,
        tasks: Sequence[str],
        batch_size: int = 1,
        shots: int | None = None,
        limit: int | None = None,
    ) -> None:
        settings = {"batch size": (batch_size, 1), "shots": (shots, 0), "limit": (limit, 1)}
        for what, (value, least) in settings.items():
            if value is not None and value < least:
                raise SettingsError(f"The {what} must be at least {least}, not {value}.")
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            raise SettingsError(
                f"The task {tasks[0]} needs lm-eval. In saliq's clone: pip install '.[harness]'."
            ) from None
        self._tasks = list(tasks)
        self._options = {"batch_size": batch_size, "num_fewshot": shots, "limit": limit}
        names = [task for task in tasks if not task.endswith(_FILE_SUFFIXES)]
        self._manager = TaskManager(include_defaults=bool(names))  # Its index takes seconds.
        for task in tasks:
            if task not in names and not Path(task).is_file():
                raise SettingsError(f"No such task file: {task}")
            if task in names and task not in self._manager.all_tasks:
                close = difflib.get_close_matches(task, self._manager.all_tasks, n=1)
                hint = f" Did you mean {close[0]}?" if close else ""
                raise SettingsError(f"lm-eval has no task {task!r}.{hint}")

    def run(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
        """The harness's own results, in JSON's types."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM
        from lm_eval.utils import handle_non_serializable

        with self._explained(), kernels.exact():
            adapter = HFLM(model, tokenizer=tokenizer, batch_size=self._options["batch_size"])
            results = simple_evaluate(
                model=adapter,
                tasks=self._tasks,
                task_manager=self._manager,
                log_samples=False,
                **self._options,
            )
        return json.loads(json.dumps(results, default=handle_non_serializable))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (SaliqError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Tasks fetch data and run templates, which may raise anything.
            raise CalibrationError(
                f"lm-eval could not run {', '.join(self._tasks)}: "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error


def results_table(results: dict[str, Any]) -> str:
    from lm_eval.utils import make_table

    return make_table(results)
