"""The README's chart, which `python -m benchmarks.pages` writes."""

from benchmarks.result_files import read, table

ROW, BAR, LABEL, PANEL = 26, 150, 190, 410
ERRORS = {
    "auto-round, 256 rows": "auto-round 0.16.1, 256 rows",
    "llm-compressor, AWQ": "llm-compressor 0.15.0, AWQ",
    "AutoAWQ": "AutoAWQ",
}
TRAFFIC = {"1 client": "one", "64 clients": "chat-64"}


def panel(left, title, bars, form):
    yield f'<text x="{left}" y="24" font-weight="bold">{title}</text>'
    for index, (name, value) in enumerate(bars.items()):
        top, width = 40 + ROW * index, BAR * value / max(bars.values())
        colour = "#1f6feb" if name.startswith("saliq") else "#9aa4b2"
        yield f'<text x="{left + LABEL - 8}" y="{top + 14}" text-anchor="end">{name}</text>'
        size = f'width="{width:.0f}" height="18"'
        yield f'<rect x="{left + LABEL}" y="{top}" {size} fill="{colour}"/>'
        yield f'<text x="{left + LABEL + width + 6:.0f}" y="{top + 14}">{value:{form}}</text>'


def chart():
    scores, serving = table("error-135m"), read("serving-8b-h100")
    errors = {"saliq": table("efforts").cell("saliq", "WikiText-2")}
    errors |= {name: scores.cell(label, "WikiText-2") for name, label in ERRORS.items()}
    speeds = {
        f"{server}, {clients}": serving["traffic"][key][server.lower()]["tokens/s"]
        for clients, key in TRAFFIC.items()
        for server in ("saliq", "vLLM")
    }
    height = 52 + max(len(errors), len(speeds)) * ROW
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * PANEL}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="white"/>',
        *panel(12, "Error: KL on SmolLM2-135M (lower is better)", errors, ".3f"),
        *panel(PANEL + 12, f"Serving an 8B on an {serving['gpu']}, tokens/s", speeds, ",.0f"),
        "</svg>\n",
    ]
    return "\n".join(lines)
