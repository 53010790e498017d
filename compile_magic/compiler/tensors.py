"""A tensor's storage and version counter, for the state guard."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
NO_DATA_OPS = ("empty", "new_empty", "_unsafe_view", "_local_scalar", "sym_", "is_", "_record_func")
"""The name prefixes of the ops that are not views, and yet touch no data."""


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Touch tensors without autograd, subclass overrides or inference mode taking part."""
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.no_grad():
        yield


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor holds its own numbers, unlike a nested one or a wrapper like DTensor."""
    return not hasattr(tensor, "__tensor_flatten__") and not tensor.is_nested


def are_traced(args: Any) -> bool:
    """Whether an op is only being traced, as higher-order ops trace their bodies even in eager."""
    from torch._subclasses.fake_tensor import is_fake

    return any(type(tensor) is not torch.Tensor and is_fake(tensor) for tensor in leaves(args))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storages_of(values: list[torch.Tensor]) -> set[int]:
    """The ids of the storages that hold these tensors' numbers."""
    return {storage_id(part) for value in values for part in dense_parts(value)}


def dense_parts(tensor: Any) -> list[torch.Tensor]:
    """The strided tensors that hold a tensor's numbers."""
    if type(tensor) in _ORDINARY and tensor.layout is torch.strided and not tensor.is_nested:
        return [tensor] if torch._C._has_storage(tensor) and not tensor.is_meta else []
    with torch._C.DisableTorchFunction():
        if hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            return [
                p for part in inner if isinstance(part, torch.Tensor) for p in dense_parts(part)
            ]
        if torch.nn.parameter.is_lazy(tensor):
            return []
        if tensor.is_sparse:
            return [tensor._indices(), tensor._values()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.detach().values()]
        dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
        return [tensor] if dense and torch._C._has_storage(tensor) else []


def identity(tensor: torch.Tensor) -> list[tuple[Any, ...]]:
    """A key that is equal for two tensors that show the same memory in the same way."""
    return [
        (storage_id(part), part.storage_offset(), part.shape, part.stride(), part.dtype)
        for part in dense_parts(tensor)
    ]


def _span(tensor: torch.Tensor) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def has_gaps(tensor: torch.Tensor) -> bool:
    """Whether its strides skip memory, as those of ``x[::2]`` do."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return all(tensor.stride()) and 0 < tensor.numel() < _span(tensor)


def gaps_of(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the memory that a tensor spans, with zeros for its own elements."""
    with plain():
        gaps = tensor.detach().as_strided((_span(tensor),), (1,)).clone()
        gaps.as_strided(tensor.shape, tensor.stride()).zero_()
    return gaps


def byte_windows(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The memory that a tensor spans, as bytes. Writing to it leaves version counters alone."""
    windows = []
    with plain():
        for part in dense_parts(tensor):
            storage, size = part.untyped_storage(), part.element_size()
            span = _span(part)
            start = int(part.storage_offset()) * size
            if part.numel() and start + span * size <= storage.nbytes():
                window = torch.empty(0, dtype=torch.uint8, device=part.device)
                windows.append(window.set_(storage, start, (span * size,), (1,)))
    return windows


def is_freed(window: torch.Tensor) -> bool:
    """Whether a byte window's storage has shrunk since it was made. Touching it then crashes."""
    return bool(window.untyped_storage().nbytes() < window.storage_offset() + len(window))


def spanned_bytes(tensor: torch.Tensor) -> int:
    return sum(map(len, byte_windows(tensor)))


def overlap(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Whether two tensors in one storage span some of the same memory."""
    return any(
        a.storage_offset() < b.storage_offset() + len(b)
        and b.storage_offset() < a.storage_offset() + len(a)
        for a, b in itertools.product(byte_windows(left), byte_windows(right))
    )


def version(tensor: torch.Tensor) -> int | None:
    """How often autograd has seen the tensor changed in place."""
    return None if tensor.is_inference() else int(tensor._version)


def set_version(tensor: torch.Tensor, value: int | None) -> None:
    setter = getattr(torch._C._autograd, "_unsafe_set_version_counter", None)
    if setter and value is not None and version(tensor) != value:
        setter((tensor,), (value,))


def leaves(value: Any) -> list[torch.Tensor]:
    """The tensors in an op's arguments or result."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in leaves(item)]
    return []


def distinct_bytes(tensor: torch.Tensor) -> int:
    """A tensor's size, counting a broadcast dimension once."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    size = tensor.element_size()
    for length, step in zip(tensor.shape, tensor.stride(), strict=True):
        size *= hint(length) if hint(step) else 1
    return size


def bytes_beyond(values: Iterable[torch.Tensor], known: list[torch.Tensor]) -> int:
    """The memory that some tensors hold and the ``known`` ones do not."""
    values, shared = list(values), storages_of(known)
    sizes = {storage_id(p): p.untyped_storage().nbytes() for v in values for p in dense_parts(v)}
    packed = sum(value.numel() * value.element_size() for value in values if value.is_mkldnn)
    return packed + sum(size for key, size in sizes.items() if key not in shared)


def hint(size: Any) -> int:
    """A size's value in the example that was compiled. Unlike ``int()``, this adds no guard."""
    if isinstance(size, int):
        return size
    value = size.node.hint
    return 1 if value is None else int(value)


def cpu_has_bfloat16() -> bool:
    """Whether the CPU has bfloat16 in hardware. Emulated, it is slower than float32."""
    tests = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, name, bool)() for name in tests)
