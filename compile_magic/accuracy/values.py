"""Judge one compiled value against eager's, and where that fails, both against a reference.

Tolerances are relative to each tensor's own scale: a fixed floor would pass zeros in place of
values near 1e-6.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from compile_magic.report.model import OutputCheck

_RTOL = {torch.float64: 1e-7, torch.complex128: 1e-7, torch.float16: 1e-3, torch.bfloat16: 4e-3}
_DEFAULT_RTOL = 1e-4
_RMS_FACTOR = 3
_PEAK_FACTOR = 10
_NOISE_FACTOR = 100
_MASK_FACTOR = 1e3
_CHUNK = 2**20


@dataclass(frozen=True)
class Tolerance:
    """The user's tolerances; None means the one that fits the tensor."""

    rtol: float | None = None
    atol: float | None = None
    coarse: bool = False
    """Whether float32 values come from products that keep only 11 bits, as TF32's do."""
    floor: float = 0.0
    """The least absolute tolerance, for a value whose scale is not its own size."""

    @property
    def is_given(self) -> bool:
        return self.rtol is not None or self.atol is not None


class Basis(Enum):
    """What a value's result rests on."""

    EAGER = auto()
    FLOAT64 = auto()
    NEARBY_WEIGHTS = auto()
    DOUBT = auto()
    """It differs, and nothing shows whether that is a fault."""


@dataclass(frozen=True, kw_only=True)
class Judged(OutputCheck):
    basis: Basis = Basis.EAGER

    def plain(self) -> OutputCheck:
        return OutputCheck(**{key: value for key, value in vars(self).items() if key != "basis"})


