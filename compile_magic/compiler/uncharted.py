"""Watch steps that the user never ran.

On a GPU an index out of range is no error to catch: it ends the CUDA context. A cache that fills
up or a loss that turns NaN would do that, so such ops are refused before they are launched.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from compile_magic.compiler.eager_trace import EagerRun

_BY_DIMENSION = re.compile(r"(index_(select|copy|add|fill|reduce)|gather|scatter(_add|_reduce)?)_?")
_BY_LIST = re.compile(r"(_unsafe_|_)?index(_put)?(_impl)?_?")
_PROBABILITIES = re.compile(r"multinomial|binary_cross_entropy|bernoulli")


def _indexes(name: str, args: tuple[Any, ...]) -> Iterator[tuple[torch.Tensor, int]]:
    """Each tensor of indexes, and the length that it indexes into."""
    if name == "embedding":
        yield args[1], len(args[0])
    elif _BY_DIMENSION.fullmatch(name) and args[0].dim():
        yield args[2], args[0].shape[args[1]]
    elif _BY_LIST.fullmatch(name):
        dimension = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[dimension]
            dimension += index.dim() if is_mask else 1


class UnchartedRun(EagerRun):
    def _before_op(self, op: Any, args: tuple[Any, ...]) -> None:
        name = op.__name__.partition(".")[0]
        for index, length in _indexes(name, args):
            if index.numel() and bool(((index >= length) | (index < -length)).any()):
                raise IndexError(f"an index of {name} is out of range for a length of {length}")
        if _PROBABILITIES.fullmatch(name) and not args[0].isfinite().all():
            raise ValueError(f"{name} was given a probability that is not finite")

    def _note_callers(self) -> None:
        """The first run has told what the step is."""


def unwatched() -> AbstractContextManager[Any]:
    """Leave every dispatch mode for a block. Dynamo runs no compiled code under one."""
    from torch.utils._python_dispatch import _disable_current_modes

    context: AbstractContextManager[Any] = _disable_current_modes()
    return context
