"""Rewrite the figures in docs/benchmarks.md and the README, and the chart, from results/.

python -m benchmarks.pages

What lies between `<!-- results: NAME -->` and `<!-- end -->` becomes the table of
results/NAME.json. A NAME with a wildcard stands for every file that matches.
"""

import re
from pathlib import Path

from benchmarks import headlines
from benchmarks.chart import chart
from benchmarks.result_files import RESULTS, read, table

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/benchmarks.md"
_GENERATED = re.compile(r"(<!-- results: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _cell(value):
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else str(value)


def markdown(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(_cell, line))} |" for line in lines)


def _with_origin(name):
    result, figures = read(name), table(name)
    if "commit" in result:
        commit = f"measured at {result['commit']}"
    else:
        commit = f"recorded in {result['recorded_in']}"
    origin = f"{figures.hardware}; [{commit}](../benchmarks/results/{name}.json)."
    if figures.command:
        origin += f"\n`{figures.command}`"
    return f"{markdown(figures.columns, figures.rows)}\n\n{origin}"


def _section(name):
    if name == "headlines":
        return markdown(["", "saliq", "Others"], headlines.rows())
    if name == "first-command":
        return headlines.first_command()
    tables = [_with_origin(path.stem) for path in sorted(RESULTS.glob(f"{name}.json"))]
    return "\n\n".join(tables) or "Not measured."


def refreshed(page):
    return _GENERATED.sub(lambda found: f"{found[1]}\n{_section(found[2])}\n\n{found[3]}", page)


def files():
    """What each file should hold."""
    pages = {path: refreshed(path.read_text("utf-8")) for path in (PAGE, ROOT / "README.md")}
    return pages | {ROOT / "docs/images/comparison.svg": chart()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, "utf-8")
