"""Quantize language models to 4 bits with AWQ, one block at a time, and run them."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

from saliq.core.errors import (
    CalibrationError,
    ModelError,
    OutputError,
    ResourceError,
    SaliqError,
    SettingsError,
    TeamError,
)
from saliq.core.version import __version__

if TYPE_CHECKING:
    from saliq.conversion import convert
    from saliq.evaluation import evaluate
    from saliq.publishing import push
    from saliq.quantization.api import quantize
    from saliq.reporting import report
    from saliq.runtime import load

__all__ = [
    "CalibrationError",
    "ModelError",
    "OutputError",
    "ResourceError",
    "SaliqError",
    "SettingsError",
    "TeamError",
    "__version__",
    "convert",
    "evaluate",
    "load",
    "push",
    "quantize",
    "report",
]

# These bring in PyTorch, which takes seconds, so they are imported at first use.
_HOMES = {
    "convert": "saliq.conversion",
    "evaluate": "saliq.evaluation",
    "load": "saliq.runtime",
    "push": "saliq.publishing",
    "quantize": "saliq.quantization.api",
    "report": "saliq.reporting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'saliq' has no attribute {name!r}")
    # The import makes many objects that stay, and the collector would search them many times.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return getattr(importlib.import_module(_HOMES[name]), name)
    finally:
        if not gc.get_freeze_count():  # This makes them old without a search.
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()


def __dir__() -> list[str]:
    return __all__
