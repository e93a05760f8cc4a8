"""The JSON report that stands beside a result, and its record of each block."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from saliq.conversion.inventory import describe_files
from saliq.conversion.writer import Writer
from saliq.core.divergence import Comparison
from saliq.core.errors import OutputError
from saliq.core.files import read_versioned
from saliq.core.names import REPORT_FILE
from saliq.core.products import operand_dtype
from saliq.core.version import __version__
from saliq.hf.skeleton import Block
from saliq.quantization.blocks.solving import BlockResult
from saliq.quantization.memory.budget import Memory, peak_so_far
from saliq.quantization.plan.layers import Head, Plan
from saliq.quantization.run import Run
from saliq.quantization.scan import FLOAT16_MAX
from saliq.schemes.base import Scheme
from saliq.schemes.named import name_of
from saliq.solver.loops import loops_for

SCHEMA_VERSION = 1
_SECTIONS = {"recipe": dict, "fingerprints": dict, "files": dict, "layers": list, "size": dict}


def read_report(folder: Path) -> dict[str, Any]:
    return read_report_file(folder / REPORT_FILE)


def read_report_file(path: Path) -> dict[str, Any]:
    report = read_versioned(path, SCHEMA_VERSION)
    for name, kind in _SECTIONS.items():
        if not isinstance(report.get(name), kind):
            raise OutputError(f"{path} is damaged: it has no `{name}`.")
    return report


def describe_environment(run: Run) -> dict[str, Any]:
    """All that can change a result's last bits without making it another job."""
    device = run.device
    on_gpu = device.type == "cuda"
    return {
        "saliq": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "device": torch.cuda.get_device_name(device) if on_gpu else "cpu",
        "ranks": run.world.size,
        "threads": None if on_gpu else torch.get_num_threads(),
        "products": str(operand_dtype(device)).removeprefix("torch."),
        "loops": loops_for(device).NAME,
    }


def _score(comparison: Comparison) -> dict[str, Any]:
    return {"kl": comparison.kl, "top1": comparison.top1, "tokens": comparison.tokens}


def _held_out(scores: Mapping[str, Comparison]) -> dict[str, Any]:
    whole = sum(scores.values(), Comparison())
    if not whole.tokens:  # A model with no head makes no predictions to compare.
        errors = {kind: comparison.hidden_error for kind, comparison in scores.items()}
        hidden = {"error": whole.hidden_error, "by_kind": errors} if errors else None
        return {"kl": None, "top1": None, "tokens": 0, "by_kind": {}, "hidden_states": hidden}
    by_kind = {kind: _score(comparison) for kind, comparison in scores.items()}
    return _score(whole) | {"by_kind": by_kind}


def _warnings(records: Sequence[Mapping[str, Any]], oversized: Sequence[str]) -> list[str]:
    advice = "so serving in float16 will overflow. Use bfloat16 or float32."
    warnings = []
    if (peak := max(record["peak_activation"] for record in records)) > FLOAT16_MAX:
        warnings.append(f"Activations reach {peak:.3g}, {advice}")
    if oversized:
        warnings.append(f"{oversized[0]} holds values past {FLOAT16_MAX:.0f}, {advice}")
    return warnings


def make_report(
    run: Run,
    writer: Writer,
    vision: Mapping[str, Any] | None,
    predicted: Memory,
    files: Mapping[str, Path],
) -> dict[str, Any]:
    """The peak of memory is that of the whole process since it began."""
    calibration, records, environment = run.calibration, run.records, describe_environment(run)
    libraries = ("saliq", "python", "torch", "transformers")
    return {
        "schema_version": SCHEMA_VERSION,
        "source": run.source.describe(),
        "recipe": run.identity["recipe"],
        "versions": {name: environment[name] for name in libraries},
        "hardware": {name: value for name, value in environment.items() if name not in libraries},
        "calibration": {
            "origin": calibration.origin,
            "rows": len(calibration.rows),
            "tokens": calibration.tokens,
            "fingerprint": calibration.fingerprint,
        },
        "held_out": _held_out(run.scores),
        "trial": run.trial,
        "size": writer.size(),
        "engines": writer.verdicts(),
        "vision": vision,
        "warnings": [*_warnings(records, run.scan.oversized), *writer.losses],
        "float_layers": dict(run.plan.floats),
        "layers": [layer for record in records for layer in record["layers"]],
        "block_seconds": [round(record["seconds"], 3) for record in records],
        "memory": {"predicted": asdict(predicted), "peak": asdict(peak_so_far(run.device))},
        "fingerprints": {name: run.identity[name] for name in ("model", "calibration")},
        **describe_files(files),
    }


def identity_of(report: Mapping[str, Any]) -> dict[str, Any]:
    return {"recipe": report["recipe"], **report["fingerprints"]}


def _peak_over_median(input_rms: Tensor) -> float:
    live = input_rms[input_rms > 0]
    return float(f"{live.max() / live.median():.4g}")


def _outliers(input_rms: Tensor, scale: Tensor) -> dict[str, Any] | None:
    """How far the loudest input channel stands out, before and after it is divided by `scale`."""
    input_rms = input_rms.cpu()
    scale = scale.reshape(-1, len(input_rms))[0].cpu()  # Experts share it.
    if not (input_rms.isfinite().all() and input_rms.any()):
        return None
    return {
        "channel": int(input_rms.argmax()),
        "before": _peak_over_median(input_rms),
        "after": _peak_over_median(input_rms / scale),
    }


def _layer_record(
    name: str, shape: tuple[int, int], scheme: Scheme, energies: Tensor
) -> dict[str, Any]:
    signal, error, plain_error = energies.tolist()
    return {
        "name": name,
        "shape": list(shape),
        "bits": scheme.bits,
        "scaled_through": None,
        "error": error / signal if signal else 0.0,
        "rtn_error": plain_error / signal if signal else 0.0,
    } | ({} if scheme.is_plain else {"scheme": name_of(scheme)})


def outer_record(
    plan: Plan, energies: Mapping[Head, Tensor], shard: Mapping[str, Tensor], seconds: float
) -> dict[str, Any]:
    """Of layers outside the blocks, as if they were one more."""
    layers = [
        _layer_record(n.name, n.shape, plan.scheme_of(n.name), e) for n, e in energies.items()
    ]
    sizes = {key: tensor.nbytes for key, tensor in shard.items()}
    return {"layers": layers, "tensors": sizes, "peak_activation": 0.0, "seconds": seconds}


def block_record(
    plan: Plan, block: Block, result: BlockResult, shard: Mapping[str, Tensor], peak: float
) -> dict[str, Any]:
    layers = []
    for name, energies in result.energies.items():
        path = block.path(name)
        layers.append(_layer_record(path, plan.packed[path], plan.scheme_of(path), energies))
        if producer := result.scaled_through.get(name):
            layers[-1]["scaled_through"] = block.path(producer)
        if name in result.input_rms:
            layers[-1]["outliers"] = _outliers(result.input_rms[name], result.layers[name].scale)
        if name in result.expert_tokens:
            layers[-1]["expert_tokens"] = result.expert_tokens[name]
    sizes = {key: tensor.nbytes for key, tensor in shard.items()}
    return {"layers": layers, "tensors": sizes, "peak_activation": peak}
