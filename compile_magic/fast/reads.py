"""The Python state that a function reads, and whether it is still the same.

A CUDA graph replays no Python, so it is right only while that state is as it was at its capture.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import functools
import itertools
import numbers
import operator
import re
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from compile_magic.fast.code_run import CodeRun, is_trusted
from compile_magic.fast.graph_optimizers import is_served_optimizer
from compile_magic.fast.installing import is_from_fast
from compile_magic.fast.tensors import can_be_carried, is_dense_tensor

_MOST_VALUES = 200_000
_MOST_ARRAY_BYTES = 4096
_SEQUENCES = list, set, collections.deque
_RECORDS = torch.nn.Module, types.SimpleNamespace, argparse.Namespace, collections.UserDict
_CONSTANTS = numbers.Number, str, bytes, range, enum.Enum, type(None), type(Ellipsis)
_SETTINGS = torch.dtype, torch.device, torch.layout, torch.memory_format
_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_IN_A_MODULES_TABLE = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")
Slot = tuple[dict[str, Any], str]
"""A table of attributes or variables, and a name in it."""


class CannotGraph(Exception):
    """Its message says why a call cannot be a CUDA graph."""


def is_constant(value: Any) -> bool:
    return isinstance(value, (*_CONSTANTS, *_SETTINGS))


def _form_of_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


class _TensorForms:
    """The sizes, strides and dtypes of some tensors, as they are now."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._tensors, self._forms = tensors, list(map(_form_of_tensor, tensors))
        self._guards = self._new_guards()

    def _new_guards(self) -> Any:
        """Dynamo's, which are native code. They also fail once a mode such as autocast changes."""
        make = getattr(torch._C._dynamo.guards, "TensorGuards", None)
        return make and make(*self._tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def are_current(self) -> bool:
        if self._guards is not None and self._guards.check(*self._tensors):
            return True
        if is_same := list(map(_form_of_tensor, self._tensors)) == self._forms:
            self._guards = self._new_guards()
        return is_same


class Snapshot:
    """All that some code can reach from some values by the names that it has, as it is now."""

    def __init__(self, run: CodeRun, roots: Sequence[Any], to_carry: Collection[str]) -> None:
        """It leaves out the tensors at the paths ``to_carry``, which are passed as arguments."""
        self._run, self.roots, self._to_carry = run, roots, to_carry
        self.carried: list[Slot] = []
        self.slots: dict[str, tuple[dict[str, Any], Any]] = {}
        """By path, each other tensor or tuple that lies under a name, after its table."""
        self._followed: set[int] = set()
        """The ids of the parameter groups whose learning rate may change."""
        self._attributes: list[tuple[Any, str]] = []
        self._items: list[tuple[Any, str]] = []
        self._containers: list[Any] = []
        self._tables: list[Any] = []
        self._arrays: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.values: dict[str, Any] = {}
        """By its path, what stands for each value. Equal snapshots have equal ones."""
        self._seen: dict[int, tuple[str, Any]] = {}
        self._waiting = collections.deque((f"<{type(root).__name__}>", root) for root in roots)
        for scope, names in run.scopes.values():
            prefix = "" if scope.get("__name__") == "__main__" else f"{scope.get('__name__')}."
            self._add_items(prefix, scope, sorted(names & scope.keys()))
        while self._waiting:
            path, value = self._waiting.popleft()
            while path in self.values:
                path += "'"
            self.values[path] = self._visited(path, value)
        self.weights = [t for t in self.tensors if self._may_take_gradient(t) and t.is_leaf]
        self._empty = [own for own in self._containers if not own]
        self._sized = [*filter(None, self._containers), *self._tables]
        self._views = [
            view
            for own in filter(None, self._containers)
            for view in ((own.keys(), own.values()) if isinstance(own, dict) else (own,))
        ]
        self._objects, self._marks = self._present_objects(), self._present_marks()
        self._forms = _TensorForms(self.tensors)

    def _may_take_gradient(self, tensor: torch.Tensor) -> bool:
        is_weight = type(tensor) is torch.nn.Parameter and tensor.is_floating_point()
        return tensor.requires_grad or (is_weight and self._run.may_thaw_weights)

    def _carries(self, path: str, table: Any, name: Any, value: Any) -> bool:
        """Note a slot. Says whether its value is carried, and so is no part of the state."""
        if type(value) in (torch.Tensor, tuple) and isinstance(table, dict):
            if path in self._to_carry and can_be_carried(value):
                self.carried.append((table, name))
                self.values[f"{path} is carried"] = len(self.carried)
                return True
            self.slots[path] = table, value
        return False

    def _add_items(self, prefix: str, table: Any, names: Iterable[str]) -> None:
        self._tables.append(table)
        for name in names:
            if not self._carries(path := f"{prefix}{name}", table, name, table[name]):
                self._items.append((table, name))
                self._waiting.append((path, table[name]))

    def _add_attribute(self, path: str, owner: Any, name: str) -> None:
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            self._waiting.append((path, getattr(owner, name)))
            self._attributes.append((owner, name))

    def _add_named(self, path: str, owner: Any, *, is_whole: bool = False) -> None:
        table = getattr(owner, "__dict__", {})
        names = (name for name in table if is_whole or self._run.may_read(owner, name))
        self._add_items(f"{path}.", table, [name for name in names if name != "__getstate__"])

    def _visited(self, path: str, value: Any) -> Any:
        """Queue what the value leads to, and give what stands for it."""
        if is_constant(value):
            return type(value), value
        if id(value) in self._seen and not isinstance(value, tuple):
            return self._seen[id(value)][0]
        self._seen[id(value)] = path, value
        if isinstance(value, torch.Tensor):
            return self._of_tensor(path, value)
        if isinstance(value, (tuple, frozenset, dict, *_SEQUENCES)):
            return self._of_container(path, value)
        if callable(value) and (found := self._of_function(path, value)):
            return found
        return self._of_object(path, value)

    def _of_tensor(self, path: str, tensor: torch.Tensor) -> Any:
        self._add_named(path, tensor, is_whole=not is_dense_tensor(tensor))
        if not is_dense_tensor(tensor):
            return id(tensor)
        self.tensors.append(tensor)
        for name in _HOOKS if self._may_take_gradient(tensor) else ():
            self._add_attribute(f"{path}.{name}", tensor, name)
        return id(tensor), tensor.data_ptr(), *_form_of_tensor(tensor)

    def _of_container(self, path: str, value: Any) -> Any:
        if len(self.values) + len(self._waiting) + len(value) > _MOST_VALUES:
            raise CannotGraph(f"`{path}` holds too many values to compare at every call")
        if id(value) in self._followed:
            self._add_items(f"{path}.", value, [name for name in value if name != "lr"])
            return id(value)
        if isinstance(value, dict):
            return self._of_dict(path, value)
        self._containers += [value] if isinstance(value, _SEQUENCES) else []
        self._waiting += ((f"{path}[{index}]", item) for index, item in enumerate(value))
        return type(value), len(value)

    def _of_dict(self, path: str, table: dict[Any, Any]) -> Any:
        kept = []
        for index, (key, item) in enumerate(table.items()):
            label = repr(key) if is_constant(key) else f"<{index}>"
            self._waiting += [] if is_constant(key) else [(f"{path}.key{label}", key)]
            if not self._carries(f"{path}[{label}]", table, key, item):
                self._waiting.append((f"{path}[{label}]", item))
                kept.append((table, key))
        if len(kept) == len(table):
            self._containers.append(table)
        else:
            self._tables.append(table)
            self._items += kept
        return type(table), len(table), *filter(is_constant, table)

    def _of_function(self, path: str, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            owner = "self" if path.startswith("<") else f"{path}.__self__"
            self._waiting += [(owner, value.__self__), (path, value.__func__)]
        elif isinstance(value, functools.partial):
            self._waiting.append((path, (value.func, value.args, value.keywords)))
        elif is_from_fast(value):
            self._add_items(f"{path}.", vars(value), vars(value).keys() & {"original"})
            self._items += [(vars(value), name) for name in vars(value).keys() & {"call"}]
            return id(vars(value).get("call"))
        elif not isinstance(value, types.FunctionType):
            return None
        elif id(value.__code__) in self._run.codes:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            for name, cell in cells:
                self._add_attribute(name, cell, "cell_contents")
            for name in ("__defaults__", "__kwdefaults__"):
                self._add_attribute(f"{path}.{name}", value, name)
            self._add_named(path, value)
        return type(value), id(getattr(value, "__code__", None))

    def _of_object(self, path: str, value: Any) -> Any:
        kind = type(value)
        source = type(value.__self__) if hasattr(kind, "__self__") else kind
        if isinstance(value, Iterator) or "random" in source.__module__.lstrip("_").split("."):
            raise CannotGraph(f"it may take values from `{path}`, which a graph would not")
        if (kind.__module__, kind.__name__) == ("numpy", "ndarray"):
            if value.nbytes > _MOST_ARRAY_BYTES:
                raise CannotGraph(f"the array `{path}` is too large to compare at every call")
            self._arrays.append(value)
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, types.ModuleType | type):
            if not is_trusted(value.__module__ if isinstance(value, type) else value.__name__):
                self._add_named(value.__name__, value)
            if isinstance(value, type):
                self._waiting += [(base.__name__, base) for base in value.__bases__]
            return id(value)
        is_torchs = kind.__module__.startswith("torch.") and "._" not in kind.__module__
        if is_trusted(kind.__module__) and not (is_torchs or isinstance(value, _RECORDS)):
            return id(value)
        if is_served_optimizer(value) and not self._run.reads_rates:
            self._followed.update(map(id, value.param_groups))
        self._waiting.append((kind.__name__, kind))
        self._add_named(path, value, is_whole=kind in self._run.whole_kinds)
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    self._add_attribute(f"{path}.{name}", value, name)
        return kind if hasattr(value, "__dict__") else id(value)

    def _present_objects(self) -> list[Any]:
        return [
            *itertools.starmap(operator.getitem, self._items),
            *itertools.starmap(getattr, self._attributes),
            *itertools.chain.from_iterable(self._views),
        ]

    def _present_marks(self) -> list[Any]:
        return [
            any(self._empty),
            *map(len, self._sized),
            *map(torch.Tensor.data_ptr, self.tensors),
            *(array.tobytes() for array in self._arrays),
        ]

    def is_current(self) -> bool:
        """A quick test. After False, a new snapshot may still have equal ``values``."""
        if self._present_marks() != self._marks or not self._forms.are_current():
            return False
        if self.carried and not all(can_be_carried(own.get(name)) for own, name in self.carried):
            return False
        try:
            return all(map(operator.is_, self._present_objects(), self._objects))
        except (KeyError, AttributeError, ValueError):  # it was deleted
            return False

    def first_difference(self, other: Snapshot) -> str | None:
        """A value that is not the same in both, by its path as a user would write it."""
        paths = itertools.chain(self.values, other.values)
        path = next((p for p in paths if self.values.get(p) != other.values.get(p)), None)
        return path and _IN_A_MODULES_TABLE.sub(r".\1", path)

    @contextlib.contextmanager
    def put_back_after_an_error(self) -> Iterator[None]:
        """For a block that starts while this is current."""
        contents = [own.copy() if isinstance(own, dict) else list(own) for own in self._containers]
        try:
            yield
        except BaseException:
            for (table, name), value in zip(self._items, self._objects, strict=False):
                if isinstance(table, dict) and table.get(name) is not value:
                    table[name] = value
            for own, before in zip(self._containers, contents, strict=True):
                now, then = (c.values() if isinstance(c, dict) else c for c in (own, before))
                if len(now) != len(then) or not all(map(operator.is_, now, then)):
                    own.clear()
                    (own.update if isinstance(own, dict | set) else own.extend)(before)
            raise
