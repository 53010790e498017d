"""A call's arguments, as a CUDA graph takes them."""

from __future__ import annotations

import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from compile_magic.fast.installing import Function
from compile_magic.fast.reads import is_constant
from compile_magic.fast.tensors import is_dense_tensor


class Arguments:
    """Taken apart into tensors to copy in, objects to guard, and the form of it all."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given = args, kwargs
        self.tensors: list[torch.Tensor] = []
        self.objects: list[Any] = []
        self.form = *kwargs, *map(self._form_of, (*args, *kwargs.values()))

    def _form_of(self, value: Any) -> Any:
        if type(value) is torch.Tensor and is_dense_tensor(value):
            self.tensors.append(value)
            return value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        if type(value) in (tuple, list):
            return type(value), *map(self._form_of, value)
        if type(value) is dict:
            return dict, *value, *map(self._form_of, value.values())
        if is_constant(value):
            return type(value), value
        is_method = isinstance(value, types.MethodType)  # which is a new object at each call
        self.objects += (value.__self__, value.__func__) if is_method else (value,)
        return is_method

    def _with(self, tensors: Iterator[torch.Tensor], value: Any) -> Any:
        if type(value) is torch.Tensor and is_dense_tensor(value):
            return next(tensors)
        if type(value) in (tuple, list):
            return type(value)(self._with(tensors, item) for item in value)
        if type(value) is dict:
            return {key: self._with(tensors, item) for key, item in value.items()}
        return value

    def passed_to(self, function: Function, tensors: Sequence[Any] | None = None) -> Any:
        args, kwargs = self._given if tensors is None else self._with(iter(tensors), self._given)
        return function(*args, **kwargs)

    def were_changed(self) -> bool:
        now = Arguments(*self._given)
        return now.form != self.form or not all(map(operator.is_, now.tensors, self.tensors))
