"""A call's arguments, as a CUDA graph takes them."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from compile_magic.fast.code_run import CodeRun
from compile_magic.fast.installing import Function
from compile_magic.fast.reads import is_constant
from compile_magic.fast.tensors import is_dense_tensor

Fields = dict[tuple[bool, Any], Any]
"""A batch's values. Each key says whether it is an attribute, and gives its name or place."""


def _items_of(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, tuple | list) else ()


def _is_data(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return all(_is_data(item) for _, item in _items_of(value))
    return is_constant(value) or (type(value) is torch.Tensor and is_dense_tensor(value))


class Passing:
    """What earlier calls have shown about a function's arguments: which are data, and which state.

    Data is copied into a graph. State is used where it lies, so another object needs another graph.
    """

    def __init__(self, run: CodeRun) -> None:
        self._run = run
        self._batch_kinds: set[type] = set()
        self._leaves: Any = WeakIdKeyDictionary()

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Whether one that requires a gradient is kept between calls, as a parameter is."""
        if not (tensor.is_leaf and torch.is_grad_enabled()):
            return False
        has_hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks
        return tensor.grad is not None or bool(has_hooks) or tensor in self._leaves

    def note_leaves(self, tensors: Iterable[torch.Tensor]) -> None:
        """Those that require a gradient are weights, if they are passed again."""
        self._leaves.update((tensor, True) for tensor in tensors if tensor.requires_grad)

    def fields_of(self, value: Any) -> Fields | None:
        """Those that the function may read, if it is a batch: one of many, with only data in it."""
        if type(value) not in self._batch_kinds or not _can_be_remade(value):
            return None
        is_whole = type(value) in self._run.whole_kinds
        attributes = getattr(value, "__dict__", {}).items()
        fields: Fields = {(True, n): v for n, v in attributes if is_whole or n in self._run.names}
        fields |= {(False, key): item for key, item in _items_of(value)}
        return fields if _is_data(fields) else None

    def learns_from(self, old: Sequence[Any], new: Sequence[Any]) -> bool:
        """Compare two calls' objects. Says whether they show a new kind of batch."""
        known = len(self._batch_kinds)
        for before, now in zip(old, new, strict=False):
            if now is not before and type(now) is type(before) and _can_be_remade(now):
                self._batch_kinds.add(type(now))
        return len(self._batch_kinds) > known


def _can_be_remade(value: Any) -> bool:
    """Whether an object with the same items and attributes would do just as well."""
    if isinstance(value, tuple):
        return hasattr(value, "_fields") and not getattr(value, "__dict__", None)
    is_plain = type(value).__new__ in (object.__new__, dict.__new__, types.SimpleNamespace.__new__)
    return is_plain and not (callable(value) or hasattr(type(value), "__del__"))


def _with_fields(batch: Any, fields: Fields) -> Any:
    if isinstance(batch, tuple):
        return tuple.__new__(type(batch), fields.values())
    if isinstance(batch, dict):
        made = copy.copy(batch)
    else:  # copy would leave out what the class does not pickle
        kind: Any = type(batch)
        vars(made := kind.__new__(kind)).update(vars(batch))
    for (is_attribute, key), value in fields.items():
        (vars(made) if is_attribute else made)[key] = value
    return made


class Arguments:
    """Taken apart into tensors to copy in, objects to guard, and the form of it all."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], passing: Passing) -> None:
        self._given, self._passing = (args, kwargs), passing
        self.tensors: list[torch.Tensor] = []
        self.objects: list[Any] = []
        self._batches: dict[int, Fields] = {}
        self.form = *kwargs, *map(self._form_of, (*args, *kwargs.values()))

    def _form_of(self, value: Any) -> Any:
        if type(value) is torch.Tensor and is_dense_tensor(value):
            if not (value.requires_grad and self._passing.is_weight(value)):
                self.tensors.append(value)
                role = value.requires_grad and (value.is_leaf,)
                return value.shape, value.stride(), value.dtype, value.device, role
        if type(value) in (tuple, list):
            return type(value), *map(self._form_of, value)
        if type(value) is dict:
            return dict, *value, *map(self._form_of, value.values())
        if is_constant(value):
            return type(value), value
        if form := self._form_of_batch(value):
            return form
        is_method = isinstance(value, types.MethodType)  # which is a new object at each call
        self.objects += (value.__self__, value.__func__) if is_method else (value,)
        return is_method

    def _form_of_batch(self, value: Any) -> Any:
        if not (fields := self._passing.fields_of(value)):
            return None
        self._batches[id(value)] = fields
        self.objects.append(type(value))  # for its methods and its own attributes
        return type(value), *fields, *map(self._form_of, fields.values())

    def passed_to(self, function: Function, tensors: Sequence[Any] | None = None) -> Any:
        if tensors is None:
            return function(*self._given[0], **self._given[1])
        args, kwargs = self._with(iter(tensors), set(map(id, self.tensors)), self._given)
        return function(*args, **kwargs)

    def _with(self, tensors: Iterator[torch.Tensor], data: set[int], value: Any) -> Any:
        if id(value) in data:
            return next(tensors)
        if type(value) in (tuple, list):
            return type(value)(self._with(tensors, data, item) for item in value)
        if type(value) is dict:
            return {key: self._with(tensors, data, item) for key, item in value.items()}
        if id(value) in self._batches:
            return _with_fields(value, self._with(tensors, data, self._batches[id(value)]))
        return value

    def contents(self) -> list[Any]:
        """What a call may not change: all but the tensors' values and their need of gradients."""
        return list(self._contents_of(self._given))

    def _contents_of(self, value: Any) -> Iterator[Any]:
        if is_dense_tensor(value):
            yield id(value), value.data_ptr(), value.shape, value.stride(), value.is_leaf
        elif type(value) in (tuple, list, dict) or id(value) in self._batches:
            attributes = getattr(value, "__dict__", {}).items()
            yield [(name, id(item)) for name, item in attributes]
            read = (own for own in attributes if (True, own[0]) in self._batches[id(value)])
            for key, item in (*_items_of(value), *read):
                yield key
                yield from self._contents_of(item)
        else:
            yield repr(value) if is_constant(value) else id(value)
