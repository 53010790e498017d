"""Hooks on a training step's backward pass and optimizer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from compile_magic.compiler import backward
from compile_magic.compiler.dynamo.frames import never_compile
from compile_magic.integrations import accelerate
from compile_magic.runtime.patching import replaced

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes a function and the arguments that it was about to be called with."""


def _outermost_only(function: Callable[..., Any], around: Around) -> Callable[..., Any]:
    """Wrap outermost calls only: checkpointing nests backwards, a wrapped optimizer nests steps."""
    inside = False

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal inside
        if inside or backward.is_traced():
            return function(*args, **kwargs)
        inside = True
        try:
            return around(function, args, kwargs)
        finally:
            inside = False

    never_compile(wrapper)
    return functools.update_wrapper(wrapper, function)


def around_backward(around: Around) -> contextlib.AbstractContextManager[Any]:
    """For a block, make each backward pass through ``around``."""
    return backward.wrapped(lambda function: _outermost_only(function, around))


@contextlib.contextmanager
def around_optimizers(objects: Iterable[Any], around: Around) -> Iterator[None]:
    """For a block, make each optimizer step through ``around``."""
    with contextlib.ExitStack() as stack:
        for value in objects:
            if isinstance(value, torch.optim.Optimizer):
                name = accelerate.step_method(value)
                if (step := getattr(value, name, None)) is not None:
                    stack.enter_context(replaced(value, name, _outermost_only(step, around)))
        yield


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """Among the arguments of an optimizer's step, the function that works out the loss."""
    closure = args[0] if args else kwargs.get("closure")
    return closure if callable(closure) else None
