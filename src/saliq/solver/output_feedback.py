"""Rounding outputs in turns, so that later ones make up for the errors of earlier ones.

What reads a layer cares more about some combinations of its outputs than about others. With `G`
the moments of the gradient at the outputs, an error `E` costs `tr(Eᵀ H E G)`, and `G` gives
feedback across outputs as `H` does across inputs (YAQA: Tseng et al., 2025).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from saliq.schemes.base import Scheme
from saliq.schemes.weight import QuantizedWeight
from saliq.solver import cholesky, stacks
from saliq.solver.replay import Job, Rounding, repeated

_DAMPING, _MEAN_DAMPING = 0.4, 0.02
ONE_DAMPING, COARSE_DAMPINGS, FINE_DAMPINGS = (_DAMPING,), (0.15, 0.4, 1.2), (0.1, 0.2, 0.4, 0.8)
# The held-out cost, as a share of that of independent outputs, under which a band is used.
_WORTHWHILE = 0.98
_HEAD_UNIT = 64
# A wider band is tried on so many random errors, as all its own would take its width cubed.
_WIDEST_TRIED_WHOLE, _PROBES = 512, 128


@dataclass(frozen=True)
class Bands:
    """`G` within each of some equal runs of consecutive outputs."""

    start: int
    moments: Tensor  # [bands, width, width]

    @property
    def width(self) -> int:
        return self.moments.shape[-1]

    @property
    def stop(self) -> int:
        return self.start + len(self.moments) * self.width

    def around(self, outputs: slice) -> "Bands":
        """The whole bands that hold any of `outputs`. There may be none."""
        first = max(0, (outputs.start - self.start) // self.width)
        end = max(0, -((self.start - outputs.stop) // self.width))
        return Bands(self.start + first * self.width, self.moments[first:end])


def covering(all_bands: Iterable[Bands], outputs: slice) -> tuple[slice, list[Bands]]:
    """`outputs` widened so as to cut no band, and the bands in it, counted from its start."""
    met = [part for bands in all_bands if len((part := bands.around(outputs)).moments)]
    start = min([outputs.start, *(bands.start for bands in met)])
    stop = max([outputs.stop, *(bands.stop for bands in met)])
    return slice(start, stop), [Bands(bands.start - start, bands.moments) for bands in met]


def band_width(outputs: int, widest: int) -> int:
    """One that divides `outputs`, and if possible cuts no attention head in two."""
    widths = [width for width in range(1, widest + 1) if outputs % width == 0]
    return max(widths, key=lambda width: (width == outputs or width % _HEAD_UNIT == 0, width))


def _loudest_first(moments: Tensor) -> Tensor:
    return stacks.diagonal(moments).argsort(stable=True).flip(-1)


def _coupling(moments: Tensor, order: Tensor, turns: int, dampings: Sequence[float]) -> Tensor:
    """What an output takes up of earlier turns' errors, `[dampings, bands, width, width]`."""
    diagonal = stacks.diagonal(moments).gather(-1, order)
    diagonal = (1 + _DAMPING) * diagonal + _MEAN_DAMPING * stacks.mean_or_one(diagonal)
    damped = torch.stack([_boost(damping) * diagonal for damping in dampings])

    def reordered(boost: float) -> Tensor:
        matrices = stacks.take_rows_and_columns(moments, order)
        matrices = matrices.expand(len(dampings), -1, -1, -1).contiguous()
        stacks.diagonal(matrices).copy_(damped * boost)
        return matrices.flatten(0, 1)

    lower = cholesky.block_factor(reordered, _turns(moments.shape[-1], turns))
    return lower.unflatten(0, (len(dampings), -1))


