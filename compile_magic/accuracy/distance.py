"""How far one tensor is from another. The work is done in pieces, on the tensors' own device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from compile_magic.runtime.devices import CPU, as_float64

HOST_PIECE = 2**15
"""The most numbers that torch works through on one thread. On more, all its threads must meet after
each op, which takes many times as long while other processes use the cores."""


@dataclass(frozen=True)
class Distance:
    """How far a tensor is from a reference, over the positions where both are finite."""

    peak: float
    rms: float
    size: float
    """The reference's root mean square."""
    slope: float
    """The part of the difference that is a change of scale: 0.25 if all is a quarter too large."""
    finite: int
    beyond: int
    """Positions outside the tolerance."""
    not_finite: int
    """Positions where only the tensor is NaN or infinite."""
    misplaced: int
    """Positions where the reference is NaN or infinite, and the tensor is something else."""


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def _pieces(left: torch.Tensor, right: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    device = right.device if left.device == CPU else left.device
    length = HOST_PIECE if device == CPU else 2**22
    for a, b in zip(flat(left).split(length), flat(right).split(length), strict=True):
        yield as_float64(a, device), as_float64(b, device)


def _dot(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """A CPU's BLAS would use every thread, even for a piece."""
    return (one * other).sum() if one.device == CPU else one @ other


def distance(
    tensor: torch.Tensor, reference: torch.Tensor, rtol: float = 0, atol: float = 0
) -> Distance:
    peak = errors = squares = along = 0.0
    finite = beyond = not_finite = misplaced = 0
    for a, b in _pieces(tensor, reference):
        error = a - b
        if not math.isfinite(error.sum()):
            own, others = a.isfinite(), b.isfinite()
            not_finite += int((~own & others).sum())
            misplaced += int((~others & (a != b) & ~(a.isnan() & b.isnan())).sum())
            error, b = error[own & others], b[own & others]
        if not error.numel():
            continue
        sizes = error.abs()
        outside = (sizes > (b.abs().mul_(rtol).add_(atol) if rtol else atol)).sum()
        sums = _dot(error, error), _dot(b, b), _dot(error, b)
        figures = torch.stack([sizes.max(), *sums, outside]).tolist()
        peak, finite, beyond = max(peak, figures[0]), finite + len(b), beyond + int(figures[4])
        errors, squares, along = errors + figures[1], squares + figures[2], along + figures[3]
    rms, size = (math.sqrt(total / (finite or 1)) for total in (errors, squares))
    slope = along / squares if squares else 0.0
    return Distance(peak, rms, size, slope, finite, beyond, not_finite, misplaced)


def typical_size(tensor: torch.Tensor) -> float:
    """The size of an ordinary element. A few huge ones, as in a mask, must not hide the rest."""
    values = flat(tensor)
    sample = as_float64(values[:: max(1, values.numel() // 4099) | 1], CPU).abs()
    sample = sample.masked_select(sample.isfinite() & (sample > 0))  # an index would use threads
    if not sample.numel():
        return 0.0
    return min(float(sample.square().mean().sqrt()), 4 * float(sample.quantile(0.25)))
