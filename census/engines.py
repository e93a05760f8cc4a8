"""What the engines made of each type's result, as tests/consumers/sweep.py recorded it."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from census.ledger import RESULTS

FILE = RESULTS / "engines.jsonl"
GROUPS = {
    "both": "Right in both engines",
    "vllm": "Right in vLLM, while transformers stops",
    "unjudged": "Judged by transformers alone, as this vLLM cannot run the float model either",
    "foretold": "vLLM stops, as saliq says that it will",
    "failed": "Failures",
    "skipped": "Skipped",
}

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def _is_sound(row: Row, engine: str) -> bool:
    """Right, or stopped by an error that the run had announced."""
    if row[engine] == "right":
        return True
    return row[engine].startswith("stops") and not row["expected"][engine]


def group_of(row: Row) -> str:
    if "skipped" in row:
        return "skipped"
    if not _is_sound(row, "transformers"):
        return "failed"
    if row["vllm"] == "right":
        return "both" if row["transformers"] == "right" else "vllm"
    if row["vllm_in_float"] != "right":
        return "unjudged"
    return "foretold" if _is_sound(row, "vllm") else "failed"


def grouped(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {name: [] for name in GROUPS}
    for row in rows:
        groups[group_of(row)].append(row)
    return groups