def _turns(width: int, turns: int) -> list[slice]:
    return [slice(width * turn // turns, width * (turn + 1) // turns) for turn in range(turns)]


def _boost(damping: float) -> float:
    """The factor on a diagonal under which the usual damping amounts to this one."""
    return (1 + damping) / (1 + _DAMPING)


def _probes(width: int, device: torch.device) -> Tensor:
    """`[width, count]`: independent errors, whose squares sum to 1 in each output."""
    if width <= _WIDEST_TRIED_WHOLE:
        return torch.eye(width, device=device)
    bits = torch.randint(2, (width, _PROBES), generator=torch.Generator().manual_seed(0))
    return (2 * bits - 1).to(device) / _PROBES**0.5


def _held_out_costs(
    learned: Tensor, held_out: Tensor, turns: int, dampings: Sequence[float] = ONE_DAMPING
) -> Tensor:
    """`[dampings, bands]`"""
    order = _loudest_first(learned)
    coupling = _coupling(learned, order, turns, dampings)
    probes = _probes(width := order.shape[-1], order.device)
    errors = probes.repeat(*coupling.shape[:2], 1, 1)
    for turn in _turns(width, turns):
        errors[..., turn, :] -= coupling[..., turn, : turn.start] @ errors[..., : turn.start, :]
    del coupling
    held_out = stacks.take_rows_and_columns(held_out, order)
    costs = torch.stack([(held_out @ own).mul_(own).sum((-2, -1)) for own in errors])
    if probes.shape[0] == probes.shape[1]:
        return costs
    # The same probes without feedback share most of the sampling error.
    plain = (held_out @ probes).mul_(probes).sum((-2, -1))
    return costs * stacks.diagonal(held_out).sum(-1) / plain.clamp_(min=1e-30)


def confirmed(
    linears: list[Tensor], turns: int, dampings: Sequence[float] = ONE_DAMPING
) -> list[Tensor | None]:
    """The moments of the bands in which feedback learned on one half of the tokens helps the other.

    `linears` have `[2, bands, width, width]` of one width, and are used up. The other bands keep
    only their diagonals. Each diagonal is set for the one of `dampings` that helps most.
    """
    counts, halves = [own.shape[1] for own in linears], torch.cat(linears, 1)
    linears.clear()
    sizes = stacks.mean_or_one(stacks.diagonal(halves))[..., None]
    learned, held_out = halves.div_(sizes).nan_to_num_(0, 0, 0)
    costs, choices = _held_out_costs(learned, held_out, turns, dampings).min(0)
    helps = costs < _WORTHWHILE * stacks.diagonal(held_out).sum(-1)
    moments = halves.mean(0)
    diagonal = stacks.diagonal(moments) * halves.new_tensor([*map(_boost, dampings)])[choices, None]
    stacks.diagonal(moments.mul_(helps[:, None, None])).copy_(diagonal)
    found = zip(moments.split(counts), helps.cpu().split(counts), strict=True)
    return [own if is_helped.any() else None for own, is_helped in found]


def _sets(all_bands: Sequence[Bands], most_outputs: int) -> Iterator[list[Bands]]:
    """Of whole bands, so that the result does not depend on `most_outputs`."""
    chosen: list[Bands] = []
    for bands in all_bands:
        count = max(1, most_outputs // bands.width)
        for first in range(0, len(bands.moments), count):
            part = Bands(bands.start + first * bands.width, bands.moments[first : first + count])
            if chosen and sum(b.stop - b.start for b in (*chosen, part)) > most_outputs:
                yield chosen
                chosen = []
            chosen.append(part)
    if chosen:
        yield chosen


def _joined(all_bands: Sequence[Bands]) -> Iterator[Bands]:
    """Neighbours of one width as one, which a GPU factors in the time of either."""
    run: list[Bands] = []
    for bands, following in zip(all_bands, [*all_bands[1:], None], strict=True):
        run.append(bands)
        if following is None or (following.start, following.width) != (bands.stop, bands.width):
            yield Bands(run[0].start, torch.cat([b.moments for b in run])) if run[1:] else bands
            run = []


class _Schedule:
    def __init__(self, bands: Bands, aim: Tensor, turns: int) -> None:
        order = _loudest_first(bands.moments)
        (self._coupling,) = _coupling(bands.moments, order, turns, ONE_DAMPING)
        starts = torch.arange(bands.start, bands.stop, bands.width, device=order.device)
        self._outputs = order + starts[:, None]
        self._turns = _turns(bands.width, turns)
        self._misses = aim.new_empty(*order.shape, len(aim))

    def outputs(self, turn: int) -> Tensor:
        return self._outputs[:, self._turns[turn]].flatten()

    def shifts(self, turn: int) -> Tensor:
        """`[outputs, in]`"""
        now = self._turns[turn]
        return (self._coupling[:, now, : now.start] @ self._misses[:, : now.start]).flatten(0, 1)

    def record(self, turn: int, misses: Tensor) -> None:
        place = self._misses[:, self._turns[turn]]
        place.copy_(misses.reshape(place.shape))


def _rounded_turns(
    aim: Tensor,
    scale: Tensor,
    all_bands: Sequence[Bands],
    turns: int,
    scheme: Scheme,
    rounded: Rounding,
) -> Iterator[tuple[Tensor, QuantizedWeight]]:
    """Each turn's outputs, and their rounded weight."""
    schedules = [_Schedule(bands, aim, turns) for bands in _joined(all_bands)]
    most = sum(len(bands.moments) * -(-bands.width // turns) for bands in all_bands)
    with repeated(rounded, aim, most, scheme) as rounded_again:
        for turn in range(turns):
            outputs = [schedule.outputs(turn) for schedule in schedules]
            if not len(place := torch.cat(outputs)):
                continue
            wanted = aim[:, place].mul_(scale[:, None])
            shifts = (schedule.shifts(turn) for schedule in schedules)
            part = rounded_again(wanted + torch.cat([*shifts]).T)
            misses = (wanted.T - part.dequantize()).split([len(own) for own in outputs])
            for schedule, own in zip(schedules, misses, strict=True):
                schedule.record(turn, own)
            yield place, part


def round_in_turns(
    aim: Tensor,
    scale: Tensor,
    all_bands: Sequence[Bands],
    turns: int,
    outputs_at_once: int,
    scheme: Scheme,
    rounded: Rounding,
) -> Job[QuantizedWeight]:
    """`aim` `[in, out]` times `scale`, of which `rounded` is given some outputs at a time."""
    places, parts = [], []
    edges = [0, *(edge for bands in all_bands for edge in (bands.start, bands.stop)), aim.shape[1]]
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        for at in range(start, stop, outputs_at_once):
            end = min(at + outputs_at_once, stop)
            places.append(torch.arange(at, end, device=aim.device))
            parts.append(rounded(aim[:, at:end] * scale[:, None]))
    # A turn is a fraction of a set, so a set may be larger than what is rounded at once.
    for chosen in _sets(all_bands, 2 * outputs_at_once):
        for place, part in _rounded_turns(aim, scale, chosen, turns, scheme, rounded):
            places.append(place)
            parts.append(part)
            yield
    natural = torch.cat(places).argsort()
    return QuantizedWeight.joined(parts).mapped(lambda tensor: tensor.mT[:, natural].mT)
