"""Fill what ``torch.empty`` leaves as it found it, to tell which numbers nobody ever wrote."""

from __future__ import annotations

from typing import Any

import torch

from compile_magic.compiler import tensors
from compile_magic.compiler.eager_mode import EagerMode

EMPTY_OPS = ("empty", "new_empty")
"""The name prefixes of the ops that return uninitialised memory."""


class Filling(EagerMode):
    def __init__(self, value: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._value = value

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.__name__.startswith(EMPTY_OPS) and type(result) is torch.Tensor:
            if tensors.dense_parts(result) and result.layout == torch.strided:
                result.fill_(self._value)
        return result
