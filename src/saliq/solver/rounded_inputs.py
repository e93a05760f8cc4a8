"""Inputs as an engine rounds them: after they are divided by the channel scale."""

import torch
from torch import Tensor

from saliq.core.world import World
from saliq.schemes.base import Scheme
from saliq.schemes.inputs import InputScheme
from saliq.solver.loops import loops_for, reference

# Room for louder text than the calibration's: above its peak, and above its typical input.
_OVER_PEAK, _OVER_TYPICAL = 1.25, 1024.0


def rounded_under(
    scheme: InputScheme, scale: Tensor, inputs: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Multiplied by `scale` again, so that they stand for the `inputs` as they were."""
    is_fusable = inputs.is_cuda and scale.ndim == 1 and inputs.numel()
    if is_fusable and loops_for(inputs.device) is not reference:
        from saliq.solver.loops import gpu_inputs

        return gpu_inputs.rounded_under(scheme, scale, inputs, dtype)
    return scheme.rounded(inputs / scale).mul_(scale).to(dtype)


def costs(sample: Tensor, norms: Tensor, candidates: Tensor, scheme: Scheme) -> Tensor:
    """The output error that rounding a `sample` `[tokens, in]` adds, under each of `candidates`.

    `norms` are the squared sizes of each input's weights. Errors are taken to be independent.
    """
    assert scheme.inputs is not None
    # A GPU waits for launches. So many at once take no more room than a Hessian does.
    at_once = max(1, sample.shape[-1] // (2 * sample.shape[-2])) if sample.is_cuda else 1
    found = []
    for scales in candidates[..., None, :].split(at_once):
        misses = rounded_under(scheme.inputs, scales, sample).sub_(sample)
        found.append((misses.square_().mean(-2) * norms).sum(-1))
    return torch.cat(found)


def _peaks_and_means(inputs: Tensor) -> tuple[Tensor, Tensor]:
    if inputs.is_cuda:  # A CPU takes norms down a column slowly.
        return inputs.norm(torch.inf, dim=0), inputs.norm(1, dim=0) / len(inputs)
    sizes = inputs.abs()
    return sizes.amax(0), sizes.mean(0)


class InputRounder:
    """Rounds calibration inputs, and learns from them the range that the layer needs."""

    def __init__(self, scheme: InputScheme, scale: Tensor | None = None) -> None:
        self._scheme, self._scale = scheme, scale
        self._reach: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.under(self._scale, inputs)

    def under(self, scale: Tensor | None, inputs: Tensor) -> Tensor:
        """`inputs` are `[tokens, in]`."""
        if scale is None:
            scale = inputs.new_ones(inputs.shape[-1], dtype=torch.float32)
        if self._scheme.has_global_scale and len(inputs):
            peaks, means = _peaks_and_means(inputs)
            peak, typical = (peaks / scale).max(), (means / scale).mean()
            reach = torch.maximum(_OVER_PEAK * peak, _OVER_TYPICAL * typical)
            self._reach = reach if self._reach is None else reach.maximum(self._reach)
        return rounded_under(self._scheme, scale, inputs)

    def calibrated(self, world: World) -> InputScheme:
        """For the inputs that all ranks have seen."""
        own = 0.0 if self._reach is None else float(self._reach)
        return self._scheme.reaching(max(world.gather(own)))
