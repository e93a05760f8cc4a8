"""What makes two runs the same job, and naming what differs."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import xxhash

from saliq.checkpoint.side_files import kinds
from saliq.core.errors import OutputError
from saliq.core.files import file_digest
from saliq.core.names import CONFIG_FILE
from saliq.formats.names import default_format
from saliq.quantization import own_text
from saliq.quantization.plan.format import settled
from saliq.quantization.run import Run
from saliq.recipe.settings import Recipe, flag

EMBEDDED = "embedded"
_FIRST_DEFAULTS = {"format": "awq", "target": "transformers"}
# A model card or a picture may change without making it another model.
_FUNCTIONAL_SUFFIXES = (".json", ".jinja", ".py", ".model", ".tiktoken", "merges.txt", "vocab.txt")


def _settings(recipe: Recipe) -> dict[str, Any]:
    return asdict(recipe) | {"skip": list(recipe.skip)}


def _of_calibration(run: Run) -> str:
    """Rows that saliq itself provides are known by name, since the journal keeps them."""
    options = run.template_options
    if own_text.is_asked(run):
        return f"{own_text.NAME} {json.dumps(dict(options or {}), sort_keys=True, default=str)}"
    return EMBEDDED if run.calib is None and not options else run.calibration.fingerprint


def identify(run: Run) -> dict[str, Any]:
    source, recipe = run.source, settled(run.recipe, run.plan)
    config = {k: v for k, v in source.stored_config.items() if k != "transformers_version"}
    model = {
        "weights": run.scan.fingerprint,
        CONFIG_FILE: xxhash.xxh3_128_hexdigest(json.dumps(config, sort_keys=True).encode()),
    }
    if source.adapter is not None:
        model["adapter"] = source.adapter.fingerprint
    for name, path in source.side_files.items():
        if name.endswith(_FUNCTIONAL_SUFFIXES):
            model[name] = file_digest(path)
    if run.vila is not None:
        model |= run.vila.fingerprints()
    return {"recipe": _settings(recipe), "model": model, "calibration": _of_calibration(run)}


def _is_missed(name: str) -> bool:
    """Whether the loss of this makes another model. The first release knew a job by every file."""
    patterns = (
        "adapter",
        CONFIG_FILE,
        f"root {CONFIG_FILE}",
        *kinds.LOADED_BY_NAME,
        *kinds.WEIGHTS,
    )
    return kinds.matches(kinds.within_part(name), patterns)


def as_begun(recipe: Recipe, earlier: Mapping[str, Any]) -> Recipe:
    """The first release chose no layout by the model, and its runs go on in the one they have."""
    begun = _FIRST_DEFAULTS | dict(earlier)
    if begun["target"] != "transformers" or recipe.target is not None:
        return recipe
    format = recipe.format or default_format(recipe.is_plain_awq)
    old = replace(recipe, format=format, symmetric=bool(recipe.symmetric))
    settings = _settings(old)
    alike = begun.keys() & settings.keys() - {"target", "group_size"}
    return old if all(settings[name] == begun[name] for name in alike) else recipe


def differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    # A setting that a release did not have was at its default; one that only it has was set.
    was, now = (_settings(Recipe()) | _FIRST_DEFAULTS | job["recipe"] for job in (stored, current))
    if {was["target"], now["target"]} == {None, "transformers"}:  # These differ only by the layout.
        was["target"] = now["target"]
    found = [
        f"{flag(name)} was {json.dumps(was[name])} and is now {json.dumps(now.get(name))}"
        for name in was
        if was[name] != now.get(name)
    ]
    # Other settings, or another tokenizer, draw other rows from the same text.
    explained = any(was[name] != now[name] for name in ("samples", "seq_len", "seed"))
    for name in sorted({*filter(_is_missed, stored["model"]), *current["model"]}):
        if stored["model"].get(name) != current["model"].get(name):
            found.append(f"the source model's {name} changed")
    if stored["calibration"] != current["calibration"] and not explained:
        found.append("the calibration data (--calib) changed")
    return found


def refuse_other_job(folder: Path, state: str, found: list[str]) -> OutputError:
    return OutputError(
        f"{folder} holds {state} run of a different job: {'; '.join(found)}. "
        "Repeat the earlier command, choose another folder, or pass --overwrite to replace it."
    )
