"""Find which variables some lines set, and which of those the user's other code reads."""

from __future__ import annotations

import ast
import dis
import inspect
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from compile_magic.runtime.user_code import is_users, is_users_class

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def _stored(names: Iterable[ast.Name]) -> list[str]:
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Store)))


def declared_in(function: ast.AST) -> set[str]:
    """The names in a function's ``global`` and ``nonlocal`` statements."""
    found = (node for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal))
    return {name for statement in found for name in statement.names}


def _variables_in(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """The uses of variables, but for those that belong to a function or comprehension inside."""
    for node in nodes:
        if isinstance(node, ast.Name):
            yield node
        elif isinstance(node, _FUNCTIONS):
            inner = list(_variables_in(node.body if isinstance(node.body, list) else [node.body]))
            own = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
            own.update(set(_stored(inner)) - declared_in(node))
            yield from _variables_in([node.args])
            yield from (name for name in inner if name.id not in own)
        elif isinstance(node, _COMPREHENSIONS):
            own = set(_stored(_variables_in(loop.target for loop in node.generators)))
            yield from _variables_in([node.generators[0].iter])  # it is evaluated outside
            yield from (n for n in _variables_in(ast.iter_child_nodes(node)) if n.id not in own)
        else:
            yield from _variables_in(ast.iter_child_nodes(node))


def assigned_by(lines: Sequence[ast.stmt]) -> list[str]:
    """The variables that some lines set, in order."""
    return _stored(_variables_in(lines))


def read_by(expression: str) -> set[str]:
    """The variables that an expression reads."""
    return {name.id for name in _variables_in([ast.parse(f"({expression})")])}


def _holds(loop: ast.stmt, line: ast.stmt) -> bool:
    starts_before = (loop.lineno, loop.col_offset) < (line.lineno, line.col_offset)
    return starts_before and line.lineno <= (loop.end_lineno or 0)


def _is_repeated(line: ast.stmt, around: ast.AST) -> bool:
    """Whether a line runs again with the same variables. Any line of a cell may."""
    loops = (node for node in ast.walk(around) if isinstance(node, ast.For | ast.While))
    return isinstance(around, ast.Module) or any(_holds(loop, line) for loop in loops)


def _uses_of_loop_variables(around: ast.AST, line: ast.stmt) -> Iterator[ast.Name]:
    """Where loops use their own variables, but for the loops that hold a ``line``."""
    for loop in (node for node in ast.walk(around) if isinstance(node, ast.For)):
        if not _holds(loop, line):
            own = _stored(_variables_in([loop.target]))
            yield from (name for name in _variables_in(loop.body) if name.id in own)


def read_after(lines: Sequence[ast.stmt], around: Any, inputs: Iterable[str]) -> set[str]:
    """The variables that may be read after some lines of the function or module ``around``.

    ``inputs`` are those that the lines themselves start from, and so read when they run again.
    """
    start = lines[0].lineno, lines[0].col_offset
    end = lines[-1].end_lineno or 0, lines[-1].end_col_offset or 0
    is_repeated = _is_repeated(lines[0], around)
    updated = {node.target for node in ast.walk(around) if isinstance(node, ast.AugAssign)}
    read = set(inputs) if is_repeated else set()
    for name in set(_variables_in(around.body)) - set(_uses_of_loop_variables(around, lines[0])):
        place = name.lineno, name.col_offset
        is_later = place >= end or (is_repeated and place < start)
        if is_later and (name in updated or not isinstance(name.ctx, ast.Store)):
            read.add(name.id)
    return read if isinstance(around, ast.Module) else read | declared_in(around)


def _globals_in(code: types.CodeType, use: str) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == use)
    for inner in (own for own in code.co_consts if isinstance(own, types.CodeType)):
        yield from _globals_in(inner, use)


def _is_function(value: Any) -> bool:
    return type(value) in (types.FunctionType, staticmethod, classmethod)


def _globals_of(values: Iterable[Any], use: str) -> set[str]:
    found: set[str] = set()
    for value in values:
        if issubclass(type(value), type) and is_users_class(value):
            found |= _globals_of(filter(_is_function, vars(value).values()), use)
        elif _is_function(value):
            code = getattr(inspect.unwrap(value), "__code__", None)
            found.update(_globals_in(code, use) if code and is_users(code.co_filename) else ())
    return found


def globals_read_by(values: Iterable[Any]) -> set[str]:
    """The globals that the user's functions among some values read, and their classes' methods."""
    return _globals_of(values, "LOAD_GLOBAL")


def globals_set_by(values: Iterable[Any]) -> set[str]:
    """The globals that those assign."""
    return _globals_of(values, "STORE_GLOBAL")
