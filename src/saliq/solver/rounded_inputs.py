"""Inputs as an engine rounds them: after they are divided by the channel scale."""

import torch
from torch import Tensor

from saliq.core.world import World
from saliq.schemes.base import Scheme
from saliq.schemes.inputs import InputScheme

# Room for louder text than the calibration's: above its peak, and above its typical input.
_OVER_PEAK, _OVER_TYPICAL = 1.25, 1024.0


def rounded_under(scheme: InputScheme, scale: Tensor, inputs: Tensor) -> Tensor:
    """Multiplied by `scale` again, so that they stand for the `inputs` as they were."""
    return scheme.rounded(inputs / scale).mul_(scale)


def costs(sample: Tensor, norms: Tensor, candidates: Tensor, scheme: Scheme) -> Tensor:
    """The output error that rounding a `sample` `[tokens, in]` adds, under each of `candidates`.

    `norms` are the squared sizes of each input's weights. Errors are taken to be independent.
    """
    assert scheme.inputs is not None
    found = []
    for scale in candidates[..., None, :]:
        misses = rounded_under(scheme.inputs, scale, sample).sub_(sample)
        found.append((misses.square_().mean(-2) * norms).sum(-1))
    return torch.stack(found)


class InputRounder:
    """Rounds calibration inputs, and learns from them the range that the layer needs."""

    def __init__(self, scheme: InputScheme, scale: Tensor | None = None) -> None:
        self._scheme, self._scale = scheme, scale
        self._reach: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        return self.under(self._scale, inputs)

    def under(self, scale: Tensor | None, inputs: Tensor) -> Tensor:
        scaled = inputs if scale is None else inputs / scale
        if self._scheme.has_global_scale and scaled.numel():
            sizes = scaled.abs()
            reach = torch.maximum(_OVER_PEAK * sizes.max(), _OVER_TYPICAL * sizes.mean())
            self._reach = reach if self._reach is None else reach.maximum(self._reach)
        rounded = self._scheme.rounded(scaled)
        return rounded if scale is None else rounded.mul_(scale)

    def calibrated(self, world: World) -> InputScheme:
        """For the inputs that all ranks have seen."""
        own = 0.0 if self._reach is None else float(self._reach)
        return self._scheme.reaching(max(world.gather(own)))
