"""Quantizing one model through the public interface, and holding the result to account."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

import saliq
from census import speech
from census.references import folded, plainly_rounded, with_listed_experts
from census.specimens import random_text
from saliq.core.divergence import Comparison
from saliq.hf.auto_classes import listens
from saliq.hf.text_inputs import text_inputs

_CALIBRATION_ROWS = 32
_SCORED_ROWS = 16
_WIDE = 32
# Shares of the logits' norm. A wrong fold moves them by 1e-2 or more.
_EXACT = 1e-4
# Of the quantization error. The files round folded steps and biases to float16; the run does not.
_AS_STREAMED = 0.05


class CheckError(AssertionError):
    """The result is wrong."""


@dataclass(frozen=True)
class Result:
    report: dict[str, Any]
    reloaded: nn.Module
    kl: float
    rounding_kl: float


def logits(model: nn.Module, ids: Tensor) -> Tensor:
    """`[tokens, vocabulary]`, less any token that the model rules out."""
    return _logits_for(model, text_inputs(model.config, ids.tolist()))


@torch.no_grad()
def _logits_for(model: nn.Module, inputs: dict[str, Any]) -> Tensor:
    return _usable(model(**inputs).logits)


def _usable(values: Tensor) -> Tensor:
    flat = values.flatten(0, -2)
    return flat[:, ~(flat < -1e30).all(0)]


def _distance(expected: Tensor, actual: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise CheckError(fault)


@contextmanager
def _recorded_passes(architecture: str) -> Iterator[list[tuple[dict[str, Any], Tensor]]]:
    """The arguments and logits of every pass that a model of that class completes."""
    recorded: list[tuple[dict[str, Any], Tensor]] = []

    def record(module: nn.Module, _args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if type(module).__name__ == architecture:
            recorded.append((kwargs, _usable(output.logits)))

    with register_module_forward_hook(record, with_kwargs=True):
        yield recorded


def _check_streams(model: nn.Module, reloaded: nn.Module, passes: list[Any]) -> None:
    """A run ends by scoring held-out rows, first in the original's stream, then in its own."""
    (inputs, original), (_, quantized) = passes[-2:]
    off = _distance(_logits_for(model, inputs), original)
    _require(off < _EXACT, f"streamed logits are off an ordinary pass's by {off:.1e}")
    # The median, since a token whose experts are near a tie may go either way.
    loaded = _logits_for(reloaded, inputs)
    errors = (loaded - quantized).norm(dim=1) / (original - quantized).norm(dim=1)
    off = float(errors.median())
    _require(off < _AS_STREAMED, f"the files differ from the run by {off:.2f} of its error")


def block_of(layer: str) -> str:
    """What the names in the block that holds `layer` start with."""
    return "".join(re.split(r"([._]\d+\.)", layer, maxsplit=1)[:2])


def _check_untouched(model: nn.Module, reloaded: nn.Module, report: dict[str, Any]) -> None:
    """Embeddings, heads, towers and projectors."""
    blocks = tuple({block_of(layer["name"]) for layer in report["layers"]})
    kept = reloaded.state_dict()
    for name, tensor in model.state_dict().items():
        if not name.startswith(blocks):
            _require(name in kept and torch.equal(kept[name], tensor), f"{name} was changed")


def _check_accounted_for(model: nn.Module, report: dict[str, Any]) -> None:
    """Packing a block's attention and passing over its experts in silence would be no success."""
    packed = [layer["name"] for layer in report["layers"]]
    blocks = tuple({block_of(name) for name in packed})
    declared = tuple(f"{name}." for name in (*packed, *report["float_layers"]))
    for name, parameter in model.named_parameters():
        if name.startswith(blocks) and sum(size >= _WIDE for size in parameter.shape) > 1:
            _require(f"{name}.".startswith(declared), f"{name} is neither packed nor declared")


def _kl(original: Tensor, changed: Tensor) -> float:
    comparison = Comparison()
    comparison.add(original, changed)
    return comparison.kl


def quantize_and_check(model: nn.Module, source: Path, out: Path, **options: Any) -> Result:
    """`source` is where `model` is saved. Raises `CheckError`, or whatever saliq raises."""
    calib = random_text(_CALIBRATION_ROWS, seed=1)
    options = {"calib": calib.tolist(), "samples": len(calib), "seq_len": calib.shape[1]} | options
    if listens(model.config):
        options["calib"] = speech.recordings(source.with_name("recordings"))
        scored = speech.heard(source, _SCORED_ROWS)
    else:
        scored = text_inputs(model.config, random_text(_SCORED_ROWS, seed=2).tolist())
    # Bfloat16 operands, which some processors would take, are too coarse to show a small fault.
    in_float32 = mock.patch("saliq.core.products.has_fast_bfloat16", return_value=False)
    with in_float32, _recorded_passes(type(model).__name__) as passes:
        report = saliq.quantize(source, out, device="cpu", progress=False, **options)
    trusted = options.get("trust_remote_code", False)
    reloaded = saliq.load(out, torch.float32, "cpu", trust_remote_code=trusted)
    _check_streams(model, reloaded, passes)
    original = _logits_for(model, scored)
    model = with_listed_experts(model)
    _check_untouched(model, reloaded, report)
    _check_accounted_for(model, report)

    off = _distance(original, _logits_for(folded(model, reloaded, report, out), scored))
    _require(off < _EXACT, f"the folded scales move the logits by {off:.1e}")

    rounded = plainly_rounded(model, report)
    kl, rounding_kl = (
        _kl(original, _logits_for(changed, scored)) for changed in (reloaded, rounded)
    )
    _require(kl < rounding_kl, f"KL is {kl:.2e}, and plain rounding's {rounding_kl:.2e}")
    return Result(report, reloaded, kl, rounding_kl)
