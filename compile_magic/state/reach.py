"""Find the objects that a step can reach, and so may change."""

from __future__ import annotations

import collections
import functools
import queue
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from compile_magic.runtime.user_code import is_users, is_users_class, is_users_module

_ATOMS = frozenset(
    {str, bytes, int, float, complex, bool, type(None), range, slice, torch.dtype, torch.device}
)
_PLAIN_STDLIB = frozenset({"types", "argparse", "collections", "functools"})
# Their objects stand for things outside the process, or belong to other threads.
_OFF_LIMITS = (
    "IPython",
    "_pytest",
    "compile_magic",
    "datasets",
    "ipykernel",
    "ipywidgets",
    "matplotlib",
    "mlflow",
    "pandas",
    "tensorboard",
    "tokenizers",
    "torch._",
    "torch.distributed",
    "torch.fx",
    "torch.profiler",
    "torch.utils",
    "tqdm",
    "traitlets",
    "wandb",
    "zmq",
)


@dataclass(frozen=True, eq=False)
class Variables:
    """The globals that one function names."""

    scope: dict[str, Any]
    names: frozenset[str]


def _names(code: types.CodeType) -> frozenset[str]:
    nested = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(code.co_names).union(*nested)


def attributes(value: Any) -> dict[str, Any] | None:
    """The object's own ``__dict__``, if its attributes are ours to record and put back."""
    module = type(value).__module__ or ""
    if not isinstance(value, torch.nn.Module | torch.Tensor):
        package = module.partition(".")[0]
        if package in sys.stdlib_module_names and package not in _PLAIN_STDLIB:
            return None
        if module.startswith(_OFF_LIMITS):
            return None
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    if not isinstance(found, dict):
        return None
    if any(isinstance(item, threading.Thread | queue.Queue) for item in list(found.values())):
        return None
    return found


def slots(value: Any) -> list[types.MemberDescriptorType]:
    """The descriptors of a user's ``__slots__``."""
    return [
        member
        for kind in type(value).__mro__
        if "__slots__" in vars(kind) and is_users_module(kind.__module__)
        for member in vars(kind).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    yield from function.__closure__ or ()
    yield vars(function)
    if is_users(function.__code__.co_filename):
        yield from (function.__defaults__, function.__kwdefaults__)
        yield Variables(function.__globals__, _names(function.__code__))


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Variables):
        for name in value.names & value.scope.keys():
            item = value.scope[name]
            if isinstance(item, types.ModuleType) and is_users_module(item.__name__):
                if vars(item) is not value.scope:  # as in ``config.count += 1``
                    yield Variables(vars(item), value.names)
            else:
                yield item
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, types.BuiltinMethodType):
        yield value.__self__
    elif isinstance(value, types.CellType):
        try:
            yield value.cell_contents
        except ValueError:
            return
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, type):
        if is_users_class(value):
            yield from (item for name, item in vars(value).items() if name[:4] != "_abc")
            yield from value.__bases__
    else:
        yield from _object_parts(value)


def _loader_parts(loader: Any) -> Iterator[Any]:
    """What decides a loader's order and augmentation. Its data is only read, and may be huge."""
    own = vars(loader)
    inner = getattr(own.get("batch_sampler"), "sampler", None)
    for holder in (loader, own.get("sampler"), inner, own.get("dataset")):
        for item in list(getattr(holder, "__dict__", {}).values()):
            if type(item).__name__ in ("Generator", "Random", "RandomState"):
                yield item


def _object_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        if "__builtins__" in value:  # a whole namespace; functions name the parts they use
            return
        yield from list(dict.keys(value))
        yield from list(dict.values(value))
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from list(value)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, torch.Tensor) and value.is_leaf:
        yield value.grad
    elif isinstance(value, torch.utils.data.DataLoader):
        yield from _loader_parts(value)
    if type(value).__module__ != "builtins" or isinstance(value, torch.nn.Module):
        yield attributes(value)
        yield type(value)
        yield from (getattr(value, member.__name__, None) for member in slots(value))


def reachable(roots: Iterable[Any], skip: Callable[[Any], bool] | None = None) -> list[Any]:
    """Every object that the roots lead to, once each, but for those past a ``skip``."""
    found: dict[Any, Any] = {}
    todo = list(roots)
    while todo:
        value = todo.pop()
        if type(value) in _ATOMS or isinstance(value, types.ModuleType):
            continue
        key = (id(value.scope), value.names) if isinstance(value, Variables) else id(value)
        if key in found or (skip and skip(value)):
            continue
        found[key] = value
        todo.extend(_parts(value))
    return list(found.values())
