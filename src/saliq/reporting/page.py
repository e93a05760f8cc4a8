"""Filling the template, which escapes everything that it is given."""

import functools
import statistics
from collections import defaultdict
from typing import Any

import jinja2
from markupsafe import Markup

from saliq.core.files import format_bytes
from saliq.core.text import printable
from saliq.core.version import __version__
from saliq.reporting import blocks, charts, verdict
from saliq.reporting.account import Account, Layer
from saliq.reporting.coverage import CLASSES, FEW_TOKENS, coverage_of

# A page that opens with this may be replaced. The number is the page's own version.
MARK = '<meta name="generator" content="saliq report '
MARK_TAG = f'{MARK}1">'
_LONGEST_TEXT = 600
_LISTED = 5
_DEEPEST_SETTING = 3


def _shown(value: Any) -> Any:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    if len(value) > _LONGEST_TEXT:
        return printable(value[:_LONGEST_TEXT]) + "…"
    return printable(value)


def _figure(value: float, digits: int = 2) -> str:
    """So many significant digits, without an exponent where that is short."""
    rounded = float(f"{value:.{digits}g}")
    if 10 ** (digits - 1) <= rounded < 1e9 or not rounded:
        return f"{rounded:,.0f}"
    return f"{rounded:#.{digits}g}"


def _percent(share: float, digits: int = 2) -> str:
    return f"{_figure(100 * share, digits)}%"


def _times(ratio: float, digits: int = 2) -> str:
    return f"{_figure(ratio, digits)}\N{MULTIPLICATION SIGN}"


def _amount(count: int) -> str:
    for size, word in ((10**12, "trillion"), (10**9, "billion"), (10**6, "million")):
        if count >= size:
            return f"{_figure(count / size, 3)} {word}"
    return f"{count:,}"


def _setting(value: Any, depth: int = 0) -> str:
    """Empty for what was not set."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, list | dict) and depth == _DEEPEST_SETTING:
        return "…"
    if isinstance(value, dict):
        parts = ((key, _setting(part, depth + 1)) for key, part in value.items())
        return "; ".join(f"{key.replace('_', ' ')}: {text}" for key, text in parts if text)
    if isinstance(value, list):
        return ", ".join(filter(None, (_setting(part, depth + 1) for part in value)))
    return "" if value is None else str(value)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _loudness(layer: Layer) -> charts.Pair:
    assert layer.outliers is not None
    return layer.outliers.before, layer.outliers.after


def _errors(account: Account, names: list[str]) -> dict[str, Any]:
    layers = account.layers
    ratios = [layer.ratio for layer in layers if layer.ratio is not None]
    return {
        "chart": charts.panels(
            blocks.by_part(layers),
            names,
            lambda layer: (layer.plain_error, layer.error),
            _percent,
            compare=not account.is_plain_rounding,
        ),
        "ratio": statistics.median(ratios) if ratios and not account.is_plain_rounding else None,
        "better": sum(ratio < 1 for ratio in ratios),
        "widths": sorted({layer.bits for layer in layers if blocks.block_of(layer)}),
        "compared": len(ratios),
        "largest": sorted(layers, key=lambda layer: -layer.error)[:_LISTED],
        "outside": [layer for layer in layers if blocks.block_of(layer) is None][:_LISTED],
    }


def _outliers(account: Account, names: list[str]) -> dict[str, Any] | None:
    layers = [layer for layer in account.layers if layer.outliers]
    if not layers:
        return None
    is_scaled = not account.is_plain_rounding
    before, after = map(statistics.median, zip(*map(_loudness, layers), strict=True))
    return {
        "chart": charts.panels(blocks.by_part(layers), names, _loudness, _times, compare=is_scaled),
        "is_scaled": is_scaled,
        "before": before,
        "after": after,
        "unscaled": sum(not layer.is_scaled for layer in layers),
        "inputs": len(layers),
        "blocks_without": len(names) - len(blocks.block_names(layers)),
        "largest": sorted(layers, key=_loudness, reverse=True)[:_LISTED],
    }


def _floats_by_reason(account: Account) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name, reason in account.float_layers.items():
        found[reason].append(name)
    return found


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "template"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "amount": _amount,
        "bytes": format_bytes,
        "counted": _counted,
        "figure": _figure,
        "percent": _percent,
        "setting": _setting,
        "thousands": "{:,.0f}".format,
        "times": _times,
    }
    return environment.get_template(name)


def render(account: Account) -> str:
    coverage, names = coverage_of(account), blocks.block_names(account.layers)
    return template("page.html").render(
        mark=Markup(MARK_TAG),
        version=__version__,
        account=account,
        verdict=verdict.judge(account, coverage),
        bands=verdict.BANDS,
        band_of=verdict.band_of,
        errors=_errors(account, names),
        outliers=_outliers(account, names),
        coverage=coverage,
        stacks=charts.stacks(coverage) if coverage else [],
        classes=list(CLASSES.values()),
        few_tokens=FEW_TOKENS,
        number_of=blocks.number_of,
        floats=_floats_by_reason(account),
        listed=_LISTED,
    )
