"""What becomes of one subject."""

import re
import tempfile
import traceback
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedModel

import saliq
from census.checks import CheckError, block_of, quantize_and_check
from census.configs import tiny_config
from census.specimens import build
from census.speech import save_settings
from census.subjects import Subject
from saliq.core.errors import first_line
from saliq.hf.auto_classes import listens

Outcome = Literal["pass", "refused", "not built", "FAILED"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    detail: str = ""  # for a pass, the layers in the blocks that stay float
    groups: str = ""  # scale groups in a block; several numbers where blocks differ
    kl_ratio: float | None = None  # to plain rounding's


def _groups_per_block(report: dict[str, Any]) -> str:
    producers: dict[str, set[str | None]] = defaultdict(set)
    for layer in report["layers"]:
        producers[block_of(layer["name"])].add(layer["scaled_through"])
    return ", ".join(map(str, sorted({len(found - {None}) for found in producers.values()})))


def _floats_in_blocks(report: dict[str, Any]) -> str:
    blocks = {block_of(layer["name"]) for layer in report["layers"]}
    names = {
        re.sub(r"\.\d+\.", ".*.", name.removeprefix(block_of(name)))
        for name in report["float_layers"]
        if block_of(name) in blocks
    }
    return ", ".join(sorted(names))


def _crash(error: Exception) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(place.filename).name}:{place.lineno}"
    return f"{type(error).__name__}: {first_line(error)} ({where})"


def _judge(model: PreTrainedModel, source: Path, out: Path) -> Verdict:
    try:
        result = quantize_and_check(model, source, out)
    except CheckError as error:
        return Verdict("FAILED", str(error))
    except saliq.SaliqError as error:
        if out.exists():  # A run that ends before its long work leaves nothing behind.
            return Verdict("FAILED", f"refused too late: {error}")
        return Verdict("refused", str(error).replace(str(source), "the folder"))
    except Exception as error:
        return Verdict("FAILED", _crash(error))
    report = result.report
    ratio = round(result.kl / result.rounding_kl, 2)
    return Verdict("pass", _floats_in_blocks(report), _groups_per_block(report), ratio)


def examine(subject: Subject) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="census-") as work:
        source = Path(work, "source")
        try:
            model = build(subject.auto_class, tiny_config(subject.model_type, **subject.settings))
            model.save_pretrained(source)
            if listens(model.config):
                save_settings(model, source)
        except Exception as error:  # From transformers, which raises whatever it likes.
            return Verdict("not built", " ".join(str(error).split()).partition(". ")[0])
        return _judge(model, source, Path(work, "out"))
