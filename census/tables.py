"""The kept verdicts as Markdown. `python -m census.tables` rewrites docs/census.md from them."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import get_args

from census.engines import FILE, GROUPS, Row, grouped, read_rows
from census.ledger import RESULTS, read_verdicts
from census.subjects import Kind, Subject
from census.verdicts import Outcome, Verdict

PAGE = Path(__file__).resolve().parent.parent / "docs" / "census.md"
_LONGEST_REASON = 200
_TITLES: dict[Kind, str] = {
    "causal": "Causal language models",
    "vision": "Vision-language models",
    "encoder": "Masked language models",
    "seq2seq": "Sequence-to-sequence models",
    "speech": "Speech models",
}
_LISTED_BY = {"both": "format", "vllm": "format", "unjudged": "transformers", "skipped": "skipped"}

Verdicts = Mapping[Subject, Verdict]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = [[str(cell).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def totals(verdicts: Verdicts) -> str:
    counts = Counter((subject.kind, verdict.outcome) for subject, verdict in verdicts.items())
    outcomes = get_args(Outcome)
    rows = [[title, *(counts[kind, o] for o in outcomes)] for kind, title in _TITLES.items()]
    return _table(["", *(outcome.capitalize() for outcome in outcomes)], rows)


def _as_text(message: str) -> str:
    return textwrap.shorten(message, _LONGEST_REASON).replace("<", "&lt;").replace("*", r"\*")


def _row(subject: Subject, verdict: Verdict) -> list[str]:
    note = verdict.detail
    if verdict.outcome == "pass":
        note = note and "Float: " + ", ".join(f"`{name}`" for name in note.split(", "))
    else:
        note = _as_text(note.split("cannot be quantized: ")[-1])
    ratio = "" if verdict.kl_ratio is None else f"{verdict.kl_ratio:.2f}"
    return [f"`{subject.model_type}`", verdict.outcome, verdict.groups, ratio, note]


def _with_section(page: str, name: str, parts: Iterable[str]) -> str:
    before, marker, rest = page.partition(f"<!-- census: {name} -->")
    return "\n\n".join([before + marker, *parts, rest[rest.index("<!-- end -->") :]])


def with_tables(page: str, verdicts: Verdicts, version: str) -> str:
    parts = [f"With transformers {version}:", totals(verdicts)]
    for kind, title in _TITLES.items():
        rows = [_row(*entry) for entry in sorted(verdicts.items()) if entry[0].kind == kind]
        header = ["Type", "Verdict", "Scale groups per block", "KL ratio", "Notes"]
        parts += [f"### {title}", _table(header, rows)]
    return _with_section(page, "saliq", parts)


def _lists(rows: Sequence[Row], key: str) -> str:
    """The types, by their value for `key`."""
    lines = []
    for value in sorted({row[key] for row in rows}):
        types = ", ".join(f"`{row['type']}`" for row in rows if row[key] == value)
        line = f"- {_as_text(value)}: {types}"
        lines.append(textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False))
    return "\n".join(lines)


def _outcomes(rows: Sequence[Row]) -> str:
    cells = [
        [f"`{row['type']}`", row["format"], _as_text(row["vllm"]), _as_text(row["transformers"])]
        for row in rows
    ]
    return _table(["Type", "Format", "vLLM", "transformers"], cells)


def with_engines(page: str, rows: Sequence[Row]) -> str:
    if not rows:
        return _with_section(page, "engines", ["No verdicts are kept."])
    groups = grouped(rows)
    parts = [_table(["", "Types"], [(GROUPS[name], len(found)) for name, found in groups.items()])]
    for name, found in groups.items():
        if not found:
            continue
        parts.append(f"### {GROUPS[name]}")
        if name in ("failed", "foretold"):
            parts.append(_outcomes(found))
        else:
            parts.append(_lists(found, _LISTED_BY[name]))
    return _with_section(page, "engines", parts)


def refreshed(page: str) -> str:
    """From the kept verdicts, for the version of transformers that the page names."""
    version = re.findall(r"With transformers (\S+):", page)[0]
    page = with_tables(page, read_verdicts(RESULTS / f"{version}.jsonl"), version)
    return with_engines(page, read_rows(FILE))


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
