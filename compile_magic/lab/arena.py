"""A launch's buffers, each between two guard zones. Both kernels run on the same addresses."""

from __future__ import annotations

import functools
from typing import Any

import torch

from compile_magic.measure.call import Buffer, KernelCall, View

LEAST_GUARD, _MOST_GUARD = 2**16, 2**20
_NOISE_BYTES = 4099
_ALIGNMENT = 256


def tile(target: torch.Tensor, pattern: torch.Tensor) -> None:
    """Fill a flat tensor with copies of a shorter one."""
    if len(target):
        pattern = pattern[: len(target)].to(target.device)
        whole = len(target) // len(pattern) * len(pattern)
        target[:whole].view(-1, len(pattern)).copy_(pattern)
        target[whole:].copy_(pattern[: len(target) - whole])


def same(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether two slabs' bytes are equal, read eight at a time."""
    return torch.equal(left.view(torch.int64), right.view(torch.int64))


class Slab:
    """One buffer and its guards, as bytes."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.dtype: torch.dtype = getattr(torch, buffer.dtype)
        guard = min(max(buffer.size_bytes, LEAST_GUARD), _MOST_GUARD)
        length = ((buffer.size_bytes + 2 * guard) // _ALIGNMENT + 2) * _ALIGNMENT
        self.bytes = torch.empty(length, dtype=torch.uint8, device=buffer.device)
        self.before = torch.empty_like(self.bytes)
        """The slab's bytes as ``Arena.save`` found them."""
        self.start = guard + (buffer.misalignment - self.bytes.data_ptr() - guard) % _ALIGNMENT
        self.end = self.start + buffer.size_bytes
        self.inside = self.bytes[self.start : self.end]

    @functools.cached_property
    def given(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.buffer.data), dtype=torch.uint8)

    def values(self, copy: torch.Tensor | None = None) -> torch.Tensor:
        """The buffer's elements, in the slab itself or in a copy of it."""
        return (self.bytes if copy is None else copy)[self.start : self.end].view(self.dtype)

    def renew_guards(self) -> None:
        """Fill the guards with noise: an overrun could copy a fixed pattern and leave no trace."""
        for zone in (self.bytes[: self.start], self.bytes[self.end :]):
            tile(zone, torch.empty(_NOISE_BYTES, dtype=torch.uint8).random_())

    def overrun(self) -> int | None:
        """The farthest changed guard byte: past the buffer's end, or negative before its start."""
        before, after = self.before, self.bytes
        for zone, base, pick in (
            (slice(self.end, None), 1, -1),
            (slice(None, self.start), -self.start, 0),
        ):
            if not torch.equal(before[zone], after[zone]):
                return base + int((before[zone] != after[zone]).nonzero()[pick])
        return None

    def tensor(self, view: View) -> torch.Tensor:
        dtype = getattr(torch, view.dtype)
        offset = (self.start + view.offset_bytes) // dtype.itemsize
        tensor = torch.empty(0, dtype=dtype, device=self.bytes.device)
        return tensor.set_(self.bytes.untyped_storage(), offset, view.shape, view.strides)


class Arena:
    def __init__(self, call: KernelCall) -> None:
        self.slabs = [Slab(buffer) for buffer in call.buffers]
        self.arguments: list[Any] = [
            self.slabs[value.buffer].tensor(value) if isinstance(value, View) else value
            for value in call.arguments
        ]

    def save(self) -> None:
        for slab in self.slabs:
            slab.before.copy_(slab.bytes)

    def restore(self) -> None:
        for slab in self.slabs:
            slab.bytes.copy_(slab.before)
