"""TF32: float32 matrix products on a GPU's tensor cores, with 10 bits of mantissa."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.fast.backward import call_with_nodes
from compile_magic.fast.installing import Function, Stage, faster_for, result_for


class _TF32Switch:
    """Turns torch's setting for the whole process on, and puts back what it was."""

    def __init__(self) -> None:
        self._matmul: Any = torch.backends.cuda.matmul
        self._before: str | None = None
        self._is_ours = False

    def on(self) -> None:
        before = getattr(self._matmul, "fp32_precision", None)  # the setting's name since torch 2.9
        if before != "tf32" and not self._matmul.allow_tf32:
            self._before, self._is_ours, self._matmul.allow_tf32 = before, True, True

    def off(self, *_: Any) -> None:
        if self._is_ours:
            self._is_ours = self._matmul.allow_tf32 = False
            if self._before is not None:
                self._matmul.fp32_precision = self._before


class _OffAtTheEnd:
    """Autograd drops its callbacks when a backward pass ends, even in an error."""

    def __init__(self, switch: _TF32Switch) -> None:
        self._switch = switch

    def __call__(self) -> None:
        self._switch.off()

    __del__ = __call__


@contextlib.contextmanager
def in_tf32() -> Iterator[None]:
    """Allow TF32 for the length of a ``with`` block. This changes the answer."""
    switch = _TF32Switch()
    try:
        switch.on()
        yield
    finally:
        switch.off()


def _with_tf32(function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with in_tf32():
            result, nodes = call_with_nodes(lambda: function(*args, **kwargs))
        switch = _TF32Switch()

        def before_node(_: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(_OffAtTheEnd(switch))
            switch.on()

        for node in nodes:
            node.register_prehook(before_node)
            node.register_hook(switch.off)
        return result

    return call


def tf32(target: Any) -> Any:
    """Allow TF32 in each call and in its backward pass, and nowhere else. It changes the answer."""
    (faster := faster_for(target)).add(Stage.SETTINGS, _with_tf32)
    return result_for(faster)
