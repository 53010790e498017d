"""Find the places where modules keep a function under a name of their own.

``from os import remove`` is one, and so are pathlib's class attributes and tempfile's defaults.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from compile_magic.runtime.user_code import is_users_module

Swap = Callable[[Mapping[int, Any]], None]
"""Given replacements by the ids of functions, it makes the one that applies to its place."""
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type)
_OF_LIBRARIES: dict[str, list[Swap]] = {}


def _in_table(table: dict[str, Any], name: str) -> Swap:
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


def swap_everywhere(replacements: Mapping[int, Any], names: Collection[str]) -> None:
    """``names`` has those of all functions that are ever replaced: a library is searched once."""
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
