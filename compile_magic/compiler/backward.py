"""The one function that every backward pass goes through, however it was asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch

_ENTRY = "_engine_run_backward"


def wrapped(
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> contextlib.AbstractContextManager[Any]:
    """For a block, wrap what ``backward`` and ``autograd.grad`` call. Roots are passed first."""
    return patch.object(torch.autograd, _ENTRY, wrap(getattr(torch.autograd, _ENTRY)))


def asked_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    """Given the arguments of that call, the tensors whose gradients it returns, if it does."""
    return None if kwargs["accumulate_grad"] else inputs_of(args)


def inputs_of(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Given that call's arguments, the tensors that it is limited to; none for all leaves."""
    return tuple(args[4])


def makes_graph(args: tuple[Any, ...]) -> bool:
    """Given that call's arguments, its ``create_graph``."""
    return bool(args[3])


def is_traced() -> bool:
    """Whether a backward pass is the compiler's own, or a part of ``torch.func.grad``."""
    compiling = torch._guards.TracingContext.try_get() is not None
    return compiling or torch._C._are_functorch_transforms_active()
