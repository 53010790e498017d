"""Judge a compiled tensor's numbers: against eager's, and then against what rounding explains.

Every bound is relative to the tensor's own scale: a fixed one would pass zeros in place of values
near 1e-6.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from compile_magic.accuracy.distance import Distance, distance, is_inexact, typical_size
from compile_magic.accuracy.structure import Pair
from compile_magic.measure.checked import Judgement, Kind, Value

_CLOSE = {torch.float32: 1e-4, torch.complex64: 1e-4, torch.float64: 1e-7, torch.complex128: 1e-7}
"""The relative tolerance for one element. The root mean square must be ten times as close."""
_GIVEN_ALONE = {torch.float16: 1e-3, torch.bfloat16: 4e-3}
"""The relative tolerance that goes with ``--atol`` by itself."""
_RMS_FACTOR = 3
_PEAK_FACTOR = 10
_SLOPE_FACTOR = 6
_NOISE_FACTOR = 100
_MASK_FACTOR = 1e3
_MANY, _FEWEST = 64, 8
_LARGE_SLOPE = 0.12


@dataclass(frozen=True)
class Tolerance:
    """The user's tolerances. With either, the comparison with eager is final."""

    rtol: float | None = None
    atol: float | None = None
    excused: float = 0.0
    """A relative RMS error that the user has allowed. A larger one is judged as usual."""

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def against_eager(
    pair: Pair, tolerance: Tolerance, floor: float = 0.0
) -> tuple[Value, Distance | None]:
    """Judge a tensor against eager's. ``floor`` is the least atol, if its size is not its scale."""
    actual, expected = pair.actual, pair.expected
    if not expected.numel():
        return pair.judged(Judgement.EMPTY), None
    rtol, atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
    if is_inexact(expected):
        usual = (_CLOSE | _GIVEN_ALONE if tolerance.is_given else _CLOSE).get(expected.dtype, 0.0)
        rtol = usual if tolerance.rtol is None else rtol
        if tolerance.atol is None:
            atol = max(rtol * typical_size(expected) if rtol else 0.0, floor)
    apart = distance(actual, expected, rtol, atol)
    relative = _finite(apart.rms / apart.size) if apart.size else None
    judged = functools.partial(
        pair.judged, max_abs_error=_finite(apart.peak), relative_error=relative
    )
    if places := apart.not_finite + apart.misplaced:
        return judged(Judgement.NAN_DIFFERS, places), apart
    if not apart.finite:
        return judged(Judgement.NOT_FINITE), apart
    if tolerance.is_given:
        is_close = not apart.beyond
    elif is_inexact(expected):
        is_close = not apart.beyond and apart.rms <= max(rtol / 10 * apart.size, floor)
    else:  # float64 cannot tell the largest integers apart
        is_close = torch.equal(actual, expected.to(actual.device))
    if is_close:
        return judged(Judgement.CLOSE), apart
    if is_inexact(expected) and apart.rms <= tolerance.excused * apart.size and tolerance.excused:
        return judged(Judgement.WITHIN_BOUND), apart
    return judged(Judgement.DIFFERS, apart.beyond or apart.finite, apart.finite), apart


@dataclass(frozen=True)
class Bounds:
    """How far rounding may take a tensor whose root mean square is ``size``."""

    size: float
    rms: float
    peak: float
    slope: float
    is_all_rounding: bool = False

    def hold_for(self, apart: Distance) -> bool:
        scale = 1.0 if self.is_all_rounding or not self.size else apart.size / self.size
        within = apart.rms <= self.rms * scale and apart.peak <= self.peak * scale
        return (
            within and abs(apart.slope) <= self.slope and not (apart.not_finite or apart.misplaced)
        )


