"""Find the places where modules keep a function under a name of their own.

``from os import remove`` is one, and so are pathlib's class attributes, tempfile's defaults and
NumPy's table of openers.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from compile_magic.runtime.user_code import is_users_module
from compile_magic.state.reach import STANDS_IN_FOR

Swap = Callable[[Mapping[int, Any]], None]
"""Swaps the function held in one place, given replacements by the ids of the originals."""
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type)
_OF_LIBRARIES: dict[str, list[Swap]] = {}
_OF_TABLES: list[Swap] = []
_OFTEN_HELD = (open, os.open, os.mkdir, os.remove, os.rename, os.replace, os.rmdir, os.unlink)


def _in_table(table: dict[Any, Any], name: Any) -> Swap:
    def swap(replacements: Mapping[int, Any]) -> None:
        if id(table.get(name)) in replacements:
            table[name] = replacements[id(table[name])]

    return swap


def _in_class(kind: type, name: str) -> Swap:
    def swap(replacements: Mapping[int, Any]) -> None:
        if id(now := getattr(kind, name, None)) in replacements:
            setattr(kind, name, staticmethod(replacements[id(now)]))

    return swap


def _in_defaults(function: types.FunctionType) -> Swap:
    def swap(replacements: Mapping[int, Any]) -> None:
        defaults = function.__defaults__ or ()
        if any(id(value) in replacements for value in defaults):
            function.__defaults__ = tuple(replacements.get(id(value), value) for value in defaults)

    return swap


def _places(module: str, scope: dict[str, Any], names: Collection[str]) -> Iterator[Swap]:
    def is_wanted(value: Any) -> bool:
        return issubclass(type(value), _FUNCTIONS) and value.__name__ in names

    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    for name, value in list(scope.items()):
        if is_wanted(value):
            yield _in_table(scope, name)
        if is_standard and isinstance(value, type) and value.__module__ == module:
            for attribute, member in list(vars(value).items()):
                inner = member.__func__ if isinstance(member, staticmethod) else member
                if isinstance(inner, types.BuiltinFunctionType) and is_wanted(inner):
                    yield _in_class(value, attribute)
                elif isinstance(inner, types.FunctionType):
                    if any(map(is_wanted, inner.__defaults__ or ())):
                        yield _in_defaults(inner)


@functools.lru_cache(maxsize=1)
def _in_other_tables(modules: int) -> list[Swap]:
    """Find other dicts that hold file functions. A heap search, so cached by module count."""
    tables = (holder for holder in gc.get_referrers(*_OFTEN_HELD) if type(holder) is dict)
    return [
        _in_table(table, key)
        for table in tables
        if not table.keys() & {"__name__", "__module__", STANDS_IN_FOR}  # not a scope, nor ours
        for key, value in list(table.items())
        if any(value is function for function in _OFTEN_HELD)
    ]


def swap_everywhere(replacements: Mapping[int, Any], names: Collection[str]) -> None:
    """Replace functions under every alias. ``names`` lists all that are ever replaced.

    It must be complete, because each library is searched only once.
    """
    for name, module in list(sys.modules.items()):
        if (places := _OF_LIBRARIES.get(name)) is None:
            if not isinstance(module, types.ModuleType) or name in ("posix", "nt", "_io"):
                continue  # the import system calls those three
            scope = object.__getattribute__(module, "__dict__")  # a lazy module must not load
            places = list(_places(name, scope, names))
            is_importing = getattr(scope.get("__spec__"), "_initializing", False)
            if not (
                is_importing
                or name == "__main__"
                or ("__file__" in scope and is_users_module(name))
            ):
                _OF_LIBRARIES[name] = places
        for swap in places:
            swap(replacements)
    if id(_OFTEN_HELD[0]) in replacements:  # on the way back, the same places serve
        _OF_TABLES[:] = _in_other_tables(len(sys.modules))
    for swap in _OF_TABLES:
        swap(replacements)
