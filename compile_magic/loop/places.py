"""Where a running frame is in its source: in which function, and inside which loops."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from compile_magic.runtime.user_code import OUR_FOLDER, is_users

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLUMBING = (OUR_FOLDER, torch.__path__[0] + "/", torch.__path__[0] + "\\", "<frozen ")


def statements_in(body: list[Any]) -> Iterator[ast.stmt]:
    """Every statement of a block in order, less those inside the definitions that it holds."""
    for node in body:
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, _DEFINITIONS):
            for name in ("body", "handlers", "cases", "orelse", "finalbody"):
                yield from statements_in(getattr(node, name, []))


def spans(first: Any, last: Any = None) -> range:
    """The lines from one node's start to the end of another, or of the same."""
    return range(first.lineno, (last or first).end_lineno + 1)


@dataclass(frozen=True, eq=False)
class Scope:
    """A function or the top of a module, with the text of its file."""

    filename: str
    text: str
    module: ast.Module
    node: Any

    @property
    def is_function(self) -> bool:
        return self.node is not self.module

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        return list(statements_in(self.node.body))

    @functools.cached_property
    def starts(self) -> dict[int, int]:
        """For each line, the first line of the innermost statement that holds it."""
        return {line: node.lineno for node in self.statements for line in spans(node)}

    @functools.cached_property
    def may_be_read(self) -> bool:
        """Before Python 3.13, a look at its variables would add to a ``locals()`` that it keeps."""
        kept = (node.value for node in self.statements if isinstance(node, ast.Assign))
        keeps = any(ast.unparse(value) in ("locals()", "vars()") for value in kept)
        return sys.version_info >= (3, 13) or not (keeps and self.is_function)

    def statement_at(self, line: int) -> ast.stmt:
        return next(node for node in reversed(self.statements) if line in spans(node))

    def loops_around(self, line: int) -> list[Loop]:
        """The innermost comes first."""
        loops = (node for node in self.statements if isinstance(node, ast.For | ast.While))
        return [Loop(self, n) for n in loops if line in spans(n.body[0], n.body[-1])][::-1]


@dataclass(frozen=True)
class Loop:
    scope: Scope
    node: ast.For | ast.While

    @functools.cached_property
    def lines(self) -> range:
        return spans(self.node, self.node.body[-1])

    @property
    def position(self) -> tuple[str, int]:
        return self.scope.filename, self.node.lineno

    @property
    def is_users(self) -> bool:
        return is_users(self.scope.filename)


@dataclass(frozen=True)
class Place:
    """A statement that is running."""

    scope: Scope
    line: int
    loops: list[Loop]


Stack = list[tuple[FrameType, Place]]
"""The program's own running frames, the innermost first."""


class Places:
    """Reads each file once. ``top`` says which frame is the program's first."""

    def __init__(self, filename: str, text: str, namespace: dict[str, Any]) -> None:
        self._filename, self._namespace = filename, namespace
        self._texts = {filename: text}
        self._modules: dict[str, ast.Module | None] = {}
        self._scopes: dict[tuple[str, int], Scope | None] = {}
        self._found: dict[tuple[int, int], tuple[CodeType, Place | None]] = {}

    def _module(self, filename: str) -> ast.Module | None:
        if filename not in self._modules:
            text = self._texts.setdefault(filename, "".join(linecache.getlines(filename)))
            try:
                self._modules[filename] = ast.parse(text)
            except (SyntaxError, ValueError):  # the file has changed since it was imported
                self._modules[filename] = None
        return self._modules[filename]

    def _scope(self, code: CodeType) -> Scope | None:
        filename = code.co_filename
        key = filename, 0 if code.co_name == "<module>" else code.co_firstlineno
        if key not in self._scopes and (module := self._module(filename)) is not None:
            functions = (
                node
                for node in ast.walk(module)
                if isinstance(node, ast.FunctionDef) and node.name == code.co_name
                if code.co_firstlineno in (node.lineno, *(d.lineno for d in node.decorator_list))
            )
            node = next(functions, None) if key[1] else module
            text = self._texts[filename]
            self._scopes[key] = None if node is None else Scope(filename, text, module, node)
        return self._scopes.get(key)

    def _place(self, frame: FrameType) -> Place | None:
        code, line = frame.f_code, frame.f_lineno
        filename, name = code.co_filename, code.co_name
        is_standard = (
            filename.startswith(sysconfig.get_path("stdlib")) and "-packages" not in filename
        )
        if is_standard or filename.startswith(_PLUMBING) or code.co_flags & _SUSPENDS:
            return None
        scope = self._scope(code) if name == "<module>" or name.isidentifier() else None
        if scope is None or line not in scope.starts or not scope.may_be_read:
            return None
        return Place(scope, scope.starts[line], scope.loops_around(line))

    def is_top(self, frame: FrameType) -> bool:
        code = frame.f_code
        is_named_so = code.co_name == "<module>" and code.co_filename == self._filename
        return is_named_so and frame.f_globals is self._namespace

    def stack(self, *, with_libraries: bool) -> Stack:
        found: Stack = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if with_libraries or is_users(code.co_filename):
                if (key := (id(code), frame.f_lasti)) not in self._found:
                    self._found[key] = code, self._place(frame)
                if (place := self._found[key][1]) is not None:
                    found.append((frame, place))
            if self.is_top(frame):
                break
            frame = frame.f_back
        return found
