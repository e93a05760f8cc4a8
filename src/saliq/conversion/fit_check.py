"""Whether a format can hold a checkpoint's steps and zero points, and at what cost."""

from dataclasses import replace

import torch
from torch import Tensor

from saliq.conversion.packed import PackedCheckpoint
from saliq.core.errors import SettingsError
from saliq.formats import mlx
from saliq.formats.format import Format, Rounding
from saliq.formats.registry import MLX
from saliq.formats.vllm_names import experts_of, is_embeddings
from saliq.schemes.affine import Affine
from saliq.schemes.base import Scheme


def _largest_ratio(errors: Tensor, steps: Tensor) -> float:
    return float(torch.where(steps == 0, 0, errors / steps).abs().max())


def _errors(
    layer: str, steps: Tensor, zeros: Tensor, format: Format, scheme: Scheme
) -> tuple[float, float]:
    """How far a weight moves by the rounding of its step, and by that of its offset."""
    stored = format.stored_steps(steps)
    exact, kept = steps.float(), stored.float()
    offsets = kept * zeros
    if format.has_offsets(scheme):
        offsets = offsets.to(stored.dtype).float()
    if not offsets.isfinite().all():
        raise SettingsError(
            f"The steps of {layer} are too large for {stored.dtype}, which {format.name} needs. "
            "compressed-tensors and dense can hold them."
        )
    step_error = scheme.max_code * _largest_ratio(kept - exact, exact)
    return step_error, _largest_ratio(offsets - kept * zeros, kept)


def _as_affine(packed: PackedCheckpoint) -> tuple[dict[str, Scheme], Rounding]:
    config, rounding, schemes = packed.location.config, Rounding(), dict(packed.schemes)
    mlx.check_model_type(config.get("model_type"))
    dtype = mlx.dtype_for(config)
    for layer, scheme in packed.schemes.items():
        steps, zeros = packed.read_grid(layer)
        if not scheme.is_plain or scheme.is_reordered:
            continue
        schemes[layer] = Affine(scheme.bits, scheme.group_size, dtype=dtype)
        exact, kept = steps.float(), steps.to(dtype).float()
        if not (minima := (kept * zeros).to(dtype).float()).isfinite().all():
            raise SettingsError(f"The steps of {layer} are too large for {dtype}, which mlx needs.")
        step_error = scheme.max_code * _largest_ratio(kept - exact, exact)
        offset_error = _largest_ratio(minima - kept * zeros, kept)
        rounding.step_error = max(rounding.step_error, step_error)
        rounding.offset_error = max(rounding.offset_error, offset_error)
    return schemes, rounding


def check_fit(packed: PackedCheckpoint, format: Format) -> tuple[dict[str, Scheme], Rounding]:
    """Returns the schemes in which the layers are to be stored, and what that rounds.

    Layers of a kind are symmetric if all their zero points are the middle code, whatever was
    declared.
    """
    if packed.has_fp8_cache and not (format.has_cache_scales or format.is_float):
        raise SettingsError(
            f"The format {format.name} has no place for the scales of an FP8 cache. "
            "compressed-tensors has, and dense drops them."
        )
    if format is MLX:
        return _as_affine(packed)
    rounding, kinds, with_zeros = Rounding(), {}, set()
    for layer, declared in packed.schemes.items():
        steps, zeros = packed.read_grid(layer)
        if not declared.is_plain:  # The one format that holds it does so exactly.
            continue
        scheme = replace(declared, symmetric=bool((zeros == declared.middle_code).all()))
        is_apart = format.sets_experts_apart and bool(experts_of(layer))
        kinds[layer] = scheme.bits, is_apart, is_embeddings(layer)
        if not scheme.symmetric:
            with_zeros.add(kinds[layer])
        step_error, offset_error = _errors(layer, steps, zeros, format, scheme)
        rounding.step_error = max(rounding.step_error, step_error)
        rounding.offset_error = max(rounding.offset_error, offset_error)
        rounding.zeros_of_0 += int((zeros == 0).sum())
    schemes = {
        layer: replace(scheme, symmetric=kinds[layer] not in with_zeros)
        if scheme.is_plain
        else scheme
        for layer, scheme in packed.schemes.items()
    }
    return format.stored_schemes(packed.layers, schemes), rounding
