"""Find the objects that a step can reach, and so may change."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import gc
import itertools
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from compile_magic.compiler import hooks
from compile_magic.fast.installing import is_from_fast
from compile_magic.runtime.user_code import home_of, is_users, is_users_class, is_users_module

_ATOMS = frozenset(
    {str, bytes, int, float, complex, bool, type(None), range, slice, torch.dtype, torch.device}
)
_MANY = 1000
STANDS_IN_FOR = "_compile_magic_original"
"""The attribute that marks one of the barrier's stand-ins, and holds the real function."""
_PLAIN_STDLIB = frozenset(
    {"argparse", "collections", "configparser", "dbm", "functools", "sched", "types"}
)
_CACHE = type(functools.cache(print))
WEAK_DICTS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
OUTSIDE = (
    *("datasets", "ipywidgets", "matplotlib", "mlflow", "pandas", "tensorboard", "torch.utils"),
    *("tqdm", "wandb"),
)
"""Packages whose objects stand for things that cannot be put back."""
_MACHINERY = (
    *("IPython", "_pytest", "compile_magic", "ipykernel", "tokenizers", "traitlets", "zmq"),
    *("torch.distributed", "torch.fx", "torch.profiler"),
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


def names_in(code: types.CodeType) -> frozenset[str]:
    nested = (names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(code.co_names).union(*nested)


def is_in(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == name or module.startswith(name + ".") for name in packages)


def is_machinery(module: str) -> bool:
    """Whether a module runs the notebook, the tests or torch itself."""
    return module.startswith("torch._") or is_in(module, _MACHINERY)


@functools.lru_cache(maxsize=4096)
def _is_closed(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return package not in _PLAIN_STDLIB
    if module == "compile_magic.state.stand_ins" or is_users_module(module):
        return False
    return is_machinery(module) or is_in(module, OUTSIDE)


def attributes(value: Any) -> dict[str, Any] | None:
    """The object's own ``__dict__``, if its attributes are ours to record and put back."""
    if type(value) is threading.local:
        return vars(value)
    is_open = isinstance(value, torch.nn.Module | torch.Tensor) or is_users_class(type(value))
    if is_from_fast(value) or (not is_open and _is_closed(home_of(type(value)))):
        return None
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    if not isinstance(found, dict):
        return None
    # Nothing shows what a library's own thread writes.
    is_threaded = (
        isinstance(item, threading.Thread | queue.Queue) for item in list(found.values())
    )
    is_plain = home_of(type(value)).partition(".")[0] in _PLAIN_STDLIB
    return found if is_open or is_plain or not any(is_threaded) else None


def slots(value: Any) -> list[types.MemberDescriptorType]:
    """The descriptors of a user's ``__slots__``."""
    return [
        member
        for kind in type(value).__mro__
        if "__slots__" in vars(kind) and is_users_class(kind)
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


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def values_of(variable: contextvars.ContextVar[Any]) -> list[Any]:
    """A list of a context variable's value or default; empty if it has neither."""
    try:
        return [variable.get()]
    except LookupError:
        return []


def is_users_cache(value: Any) -> bool:
    """Whether it is a function of the user's under ``functools.cache`` or ``lru_cache``."""
    return isinstance(value, _CACHE) and is_users_module(str(getattr(value, "__module__", "")))


def unbounded_table(cache: Any) -> dict[Any, Any] | None:
    """An unbounded cache's dict of results; None if bounded, as its C list cannot be restored."""
    tables = (item for item in gc.get_referents(cache) if type(item) is dict)
    own = (table for table in tables if table is not vars(cache))
    return next(own, None) if cache.cache_info().maxsize is None else None


def _others(values: Iterable[Any]) -> Iterator[Link]:
    return ((Via.OTHER, index, value) for index, value in enumerate(values))


def _function_links(function: types.FunctionType) -> Iterator[Link]:
    if STANDS_IN_FOR in vars(function):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Via.VARIABLE, name, cell
    yield Via.OWN_DICT, None, vars(function)
    if is_users(function.__code__.co_filename):
        yield Via.ATTRIBUTE, "__defaults__", function.__defaults__
        yield Via.ATTRIBUTE, "__kwdefaults__", function.__kwdefaults__
        yield Via.OTHER, None, Variables(function.__globals__, names_in(function.__code__))


def _variable_links(variables: Variables) -> Iterator[Link]:
    for name in sorted(variables.names):
        item = variables.scope.get(name, sys.modules.get(name))  # a function may import it itself
        if not isinstance(item, types.ModuleType):
            if name in variables.scope:
                yield Via.VARIABLE, name, item
        elif is_users_module(item.__name__) and vars(item) is not variables.scope:
            yield Via.OTHER, name, Variables(vars(item), variables.names)  # ``config.count += 1``


def are_atoms(values: Iterable[Any]) -> bool:
    return _ATOMS.issuperset(map(type, values))


def links(value: Any) -> Iterator[Link]:
    """The objects that one object refers to, as far as they are ours to follow."""
    if isinstance(value, Variables):
        yield from _variable_links(value)
    elif isinstance(value, types.ModuleType):
        if value.__name__ != "__main__" and is_users_module(value.__name__):
            names = frozenset(name for name in vars(value) if not name.startswith("__"))
            yield Via.OWN_DICT, None, Variables(vars(value), names)
    elif is_from_fast(value):  # its own state is what it has compiled and copied
        yield Via.OTHER, None, getattr(value, "original", None)
    elif isinstance(value, types.FunctionType):
        yield from _function_links(value)
    elif isinstance(value, types.MethodType):
        yield from _others((value.__self__, value.__func__))
    elif isinstance(value, types.BuiltinMethodType):
        yield Via.OTHER, None, value.__self__
    elif type(value) is weakref.ref:  # as a scheduler's wrapper of ``step`` holds the optimizer
        yield Via.OTHER, None, value()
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
        is_flat = (
            len(value) > _MANY and are_atoms(dict.values(value)) and are_atoms(dict.keys(value))
        )
        for key, item in () if is_flat else list(dict.items(value)):
            if type(key) not in _ATOMS:
                yield Via.OTHER, id(key), key
            yield Via.ITEM, key, item
    elif isinstance(value, list | tuple | collections.deque):
        items = list(value)
        if len(items) <= _MANY or not are_atoms(items):
            yield from ((Via.ITEM, index, item) for index, item in enumerate(items))
    elif isinstance(value, WEAK_DICTS):
        yield from ((Via.ITEM, key, item) for key, item in list(value.items()))
    elif isinstance(value, set | frozenset | weakref.WeakSet):
        yield from _others(list(value))
    elif isinstance(value, contextvars.ContextVar):
        yield from _others(values_of(value))
    elif is_users_cache(value):
        yield Via.ATTRIBUTE, "cache", unbounded_table(value)
    elif is_array(value) and value.dtype.hasobject:
        yield from ((Via.ITEM, index, item) for index, item in enumerate(value.flat))
    elif isinstance(value, types.MappingProxyType) or home_of(type(value)) == "_csv":
        yield from _others(gc.get_referents(value))  # its dict, or its file
    elif isinstance(value, functools.partial):
        yield from ((Via.ATTRIBUTE, n, getattr(value, n)) for n in ("func", "args", "keywords"))
    elif isinstance(value, torch.Tensor):
        yield Via.ATTRIBUTE, "grad", value.grad if value.is_leaf else None
        yield from _others(hooks.of_tensor(value))
    elif isinstance(value, torch.utils.data.DataLoader):
        yield from _others(_loader_parts(value))
    if home_of(type(value)) != "builtins" or isinstance(value, torch.nn.Module):
        yield Via.OWN_DICT, None, attributes(value)
        yield Via.OTHER, "type", type(value)
        for name in (member.__name__ for member in slots(value)):
            yield Via.ATTRIBUTE, name, getattr(value, name, None)


def key_of(value: Any) -> Any:
    """A key for an object's identity, also for ``Variables``, which each visit makes anew."""
    return (id(value.scope), value.names) if isinstance(value, Variables) else id(value)


def walk(
    roots: Iterable[Link], skip: Callable[[Any], bool] | None = None, most_links: int | None = None
) -> Iterator[tuple[Any, Link]]:
    """Each object once, the nearest first, with the object and the link that led to it."""
    seen: dict[Any, Any] = {}
    todo: collections.deque[tuple[Any, Iterable[Link]]] = collections.deque([(None, roots)])
    while todo:
        holder, found = todo.popleft()
        for link in found:
            value = link[2]
            if type(value) in _ATOMS or type(value) in weakref.ProxyTypes:
                continue
            if (key := key_of(value)) in seen or (skip and skip(value)):
                continue
            seen[key] = value
            yield holder, link
            todo.append((value, itertools.islice(links(value), most_links)))


def reachable(roots: Iterable[Any], skip: Callable[[Any], bool] | None = None) -> list[Any]:
    """Every object that the roots lead to, once each, but for those past a ``skip``."""
    return [link[2] for _, link in walk(_others(roots), skip)]


def assign(holder: Any, via: Via, key: Any, value: Any) -> bool:
    """Make a link lead to another object. Says whether it could."""
    if isinstance(holder, Variables):
        holder.scope[key] = value
    elif isinstance(holder, types.CellType):
        holder.cell_contents = value
    elif via is Via.ITEM and isinstance(holder, dict):
        dict.__setitem__(holder, key, value)
    elif via is Via.ITEM and isinstance(holder, list | collections.deque):
        holder[key] = value
    elif via is Via.ATTRIBUTE and isinstance(holder, type):
        setattr(holder, key, value)
    elif via is Via.ATTRIBUTE and slots(holder):
        object.__setattr__(holder, key, value)
    else:
        return False
    return True


def assign_back(holder: Any, via: Via, key: Any, stand_in: Any, value: Any) -> None:
    """Undo ``assign``, unless something else has taken the stand-in's place since."""
    if any(link[:2] == (via, key) and link[2] is stand_in for link in links(holder)):
        assign(holder, via, key, value)
