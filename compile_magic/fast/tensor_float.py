"""TF32: float32 matrix products on a GPU's tensor cores, with 10 bits of mantissa."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from compile_magic.fast.backward import with_switch
from compile_magic.fast.installing import Stage, faster_for, result_for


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


@contextlib.contextmanager
def in_tf32() -> Iterator[None]:
    """Allow TF32 for the length of a ``with`` block. This changes the answer."""
    switch = _TF32Switch()
    try:
        switch.on()
        yield
    finally:
        switch.off()


def tf32(target: Any) -> Any:
    """Allow TF32 in each call and in its backward pass, and nowhere else. It changes the answer."""
    (faster := faster_for(target)).add(Stage.SETTINGS, functools.partial(with_switch, _TF32Switch))
    return result_for(faster)
