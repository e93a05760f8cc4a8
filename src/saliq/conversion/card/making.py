"""How a model was quantized, as far as a card tells it. Conversions hand it on in their records."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from saliq.checkpoint.side_files.local_paths import HUB_NAME
from saliq.conversion.card import sections
from saliq.core.errors import SaliqError
from saliq.core.files import read_json
from saliq.core.names import RECORD_FILE, REPORT_FILE

RECORD_KEY = "quantization"


def of_report(report: Mapping[str, Any]) -> dict[str, Any]:
    source, calibration = report["source"], report["calibration"]
    return {
        "saliq": report["versions"]["saliq"],
        "repository": source.get("repository"),
        "commit": source.get("commit"),
        "has_adapter": "adapter" in report["fingerprints"]["model"],
        "recipe": report["recipe"],
        "calibration": {
            "tokens": calibration["tokens"],
            # The first release, which stored no digests, put a private file's name here.
            "origin": calibration["origin"] if "digests" in report else None,
        },
        "held_out": report["held_out"],
    }


def of_folder(folder: Path) -> dict[str, Any] | None:
    """`None` for another tool's checkpoint. A damaged report is no reason not to convert one."""
    try:
        if (folder / REPORT_FILE).is_file():
            making = of_report(read_json(folder / REPORT_FILE))
        else:
            making = read_json(folder / RECORD_FILE)[RECORD_KEY]
        list(sections.quality(making["held_out"]))
        list(sections.settings(making["recipe"], making["calibration"]))
        return making if HUB_NAME.fullmatch(making.get("repository") or "none") else None
    except (SaliqError, LookupError, TypeError, ValueError, AttributeError):
        return None
