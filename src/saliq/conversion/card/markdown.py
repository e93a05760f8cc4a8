"""Markdown in which no value can become markup."""

import re
from collections.abc import Iterable, Sequence

from saliq.core.text import printable

# What saliq wrote of a card stands between these lines. The rest is its source's.
BEGIN, END = "<!-- saliq: begin -->", "<!-- saliq: end -->"
OWN_PART = re.compile(rf"^{BEGIN}$.*?^{END}$", re.DOTALL | re.MULTILINE)
# In the lines that load a model, until `saliq push` knows its name.
PLACEHOLDER = "path/to/this/model"


def _one_line(value: object) -> str:
    return printable(" ".join(str(value).split()))


def text(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&#~$!]", r"\\\g<0>", _one_line(value))


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def code(value: object) -> str:
    content = _one_line(value)
    fence, space = _fence(content, 1), " " * ("`" in content)
    return f"{fence}{space}{content}{space}{fence}"


def block(language: str, content: str) -> str:
    fence = _fence(content, 3)
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Cells are Markdown already. A bar ends a cell even within code."""
    lines = [heads, ["---"] * len(heads), *rows]
    escaped = ([re.sub(r"(?<!\\)\|", r"\\|", cell) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)
