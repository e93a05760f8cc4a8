"""The files in results/, each read as a table that says where it comes from.

Most hold `hardware`, `columns` and `rows`, and may name a `command`. Those that a benchmark wrote
itself keep its form, and are known by the start of their names. All have either the `commit` that
was measured or, if that is not known, the one that they were first `recorded_in`.
"""

import json
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

RESULTS = Path(__file__).parent / "results"
KERNELS = {
    "saliq": "saliq",
    "humming": "Humming {humming-kernels}",
    "machete": "Machete, in vLLM {vllm}",
    "marlin": "Marlin, in vLLM {vllm}",
    "cublas": "cuBLAS float16",
    "saliq-ampere": "saliq with Ampere's instructions and an A100's tiles",
    "saliq-dequant": "saliq, `triton-dequant` forced",
}
SERVERS = ("saliq", "vllm")


class Table(NamedTuple):
    columns: list
    rows: list
    hardware: str
    command: str | None = None

    def cell(self, label, column):
        """In the row that has this label; failing that, in the first whose label starts so."""
        rows = [row for row in self.rows if row[0] == label]
        rows += [row for row in self.rows if row[0].startswith(label)]
        if not rows:
            raise LookupError(f"No row is labelled {label!r}.")
        return rows[0][self.columns.index(column)]


def read(name):
    """Decimals keep the digits that were written."""
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"), parse_float=Decimal)


def rounded(value):
    return round(Decimal(value), 1) if value < 100 else round(value)


def _peers(result):
    times = {rows: each["microseconds"] for rows, each in result["rows"].items()}
    rows = []
    for key, label in KERNELS.items():
        cells = [rounded(each[key]) if key in each else None for each in times.values()]
        if any(cells):
            rows.append([label.format_map(result["versions"]), *cells])
    command = "python benchmarks/products_peers.py OUT.json"
    return Table(["Rows", *times], rows, f"One {result['gpu']}", command)


def _side_by_side(traffic, key):
    runs = [traffic[server] for server in SERVERS]
    return " / ".join(f"{run[key]:,.0f}" if key in run else "not measured" for run in runs)


def _serving(result):
    rows = []
    for each in result["traffic"].values():
        prompt = f"{each['prompt']:,}"
        if each["shared"]:
            prompt = f"{each['shared']:,} shared + {prompt}"
        figures = [_side_by_side(each, key) for key in ("tokens/s", "first ms")]
        rows.append([each["clients"], prompt, each["reply"], *figures])
    columns = ["Clients", "Prompt", "Reply", "Tokens a second", "First token, ms"]
    hardware = f"{result['model']}; one {result['gpu']}, vLLM {result['versions']['vllm']}"
    return Table(columns, rows, hardware, f"saliq serve MODEL {result['options']['saliq']}")


def _cpu_parts(result):
    times = result["median_ms_a_token"]
    row = [result["model"], *map(rounded, times.values())]
    hardware = f"One thread of an {result['processor']}, torch {result['torch']}"
    command = "python benchmarks/speed_cpu_parts.py [MODEL]"
    return Table(["Model", *times], [row], hardware, command)


def _amx(result):
    rows = []
    for dtype in "bfloat16", "float32":
        for count, times in result[f"torch.{dtype}"].items():
            other = next(name for name in times if name != "cpu-amx")
            rows.append([dtype, int(count), times.get("cpu-amx"), times[other], f"`{other}`"])
    columns = ["Activations", "Rows", "`cpu-amx`", "Without it", "Which is"]
    inputs, outputs = result["shape"]
    command = f"python benchmarks/products_amx.py --shape {inputs} {outputs}"
    return Table(columns, rows, result["hardware"], f"{command} --threads {result['threads']}")


_OWN_FORMS = {
    "products-peers-": _peers,
    "serving-": _serving,
    "cpu-parts-": _cpu_parts,
    "products-amx-": _amx,
}


def table(name):
    result = read(name)
    for start, as_table in _OWN_FORMS.items():
        if name.startswith(start):
            return as_table(result)
    return Table(result["columns"], result["rows"], result["hardware"], result.get("command"))
