"""One launch's arguments as plain data, from which another process can make them again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from compile_magic.compiler.inductor.editable import Parameter, Use


def span_bytes(shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> int:
    steps = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (1 + steps) * item_bytes if all(shape) else 0


@dataclass(frozen=True)
class View:
    """A tensor argument."""

    buffer: int
    offset_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


@dataclass(frozen=True, kw_only=True)
class Buffer:
    """The memory under one argument, or under several that overlap."""

    name: str
    use: Use
    dtype: str
    shape: tuple[int, ...]
    size_bytes: int
    device: str
    misalignment: int = 0
    """The bytes by which it starts past an aligned address."""
    data: bytes = field(default=b"", repr=False)
    """The buffer's bytes, or their start. Empty if they are not known, or do not matter."""

    @staticmethod
    def under(members: Sequence[tuple[Parameter, View]], *, size_bytes: int, device: str) -> Buffer:
        uses = {parameter.use for parameter, _ in members}
        parameter, view = next((m for m in members if m[0].use is not Use.READS), members[0])
        use = uses.pop() if len(uses) == 1 else Use.MAY_DO_BOTH
        if use is Use.SCRATCH and "float" in view.dtype:  # partial sums, which a later op adds up
            use = Use.MAY_DO_BOTH
        return Buffer(
            name=parameter.name,
            use=use,
            dtype=view.dtype if all(v.dtype == view.dtype for _, v in members) else "uint8",
            shape=view.shape,
            size_bytes=size_bytes,
            device=device,
        )

    @property
    def is_sampled(self) -> bool:
        return 0 < len(self.data) < self.size_bytes


@dataclass(frozen=True)
class KernelCall:
    buffers: Sequence[Buffer]
    arguments: Sequence[Any]
    """The launch's arguments, with a ``View`` in place of each tensor."""
    is_recorded: bool
    """Whether the values were recorded. False if only the shapes are known."""
