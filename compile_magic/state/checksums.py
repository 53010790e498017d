"""Tell whether tensors have changed, without a copy of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch

from compile_magic.compiler import tensors

_WIDTH = 1024


def _weighted(sums: torch.Tensor) -> torch.Tensor:
    places = torch.arange(len(sums), device=sums.device)
    return (sums * (places * places * 0x2545F4914F6CDD1E + 2 * places + 1)).sum()


def _checksum(window: torch.Tensor) -> torch.Tensor:
    """A checksum of bytes, by row and by column, so that values which swap places count too."""
    start = min(-int(window.storage_offset()) % 8, len(window))
    end = start + (len(window) - start) // (8 * _WIDTH) * 8 * _WIDTH
    total = _weighted(torch.cat([window[:start], window[end:]]).long())
    if end > start:
        rows = window[start:end].view(torch.int64).view(-1, _WIDTH)
        total = total + _weighted(rows.sum(1)) + 3 * _weighted(rows.sum(0))
    return total


def checksum(tensor: torch.Tensor) -> list[int]:
    with tensors.plain():
        return [int(_checksum(window)) for window in tensors.byte_windows(tensor)]


def smallest_within(values: Iterable[torch.Tensor], most_bytes: int) -> list[torch.Tensor]:
    sized = sorted(((tensors.spanned_bytes(value), value) for value in values), key=lambda p: p[0])
    totals = itertools.accumulate(size for size, _ in sized)
    return [value for (_, value), total in zip(sized, totals, strict=True) if total <= most_bytes]


class Checksums:
    def __init__(self, values: Iterable[torch.Tensor]) -> None:
        with tensors.plain():
            self._sums = {
                id(value): (value, [(w, _checksum(w)) for w in tensors.byte_windows(value)])
                for value in values
            }

    def __contains__(self, value: torch.Tensor) -> bool:
        return id(value) in self._sums

    def changed(self) -> list[torch.Tensor]:
        with tensors.plain():
            return [
                value
                for value, sums in self._sums.values()
                if not all(tensors.is_freed(w) or _checksum(w).equal(old) for w, old in sums)
            ]
