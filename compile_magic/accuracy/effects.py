"""Everything that one call did: what it returned, what it changed, and its gradients.

Tensors are copies, since the call is undone and a CUDA graph overwrites its own outputs.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from compile_magic.compiler import tensors
from compile_magic.measure.checked import Kind
from compile_magic.runtime.devices import CPU, free_bytes, is_short_of_memory
from compile_magic.state.nested import children
from compile_magic.state.paths import Paths

GRADIENT, IN_PLACE = ".grad", " (changed in place)"
_MAX_DEPTH = 8
_PLAIN = bool | int | float | complex | str | None


@dataclass(frozen=True)
class Shown:
    """What stands for a container, or for an object that was there before the call."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass
class Effects:
    values: dict[str, Any] = field(default_factory=dict)
    """Each result, change and gradient by name. ``ABSENT`` for an entry that was removed."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    aliases: dict[str, frozenset[str]] = field(default_factory=dict)
    """For each output, the older tensors and earlier outputs that share its memory."""
    classes: dict[str, str] = field(default_factory=dict)
    """The class name of each returned or stored tensor that is of a subclass."""
    differentiable: set[str] = field(default_factory=set)
    private: set[str] = field(default_factory=set)
    """Entries in a library's own objects, which it may keep differently while it is compiled."""
    live: dict[str, torch.Tensor] = field(default_factory=dict)
    """The returned and stored tensors themselves."""
    drew: bool = False
    """Whether a random generator moved."""

    def add(self, name: str, kind: Kind, value: Any) -> None:
        self.kinds[name], self.values[name] = kind, copy_of(value)

    def tensors_of(self, kind: Kind) -> dict[str, torch.Tensor]:
        return {
            name: value
            for name, value in self.values.items()
            if self.kinds[name] is kind and isinstance(value, torch.Tensor)
        }


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's numbers as an ordinary dense tensor, which may share its memory."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a DTensor
        tensor = tensor.to_local()
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.to_dense().resolve_conj().as_subclass(torch.Tensor)


def copy_of(value: Any) -> Any:
    """Copy a tensor: on its own device if that has room to spare, or else to the host."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_meta:
        return Shown(f"a meta tensor of shape {list(value.shape)}")
    value = dense(value)
    if is_short_of_memory():
        return value.to(CPU, copy=True)
    is_large = value.numel() > 2**24 and value.device != CPU
    if not is_large or value.numel() * value.element_size() < (free_bytes(value.device) or 0) / 4:
        with contextlib.suppress(torch.OutOfMemoryError):
            return value.clone()
    return value.to(CPU, copy=True)


def parts_in(value: Any, name: str, old: Paths, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Each tensor, plain value and container in a value, with the expression that reaches it."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        yield name, torch.tensor(numpy.array(value))
    elif isinstance(value, torch.Tensor | _PLAIN):
        yield name, value
    elif value in old and not isinstance(value, tuple):  # its changes are found where it is held
        yield name, Shown(old.of(value))
    else:
        yield name, Shown(f"a {type(value).__name__}")
        for child, item in children(value, name, True) if depth < _MAX_DEPTH else ():
            yield from parts_in(item, child, old, depth + 1)


class Memory:
    """Named tensors, by the memory that they span."""

    def __init__(self, named: Iterable[tuple[str, torch.Tensor]] = ()) -> None:
        self._by_storage: dict[int, list[tuple[str, torch.Tensor]]] = {}
        for name, tensor in named:
            self.add(name, tensor)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        for part in tensors.dense_parts(tensor):
            self._by_storage.setdefault(tensors.storage_id(part), []).append((name, part))

    def sharing(self, tensor: torch.Tensor) -> frozenset[str]:
        return frozenset(
            name
            for part in tensors.dense_parts(tensor)
            for name, other in self._by_storage.get(tensors.storage_id(part), ())
            if tensors.overlap(part, other)
        )


def subclass_of(tensor: torch.Tensor) -> str | None:
    """A tensor's subclass name. None if it is plain, a parameter or awaits a collective."""
    name = type(tensor).__name__
    return None if name in ("Tensor", "Parameter", "AsyncCollectiveTensor") else name