class Yardstick:
    """One tensor that differs from eager's, and the honest answers that it is measured against.

    Distances are from the float64 answer, or where there is none, from eager's.
    """

    def __init__(self, pair: Pair, first: Value, exact: Any, *, is_truly_wide: bool = True) -> None:
        self.pair, self._first = pair, first
        has_exact = isinstance(exact, torch.Tensor) and exact.shape == pair.expected.shape
        self._kept = self._unmasked()
        self._centre = self._part(exact if has_exact else pair.expected)
        self._own, self._eager = self._from_centre(pair.actual), self._from_centre(pair.expected)
        self._honest = [self._eager]
        self._eps = torch.finfo(pair.expected.dtype).eps if is_inexact(pair.expected) else 0.0
        self._coarsest_eps = self._eps
        # Gradients and state are rounded to their own dtype in the float64 run too.
        comparable = has_exact and is_truly_wide and pair.kind is Kind.OUTPUT
        is_equal = not (self._eager.rms or self._eager.not_finite) and self._eager.finite >= _MANY
        self.eager_is_exact = comparable and is_equal and is_inexact(pair.expected)

    def _unmasked(self) -> torch.Tensor | None:
        """Where the tensor is not a mask's -1e9, whose rounding would excuse any error."""
        expected = self.pair.expected
        if not expected.is_floating_point() or expected.element_size() < 2:
            return None
        huge = expected.abs() > max(_MASK_FACTOR * typical_size(expected), 1e3)
        masked = huge & (self.pair.actual.to(expected.device) == expected)
        return ~masked if masked.any() else None

    def _part(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._kept is None else tensor[self._kept.to(tensor.device)]

    def _from_centre(self, tensor: torch.Tensor) -> Distance:
        return distance(self._part(tensor), self._centre)

    def add(self, honest: Any, coarsest_eps: float) -> None:
        """Add an answer that differs from eager's by rounding alone."""
        if isinstance(honest, torch.Tensor) and honest.shape == self.pair.expected.shape:
            self._honest.append(self._from_centre(honest))
            self._coarsest_eps = max(self._coarsest_eps, coarsest_eps)

    @property
    def _honest_slope(self) -> float:
        return max(abs(honest.slope) for honest in self._honest)

    def _multiple_of_eagers(self) -> float | None:
        """The change of scale from eager's, if it is large and the only difference."""
        if (self._first.relative_error or 0) < _LARGE_SLOPE or self._own.finite < _FEWEST:
            return None
        apart = distance(self._part(self.pair.actual), self._part(self.pair.expected))
        is_all_scale = abs(apart.slope) * apart.size > 0.995 * apart.rms
        return apart.slope if is_all_scale and abs(apart.slope) > 2 * self._honest_slope else None

    @property
    def bounds(self) -> Bounds:
        size, count = self._own.size, self._own.finite or 1
        close = _CLOSE.get(self.pair.expected.dtype, 0.0)
        if self.eager_is_exact:  # all but a stray last bit must be equal
            return Bounds(
                size, max(close / 10, self._eps / 10) * size, math.inf, self._eps / 10 + close / 10
            )
        noise = max(0.2 * self._eps * size, *(honest.rms for honest in self._honest))
        peak = max(self._eps * size, *(honest.peak for honest in self._honest))
        if noise > 10 * size:  # terms that cancel leave only noise, which the sum's order decides
            return Bounds(size, _NOISE_FACTOR * noise, math.inf, math.inf, True)
        few = 12 / math.sqrt(count)  # the errors of few numbers vary more from run to run
        share = noise / (size or 1)
        slope = max(
            _SLOPE_FACTOR * self._honest_slope,
            (0.75 + 2 * few) * share,
            self._coarsest_eps,
            close / 10,
        )
        # Large noise, as in a 16-bit gradient, is scattered: it hardly changes the scale.
        scattered = max(_SLOPE_FACTOR / 2 * self._honest_slope, (0.3 + few / 2) * share)
        slope = min(slope, max(scattered, _LARGE_SLOPE))
        # A few numbers, such as a loss, may each round the same way in every honest run.
        last_place = self._coarsest_eps * size * (count < _MANY)
        return Bounds(
            size=size,
            rms=max((_RMS_FACTOR + few) * noise, close / 10 * size, last_place),
            peak=max((_PEAK_FACTOR + few) * peak, close * size, last_place * math.sqrt(count)),
            slope=slope,
            is_all_rounding=noise > size / 3,
        )

    @property
    def excess(self) -> float:
        """The error as a multiple of its bound."""
        bounds = self.bounds
        return max(
            self._own.rms / (bounds.rms or math.ulp(0)),
            self._own.peak / (bounds.peak or math.ulp(0)),
        )

    def judged(self, *, overflows: bool = False) -> Value:
        """Judge the tensor. ``overflows`` says that some eager float16 gradient overflowed."""
        own, bounds = self._own, self.bounds

        def as_(result: Judgement, *details: float) -> Value:
            return replace(self._first, result=result, details=details)

        if not is_inexact(self.pair.expected):  # an index flips where two values nearly tie
            flips = max(honest.beyond for honest in self._honest)
            is_near = flips and own.beyond <= _RMS_FACTOR * flips + 2
            return (
                as_(Judgement.WITHIN_ROUNDING)
                if is_near or (self._eager.beyond and not own.beyond)
                else self._first
            )
        if self._first.result is Judgement.NAN_DIFFERS:
            if overflows and self.pair.kind is Kind.GRADIENT and (own.not_finite or own.misplaced):
                return as_(Judgement.OVERFLOWS)
            not_finite = max(honest.not_finite for honest in self._honest)
            misplaced = max(honest.misplaced for honest in self._honest)
            if own.not_finite > not_finite or own.misplaced > misplaced:
                return self._first
            if not own.finite:
                return as_(Judgement.OVERFLOWS)
        if not self._eager.finite:  # eager overflows everywhere, and so shows no rounding
            is_near = own.rms <= max(10 * self._coarsest_eps * own.size, bounds.rms)
            return as_(Judgement.WITHIN_ROUNDING) if is_near else self._first
        noise = max(honest.rms for honest in (self._honest[: 1 if self.eager_is_exact else None]))
        if own.rms > bounds.rms:
            return as_(Judgement.BEYOND_ROUNDING, own.rms, noise)
        if own.peak > bounds.peak:
            return as_(Judgement.BEYOND_ROUNDING, own.peak, max(h.peak for h in self._honest))
        if bounds.slope < math.inf and (slope := self._multiple_of_eagers()) is not None:
            return as_(Judgement.SCALED, slope)
        if bounds.is_all_rounding:
            return as_(Judgement.ALL_ROUNDING)
        if abs(own.slope) > bounds.slope:
            return as_(Judgement.SCALED, own.slope)
        return as_(Judgement.WITHIN_ROUNDING)
