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
    """The tensors whose gradients a backward call returns; None if it accumulates them."""
    return None if kwargs["accumulate_grad"] else inputs_of(args)


def inputs_of(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The tensors that a backward call is limited to; empty if it covers all leaves."""
    return tuple(args[4])


def makes_graph(args: tuple[Any, ...]) -> bool:
    """Whether a backward call with these arguments has ``create_graph`` set."""
    return bool(args[3])


def is_traced() -> bool:
    """Whether a backward pass is the compiler's own, or a part of ``torch.func.grad``."""
    compiling = torch._guards.TracingContext.try_get() is not None
    return compiling or torch._C._are_functorch_transforms_active()
