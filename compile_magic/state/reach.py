"""Find the objects that a step can reach, and so may change."""

from __future__ import annotations

import collections
import contextlib
import functools
import queue
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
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


class Via(Enum):
    """How one object leads to another."""

    VARIABLE = auto()
    ATTRIBUTE = auto()
    ITEM = auto()
    OWN_DICT = auto()
    OTHER = auto()


Link = tuple[Via, Any, Any]
"""The way, the name or key, and the object that it leads to."""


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


def _loader_parts(loader: Any) -> Iterator[Any]:
    """What decides a loader's order and augmentation. Its data is only read, and may be huge."""
    own = vars(loader)
    inner = getattr(own.get("batch_sampler"), "sampler", None)
    for holder in (loader, own.get("sampler"), inner, own.get("dataset")):
        for item in list(getattr(holder, "__dict__", {}).values()):
            if type(item).__name__ in ("Generator", "Random", "RandomState"):
                yield item


def _others(values: Iterable[Any]) -> Iterator[Link]:
    return ((Via.OTHER, index, value) for index, value in enumerate(values))


def _function_links(function: types.FunctionType) -> Iterator[Link]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Via.VARIABLE, name, cell
    yield Via.OWN_DICT, None, vars(function)
    if is_users(function.__code__.co_filename):
        yield Via.ATTRIBUTE, "__defaults__", function.__defaults__
        yield Via.ATTRIBUTE, "__kwdefaults__", function.__kwdefaults__
        yield Via.OTHER, None, Variables(function.__globals__, _names(function.__code__))


def links(value: Any) -> Iterator[Link]:
    """The objects that one object refers to, as far as they are ours to follow."""
    if isinstance(value, Variables):
        for name in sorted(value.names & value.scope.keys()):
            item = value.scope[name]
            if isinstance(item, types.ModuleType) and is_users_module(item.__name__):
                if vars(item) is not value.scope:  # as in ``config.count += 1``
                    yield Via.OTHER, name, Variables(vars(item), value.names)
            else:
                yield Via.VARIABLE, name, item
    elif isinstance(value, types.FunctionType):
        yield from _function_links(value)
    elif isinstance(value, types.MethodType):
        yield from _others((value.__self__, value.__func__))
    elif isinstance(value, types.BuiltinMethodType):
        yield Via.OTHER, None, value.__self__
    elif isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):
            yield Via.OTHER, None, value.cell_contents
    elif isinstance(value, staticmethod | classmethod):
        yield Via.OTHER, None, value.__func__
    elif isinstance(value, property):
        yield Via.OTHER, None, value.fget
    elif isinstance(value, type):
        if is_users_class(value):
            own = vars(value).items()
            yield from ((Via.ATTRIBUTE, name, item) for name, item in own if name[:4] != "_abc")
            yield from _others(value.__bases__)
    else:
        yield from _object_links(value)


def _object_links(value: Any) -> Iterator[Link]:
    if isinstance(value, dict):
        if "__builtins__" in value:  # a whole namespace; functions name the parts they use
            return
        for key, item in list(dict.items(value)):
            if type(key) not in _ATOMS:
                yield Via.OTHER, id(key), key
            yield Via.ITEM, key, item
    elif isinstance(value, list | tuple | collections.deque):
        yield from ((Via.ITEM, index, item) for index, item in enumerate(list(value)))
    elif isinstance(value, set | frozenset):
        yield from _others(list(value))
    elif isinstance(value, functools.partial):
        yield from ((Via.ATTRIBUTE, n, getattr(value, n)) for n in ("func", "args", "keywords"))
    elif isinstance(value, torch.Tensor) and value.is_leaf:
        yield Via.ATTRIBUTE, "grad", value.grad
    elif isinstance(value, torch.utils.data.DataLoader):
        yield from _others(_loader_parts(value))
    if type(value).__module__ != "builtins" or isinstance(value, torch.nn.Module):
        yield Via.OWN_DICT, None, attributes(value)
        yield Via.OTHER, "type", type(value)
        for name in (member.__name__ for member in slots(value)):
            yield Via.ATTRIBUTE, name, getattr(value, name, None)


def key_of(value: Any) -> Any:
    """Equal for one and the same object. ``Variables`` are made anew on each visit."""
    return (id(value.scope), value.names) if isinstance(value, Variables) else id(value)


def walk(
    roots: Iterable[Link], skip: Callable[[Any], bool] | None = None
) -> Iterator[tuple[Any, Link]]:
    """Each object once, the nearest first, with the object and the link that led to it."""
    seen: dict[Any, Any] = {}
    todo: collections.deque[tuple[Any, Iterable[Link]]] = collections.deque([(None, roots)])
    while todo:
        holder, found = todo.popleft()
        for link in found:
            value = link[2]
            if type(value) in _ATOMS or isinstance(value, types.ModuleType):
                continue
            if (key := key_of(value)) in seen or (skip and skip(value)):
                continue
            seen[key] = value
            yield holder, link
            todo.append((value, links(value)))


def reachable(roots: Iterable[Any], skip: Callable[[Any], bool] | None = None) -> list[Any]:
    """Every object that the roots lead to, once each, but for those past a ``skip``."""
    return [link[2] for _, link in walk(_others(roots), skip)]
