"""What the user's functions could write, read from their source. In doubt, the answer is yes."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from compile_magic.compiler.captured import Position
from compile_magic.runtime.user_code import is_users
from compile_magic.state.reach import Variables, slots
from compile_magic.state.records import OTHER_KEYS

_ADDING = ("append", "appendleft", "extend", "extendleft", "insert", "add")
_TAKING = ("pop", "popleft", "popitem", "clear")
_CHANGING = (*_ADDING, *_TAKING, "update", "setdefault", "remove", "discard", "sort", "fill")
_READING = (
    *("copy", "count", "get", "index", "items", "keys", "values", "clone", "cpu", "detach"),
    *("item", "tolist", "max", "mean", "min", "norm", "std", "sum"),
)
_CHANGING_ITS_ARGUMENT = ("heappop", "heappush", "insort", "shuffle")
_CHANGING_ANYTHING = ("delattr", "exec", "globals", "setattr", "vars")
_NEW_OBJECTS = (ast.Constant, ast.Dict, ast.DictComp, ast.List, ast.ListComp, ast.Set, ast.SetComp)
_ANY: Any = object()


@functools.lru_cache(maxsize=64)
def _nodes(source: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse(source)))


@dataclass
class _Function:
    code: types.CodeType
    scope: dict[str, Any]
    known: Mapping[str, Any]
    """Its own variables, as far as their values are known."""
    tables: Sequence[dict[Any, Any]]
    """Where an attribute or a key of an unknown object is looked for."""

    @functools.cached_property
    def nodes(self) -> list[Any]:
        """The function's syntax nodes. Raises SyntaxError where the source cannot be had."""
        source = "".join(linecache.getlines(self.code.co_filename)) or "?"
        first = self.code.co_firstlineno
        last = max(filter(None, (line for _, _, line in self.code.co_lines())), default=first)
        return [node for node in _nodes(source) if first <= getattr(node, "lineno", 0) <= last]

    def is_global(self, name: str) -> bool:
        code = self.code
        return name not in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)

    def values_of(self, node: ast.expr) -> list[Any] | None:
        """The objects that an expression may stand for; None for any at all."""
        if isinstance(node, ast.Name):
            return self._named(node.id)
        key = getattr(node, "attr", None) or getattr(getattr(node, "slice", None), "value", None)
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(key, str):
            return [table[key] for table in self.tables if dict.__contains__(table, key)]
        return [] if isinstance(node, _NEW_OBJECTS) else None

    def _named(self, name: str) -> list[Any] | None:
        if self.is_global(name):
            return [self.scope[name]] if name in self.scope else None
        stores = [
            n for n in self.nodes if getattr(n, "id", "") == name and isinstance(n.ctx, ast.Store)
        ]
        if not stores:
            return [self.known[name]] if name in self.known else None
        made = (
            n for n in self.nodes if isinstance(n, ast.Assign) and isinstance(n.value, _NEW_OBJECTS)
        )
        return [] if set(stores) <= {target for node in made for target in node.targets} else None


def _functions(objects: Sequence[Any], frames: Sequence[types.FrameType]) -> Iterator[_Function]:
    tables = [value for value in objects if isinstance(value, dict)]
    tables += [value.scope for value in objects if isinstance(value, Variables)]
    tables += [dict(vars(value)) for value in objects if isinstance(value, type)]
    running = [frame for frame in frames if is_users(frame.f_code.co_filename)]
    for frame in running:
        yield _Function(frame.f_code, frame.f_globals, dict(frame.f_locals), tables)
    for value in objects:
        if isinstance(value, types.FunctionType) and is_users(value.__code__.co_filename):
            if not any(frame.f_code is value.__code__ for frame in running):
                known = {}
                for name, cell in zip(
                    value.__code__.co_freevars, value.__closure__ or (), strict=True
                ):
                    with contextlib.suppress(ValueError):
                        known[name] = cell.cell_contents
                yield _Function(value.__code__, value.__globals__, known, tables)


@dataclass
class Writes:
    names: set[str] = field(default_factory=set)
    """The names of the attributes and global variables that are assigned."""
    items: set[tuple[int | None, Any]] = field(default_factory=set)
    """The items that are written: the id of the holder, or None for any, and the key."""
    has_closures: bool = False
    is_unknown: bool = False
    added_to: dict[int, Position] = field(default_factory=dict)
    taken_from: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, objects: Sequence[Any], frames: Sequence[types.FrameType] = ()) -> Writes:
        """What the functions among some objects, and those running in some frames, may write."""
        writes = cls()
        for function in _functions(objects, frames):
            try:
                for node in function.nodes:
                    writes._add(node, function)
            except SyntaxError:
                writes.is_unknown = True
        return writes

    def _change(self, holders: list[Any] | None, key: Any = _ANY) -> None:
        self.items |= {(None, key)} if holders is None else {(id(h), key) for h in holders}

    def _add(self, node: Any, function: _Function) -> None:
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        if is_stored and isinstance(node, ast.Name) and function.is_global(node.id):
            self.names.add(node.id)
        elif is_stored and isinstance(node, ast.Attribute):
            self.names.add(node.attr)
        elif is_stored and isinstance(node, ast.Subscript):
            key = node.slice.value if isinstance(node.slice, ast.Constant) else _ANY
            self._change(function.values_of(node.value), key if isinstance(key, str) else _ANY)
        elif isinstance(node, ast.AugAssign):  # a list or a tensor changes in place
            self._change(function.values_of(node.target) or [])
        elif isinstance(node, ast.Nonlocal):
            self.has_closures = True
        elif isinstance(node, ast.Call):
            self._add_call(node, function)

    def _add_call(self, node: ast.Call, function: _Function) -> None:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name in _CHANGING_ANYTHING:
            self.is_unknown = True
        elif name in _CHANGING_ITS_ARGUMENT and node.args:
            self._change(function.values_of(node.args[0]))
        elif isinstance(node.func, ast.Attribute) and name not in _READING:
            holders = function.values_of(node.func.value)
            if holders is not None or name in _CHANGING or name.endswith("_"):
                self._change(holders)
            for holder in holders or ():
                if name in _ADDING:
                    self.added_to.setdefault(id(holder), (function.code.co_filename, node.lineno))
                elif name in _TAKING:
                    self.taken_from.add(id(holder))

    def may_write(self, holder: Any, key: Any) -> bool:
        """Whether the code may write a holder, or for a dict or variables, its entry ``key``."""
        if self.is_unknown:
            return True
        if isinstance(holder, Variables):
            return key in self.names
        if isinstance(holder, types.CellType):
            return self.has_closures
        keys = {own for owner, own in self.items if owner in (None, id(holder))}
        if isinstance(holder, dict):
            keys |= self.names
            return (
                bool(keys - holder.keys())
                if key is OTHER_KEYS
                else not keys.isdisjoint((key, _ANY))
            )
        return _ANY in keys or (
            bool(self.names) and (isinstance(holder, type) or bool(slots(holder)))
        )
