"""Take nested outputs apart into named values."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from compile_magic.state.reach import attributes

_MAX_DEPTH = 8


def children(value: Any, name: str, objects: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        dotted = dataclasses.is_dataclass(value)  # Hugging Face's outputs are both
        for key, item in value.items():
            yield (f"{name}.{key}" if dotted else f"{name}[{key!r}]"), item
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f"{name}.{key}", item) for key, item in zip(value._fields, value, strict=True))
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield f"{name}.{field.name}", getattr(value, field.name, None)
    elif objects and not callable(value):  # a cache or a distribution: only its tensors count
        for key, item in (attributes(value) or {}).items():
            if not isinstance(item, bool | int | float | str):
                yield f"{name}.{key}", item


def flatten(
    value: Any, name: str = "output", *, objects: bool = True, depth: int = 0
) -> Iterator[tuple[str, Any]]:
    """Each tensor, number and string in a value, with the expression that reaches it."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        yield name, torch.tensor(numpy.array(value))
    elif isinstance(value, torch.Tensor | bool | int | float | str):
        yield name, value
    elif depth < _MAX_DEPTH:
        for child, item in children(value, name, objects):
            yield from flatten(item, child, objects=objects, depth=depth + 1)


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in a value. Of a long list only the start is looked at."""
    if isinstance(value, list | tuple) and len(value) > 1000:
        value = value[:1000]
    return (leaf for _, leaf in flatten(value, objects=False) if isinstance(leaf, torch.Tensor))


def holds_tensor(value: Any) -> bool:
    return next(tensors_in(value), None) is not None