@dataclass(frozen=True)
class _Gap:
    """How far one tensor is from another, over the positions where both are finite."""

    peak: float
    rms: float
    size: float
    """The root mean square of the second tensor."""
    finite: int
    misplaced: int
    """Positions where only one is NaN or infinite, or the infinities differ."""
    beyond: int
    """Positions outside the tolerance."""


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def _chunks(left: torch.Tensor, right: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for a, b in zip(_flat(left).split(_CHUNK), _flat(right).split(_CHUNK), strict=True):
        yield a.double(), b.double()


def _gap(actual: torch.Tensor, expected: torch.Tensor, rtol: float = 0, atol: float = 0) -> _Gap:
    peak = error_norm = size_norm = 0.0
    finite = misplaced = beyond = 0
    for a, e in _chunks(actual, expected):
        error = (a - e).abs_()
        if not math.isfinite(error.sum()):
            both = a.isfinite() & e.isfinite()
            misplaced += int((~both & (a != e) & ~(a.isnan() & e.isnan())).sum())
            error, e = error[both], e[both]
        if error.numel():
            finite += error.numel()
            peak = max(peak, float(error.max()))
            error_norm = math.hypot(error_norm, error.norm())
            size_norm = math.hypot(size_norm, e.norm())
            beyond += int((error > e.abs().mul_(rtol).add_(atol)).sum())
    root = math.sqrt(finite or 1)
    return _Gap(peak, error_norm / root, size_norm / root, finite, misplaced, beyond)


def _typical_size(tensor: torch.Tensor) -> float:
    """The size of an ordinary element. A few huge ones, as in a mask, must not hide the rest."""
    flat = _flat(tensor)
    sample = flat[:: max(1, flat.numel() // 4099) | 1].double().abs()
    sample = sample[sample.isfinite() & (sample > 0)]
    if not sample.numel():
        return 0.0
    return min(float(sample.square().mean().sqrt()), 4 * float(sample.quantile(0.25)))


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value, dtype=torch.float32) if isinstance(value, float) else value


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def judge(name: str, actual: Any, expected: Any, tolerance: Tolerance) -> Judged:
    """Compare by position. ``actual`` is None if the compiled step did not give this value."""
    actual, expected = _as_tensor(actual), _as_tensor(expected)
    if actual is None or expected is None:
        side = "eager" if actual is None else "compiled"
        return Judged(name=name, passed=False, reason=f"Only the {side} step gave it.")
    if not isinstance(expected, torch.Tensor) or not isinstance(actual, torch.Tensor):
        same = type(actual) is type(expected) and actual == expected
        reason = None if same else f"{expected!r:.60} became {actual!r:.60}."
        return Judged(name=name, passed=same, reason=reason)
    dtype = str(expected.dtype).removeprefix("torch.")
    check = Judged(name=name, passed=False, dtype=dtype, shape=list(expected.shape))
    if actual.shape != expected.shape:
        return replace(check, reason=f"Its shape became {list(actual.shape)}.")
    if actual.dtype != expected.dtype:
        return replace(check, reason=f"Its dtype became {actual.dtype}.")
    if not expected.numel():
        return replace(check, passed=None, reason="It is empty.")

    rtol, atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
    if _is_inexact(expected):
        usual = _RTOL[torch.bfloat16] if tolerance.coarse else _DEFAULT_RTOL
        rtol = _RTOL.get(expected.dtype, usual) if tolerance.rtol is None else rtol
        if tolerance.atol is None:
            atol = max(rtol * _typical_size(expected), tolerance.floor)
    gap = _gap(actual, expected, rtol, atol)
    relative = _finite(gap.rms / gap.size) if gap.size else None
    check = replace(check, max_abs_error=_finite(gap.peak), relative_error=relative)
    if gap.misplaced:
        return replace(check, reason=f"NaN or infinity differs in {gap.misplaced:,} places.")
    if not gap.finite:
        return replace(check, passed=None, reason="It is all NaN or infinite, in eager too.")
    if gap.beyond or not (_is_inexact(expected) or tolerance.is_given or actual.equal(expected)):
        return replace(check, reason=f"{gap.beyond:,} of {gap.finite:,} values differ.")
    return replace(check, passed=True)


def against_float64(check: Judged, actual: Any, expected: Any, references: Sequence[Any]) -> Judged:
    """Pass a failed value if it is about as near to the float64 answer as eager is.

    The first reference is exact. Any others were shaken as rounding would shake them, and show
    how far an honest answer can stray.
    """
    values = [_as_tensor(value) for value in (actual, expected, *references)]
    if not all(isinstance(v, torch.Tensor) and v.shape == values[0].shape for v in values):
        return check
    actual, expected, exact, *shaken = values
    if actual.dtype != expected.dtype:
        return check
    if _is_inexact(expected):
        # The rounding of a mask's -1e9 would excuse any error in the values around it.
        masked = (actual == expected) & (expected.abs() > _MASK_FACTOR * _typical_size(expected))
        if masked.any():
            actual, expected, exact, *shaken = (value[~masked] for value in values)
    own = _gap(actual, exact)
    honest = [_gap(value, exact) for value in (expected, *shaken)]
    if own.misplaced > honest[0].misplaced:
        return check
    noise = max(gap.rms for gap in honest)
    if not _is_inexact(expected):  # an index flips where two values are within rounding
        near = own.beyond <= _RMS_FACTOR * max(gap.beyond for gap in honest)
    else:
        near = own.rms <= _RMS_FACTOR * noise
        near &= own.peak <= _PEAK_FACTOR * max(gap.peak for gap in honest)
        # Terms that cancel exactly leave only noise, whose size depends on the order of the sum.
        near |= noise > 10 * own.size and own.rms <= _NOISE_FACTOR * noise
    errors = f"{own.rms:.2g} from a float64 run, and eager {honest[0].rms:.2g}"
    if not near and not _is_inexact(expected):
        return check
    if not near:
        return replace(check, reason=f"It is {errors} (root mean square).")
    if noise > own.size / 3:
        return replace(check, passed=None, reason="Rounding outweighs it, in eager too.")
    return replace(
        check, passed=True, basis=Basis.FLOAT64, reason=f"Within rounding: it is {errors}."
    )
