"""One page of size against KL, for several results of one model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from saliq.core.errors import OutputError
from saliq.core.files import read_versioned
from saliq.core.names import CONFIG_FILE, REPORT_FILE
from saliq.core.version import __version__
from saliq.recipe.scheme_choice import NAMES
from saliq.reporting.charts import Axis
from saliq.reporting.page import MARK_TAG, template

_MARGIN = 10  # percent of the chart's width


@dataclass(frozen=True)
class _Point:
    name: str
    report: Mapping[str, Any]
    bytes: int
    error: float

    def beats(self, other: "_Point") -> bool:
        own, others = (self.bytes, self.error), (other.bytes, other.error)
        return own != others and all(a <= b for a, b in zip(own, others, strict=True))


def _error(held_out: Mapping[str, Any]) -> float:
    """A model that predicts no tokens has the error of its hidden states."""
    if held_out["kl"] is not None:
        return float(held_out["kl"])
    return float((held_out.get("hidden_states") or {}).get("error", math.nan))


def results_in(folder: Path) -> list[Path]:
    """Those that one command with several schemes has made there."""
    if (folder / CONFIG_FILE).exists():
        return []
    return [folder / name for name in NAMES if (folder / name / REPORT_FILE).is_file()]


def render_comparison(results: Sequence[Path]) -> str:
    reports = {folder.name: read_versioned(folder / REPORT_FILE, 1) for folder in results}
    try:
        return _render(reports)
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.UndefinedError) as error:
        raise OutputError(f"A report under {results[0].parent} is damaged.") from error


def _render(reports: Mapping[str, Mapping[str, Any]]) -> str:
    points = [_Point(n, r, r["size"]["bytes"], _error(r["held_out"])) for n, r in reports.items()]
    points.sort(key=lambda point: point.bytes)
    axis, first = Axis.around([point.error for point in points]), points[0].report
    span = max(points[-1].bytes - points[0].bytes, 1)
    return template("comparison.html").render(
        mark=Markup(MARK_TAG),
        version=__version__,
        model=first["source"].get("repository") or first["source"]["architecture"],
        measure="KL" if first["held_out"]["kl"] is not None else "Output error",
        kinds=list(first["held_out"]["by_kind"]),
        points=points,
        across=lambda p: round(_MARGIN + (100 - 2 * _MARGIN) * (p.bytes - points[0].bytes) / span),
        axis=axis,
        better=lambda point: next((other.name for other in points if other.beats(point)), None),
    )
