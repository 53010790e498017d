"""What must hold of a call that draws random numbers, whichever numbers it draws.

The compiled code's results are finite where eager's are, vary where they vary, have the same
distribution, and have gradients that belong to the masks of their own forward pass.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from compile_magic.accuracy.call import CheckedCall
from compile_magic.accuracy.distance import distance, flat
from compile_magic.accuracy.effects import GRADIENT, Effects, dense
from compile_magic.accuracy.nearby_weights import is_movable
from compile_magic.accuracy.structure import Pair
from compile_magic.measure.checked import Judgement, Kind, Value
from compile_magic.runtime.devices import as_float64
from compile_magic.runtime.ranks import Ranks

Redo = Callable[..., Effects]
"""Makes the call again; takes the keywords of ``CheckedCall.again``."""

_DRAWS = (3, 8, 24)
_SUSPECT_T, _SURE_T = 4.0, 8.0
_LEAST_SHIFT = 0.03
_SIDE = 512
_MANY = 2**16
_MASK_ERROR = 0.03
_ALONG = 1
"""The index of the trait that says how much of eager's mean a draw holds."""


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators. Use it in ``CheckedCall.again``, which puts them back."""
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed)
    yield


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix of bounded size that keeps neighbours together, in rows and in columns."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    rows = values.reshape(-1, values.shape[-1] if values.dim() else 1)
    rows = rows[: max(_SIDE, _SIDE**2 // rows.shape[1]), : max(_SIDE, _SIDE**2 // len(rows))]
    return as_float64(rows).clone()


def _traits(draw: torch.Tensor, centre: torch.Tensor) -> list[float]:
    """Figures of one draw, each on a scale of about 1. ``centre`` is a mean of eager draws."""
    draw, centre = (
        side.nan_to_num(0.0, 0.0, 0.0).clamp(-1e30, 1e30) for side in (draw, centre.to(draw.device))
    )
    size = centre.square().mean().sqrt().clamp(min=1e-300)
    noise = draw - centre
    power = noise.square().mean().clamp(min=1e-300)
    figures = [
        draw.mean() / size,
        (draw * centre).mean() / size**2,
        (power.sqrt() / size).clamp(max=1e6),
        (draw == 0).double().mean(),
        (noise[1:] * noise[:-1]).mean() / power,  # a mask that rows or columns share
        (noise[:, 1:] * noise[:, :-1]).mean() / power,
    ]
    return torch.stack(figures).nan_to_num(0.0, 0.0, 0.0).tolist()


def _shift(own: Sequence[float], eagers: Sequence[float]) -> float:
    """Welch's t, or 0 for a difference so small that rounding might make it."""
    gap = abs(statistics.fmean(own) - statistics.fmean(eagers))
    error = math.sqrt((statistics.variance(own) + statistics.variance(eagers)) / len(own))
    return gap / max(error, 1e-12) if gap > _LEAST_SHIFT else 0.0


