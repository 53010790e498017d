"""What several techniques ask of a tensor."""

from __future__ import annotations

from typing import Any

import torch

from compile_magic.fast.backward import can_be_differentiated


def is_dense_tensor(value: Any) -> bool:
    """Whether it is an ordinary tensor or parameter: not sparse, nested or of another class."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_nested
    return is_plain and value.layout == torch.strided


def parts_of(value: Any) -> tuple[Any, ...]:
    """A tuple's items, or else the value alone."""
    return value if type(value) is tuple else (value,)


def can_be_carried(value: Any) -> bool:
    """Whether it is a tensor, or a tuple of them, for which a copy would do: mere data."""
    is_plain = all(type(own) is torch.Tensor and is_dense_tensor(own) for own in parts_of(value))
    return is_plain and not any(vars(own) or can_be_differentiated(own) for own in parts_of(value))


def memory_id(tensor: torch.Tensor) -> int:
    """A number that is the same for tensors which share their memory."""
    return int(tensor.untyped_storage()._cdata)


def span_of(tensor: torch.Tensor) -> int:
    """How many elements of its memory lie from its first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def power_of_two(length: int, least: int) -> int:
    """The length to pad to: the next power of two, and no less than ``least``."""
    return max(least, 1 << (length - 1).bit_length())
