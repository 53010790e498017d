"""Take nested outputs apart into named values."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from compile_magic.state.reach import are_atoms, attributes, is_array

_MAX_DEPTH = 8
_MOST_ITEMS = 1000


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


def tensors_in(value: Any, depth: int = 0) -> Iterator[torch.Tensor]:
    """The tensors in a nested value, arrays as meta tensors. Long containers are cut short."""
    if isinstance(value, torch.Tensor):
        yield value
    elif is_array(value):
        if value.dtype.kind in "biufc":
            yield torch.empty(value.shape, device="meta")
    elif depth < _MAX_DEPTH:
        items = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict | list | tuple) and are_atoms(
            itertools.islice(items, _MOST_ITEMS)
        ):
            return
        for _, item in itertools.islice(children(value, "", False), _MOST_ITEMS):
            yield from tensors_in(item, depth + 1)


def holds_tensor(value: Any) -> bool:
    return next(tensors_in(value), None) is not None