def _swings_more(own: Sequence[float], eagers: Sequence[float]) -> bool:
    """Whether draws vary more than eager's, rare events aside, as when rows share one mask."""
    own_gaps, eagers_gaps = (
        sorted(abs(a - b) for a, b in itertools.combinations(side, 2)) for side in (own, eagers)
    )
    return statistics.median(own_gaps) > 1.5 * eagers_gaps[len(eagers_gaps) * 9 // 10] > 0


class _Sample:
    """The draws of one tensor, on both sides."""

    def __init__(self, pair: Pair, other: torch.Tensor) -> None:
        self.pair = pair
        self._centre = (_corner(pair.expected) + _corner(other.to(pair.expected.device))) / 2
        self._traits: tuple[list[list[float]], list[list[float]]] = [], []
        self._not_finite = [0, 0]

    def add(self, side: int, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.shape == self.pair.expected.shape:
            self._traits[side].append(_traits(_corner(tensor), self._centre))
            self._not_finite[side] += not tensor.isfinite().all()

    def fault(self, least_t: float) -> Judgement | None:
        own, eagers = self._traits
        if min(len(own), len(eagers)) < _DRAWS[0]:  # its shape is random too
            return None
        if self._not_finite[0] > len(own) / 2 and not self._not_finite[1]:
            return Judgement.NAN_DIFFERS
        own_kinds, eagers_kinds = (len(set(map(tuple, side))) for side in (own, eagers))
        if own_kinds == 1 and eagers_kinds > len(eagers) / 2:
            return Judgement.NEVER_VARIES
        shifts = map(_shift, zip(*own, strict=True), zip(*eagers, strict=True))
        along = [[traits[_ALONG] for traits in side] for side in (own, eagers)]
        swings = self.pair.kind is Kind.OUTPUT and _swings_more(*along)
        return Judgement.OTHER_DISTRIBUTION if swings or max(shifts) > least_t else None


def _some(pairs: Sequence[Pair]) -> list[Pair]:
    """The first, the last and the largest pair of each kind."""
    chosen: dict[str, Pair] = {}
    for kind in Kind:
        if own := [pair for pair in pairs if pair.kind is kind]:
            largest = max(own, key=lambda pair: pair.expected.numel())
            chosen |= {pair.name: pair for pair in (own[0], own[-1], largest)}
    return list(chosen.values())


def faults_of_distribution(
    pairs: Sequence[Pair], other: Effects, compiled: Redo, eager: Redo, ranks: Ranks
) -> Iterator[Value]:
    """Find tensors whose distribution is not eager's. ``other`` is eager with another seed.

    More is drawn only while something looks wrong.
    """
    for pair in pairs:
        is_finite = all(t.isfinite().all() for t in (pair.expected, other.values[pair.name]))
        if pair.kind is not Kind.GRADIENT and is_finite and not pair.actual.isfinite().any():
            yield pair.judged(Judgement.NAN_DIFFERS, pair.actual.numel())
            return
    samples = [_Sample(pair, other.values[pair.name]) for pair in _some(pairs)]
    has_few_numbers = ranks.any(sum(pair.expected.numel() for pair in pairs) < _MANY)
    for start, end in itertools.pairwise((0, *_DRAWS[has_few_numbers:])):
        for seed, (side, redo) in itertools.product(
            range(start, end), enumerate((compiled, eager))
        ):
            effects = redo(within=seeded(100 + 2 * seed + side))
            for sample in samples:
                sample.add(side, effects.values.get(sample.pair.name))
        if not ranks.any(any(sample.fault(_SUSPECT_T) for sample in samples)):
            return
    for sample in samples:
        if result := sample.fault(_SURE_T):
            places = [sample.pair.actual.numel()] if result is Judgement.NAN_DIFFERS else []
            yield sample.pair.judged(result, *places)


def _objective(call: CheckedCall, effects: Effects) -> torch.Tensor:
    """The sum whose gradient the backward pass works out, and the sum of its terms' squares."""
    terms = [
        as_float64(flat(value)) * as_float64(flat(dense(call.incoming[name])), value.device)
        for name, value in effects.values.items()
        if name in call.incoming and getattr(value, "shape", None) == call.incoming[name].shape
    ]
    return torch.stack([torch.stack([t.sum(), t @ t]).cpu() for t in terms]).sum(0)


def _slope_error(call: CheckedCall, redo: Redo, eager: Redo, seed: int, eps: float) -> float:
    """How far the gradient is from the slope that two more forward passes show, with one seed."""
    here = redo(within=seeded(seed))
    moves = [
        (tensor, gradient)
        for tensor in call.copied
        if is_movable(tensor)
        and isinstance(gradient := here.values.get(call.name_of(tensor) + GRADIENT), torch.Tensor)
    ]
    power = sum(distance(gradient, gradient).size ** 2 * gradient.numel() for _, gradient in moves)
    reach = max(8 * eps, 1e-2) * math.sqrt(_objective(call, here)[1])
    rate = reach / power if 0 < power < math.inf else 0.0
    rise = expected = 0.0
    for sign in (1, -1):

        def move(sign: int = sign) -> None:
            nonlocal expected
            for tensor, gradient in moves:
                before, along = tensor.data.clone(), gradient.to(tensor.device)
                tensor.data.add_(along, alpha=sign * rate)
                expected += sign * float(((tensor.data - before).float() * along.float()).sum())

        with call.moved(move, eager) as is_safe:
            if not is_safe:
                return 0.0
            rise += sign * float(_objective(call, redo(within=seeded(seed), backward=False))[0])
    return abs(rise / expected - 1) if expected else 0.0


def _follows_later_seed(redo: Redo, first: Effects, name: str) -> bool:
    """Whether a gradient changes with the seed that is set between forward and backward."""
    reseeded = redo(before_backward=lambda: torch.manual_seed(7)).values.get(name)
    if (
        not isinstance(reseeded, torch.Tensor)
        or (apart := distance(reseeded, first.values[name])).rms == 0
    ):
        return False
    again = distance(redo().values[name], first.values[name])
    return apart.rms > max(10 * again.rms, _MASK_ERROR * apart.size)


def faults_of_masks(
    call: CheckedCall,
    pairs: Sequence[Pair],
    sides: Sequence[tuple[Redo, Effects]],
    eps: float,
    ranks: Ranks,
) -> Iterator[Value]:
    """Find a gradient that does not belong to the random masks of its own forward pass.

    ``sides`` are the compiled code and eager, each with its first run.
    """
    gradients = [pair for pair in pairs if pair.kind is Kind.GRADIENT]
    if not ranks.first(bool(gradients)):
        return
    (compiled, actual), (eager, expected) = sides
    first = gradients[0]
    if ranks.any(_follows_later_seed(compiled, actual, first.name)):
        if not ranks.any(_follows_later_seed(eager, expected, first.name)):
            yield first.judged(Judgement.OTHER_MASK)
            return
    own, eagers = [], []
    for seed in range(3):
        own.append(_slope_error(call, compiled, eager, seed, eps))
        if not ranks.any(own[-1] > _MASK_ERROR):
            return
        eagers.append(_slope_error(call, eager, eager, seed, eps))
        if not ranks.any(min(own) > _MASK_ERROR + 4 * max(eagers)):
            return
    yield first.judged(Judgement.OTHER_MASK)
