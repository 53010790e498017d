"""Variables that a step sets and its functions read as globals, such as a loop's batch.

A repeat is a function, whose variables are its own. So it hands these on whenever it sets them.
"""

from __future__ import annotations

import ast
import copy
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from compile_magic.cell.instrument import SIMPLE, names_written
from compile_magic.state.reach import reachable
from compile_magic.step.cutting import placed_at
from compile_magic.step.scopes import assigned_by, globals_read_by

SHARE = "__share__"
"""The name by which a repeat calls ``SharedGlobals.set``."""


@dataclass(frozen=True)
class SharedGlobals:
    readers: Mapping[str, types.FunctionType]
    """For each, a function that reads it. In a worker, only that leads to the right globals."""

    @classmethod
    def among(cls, assigned: set[str], roots: Iterable[Any]) -> SharedGlobals:
        """``roots`` are what the step reads. Only globals that those lead to are put back."""
        functions = (own for own in reachable(roots if assigned else ()) if _is_of_the_cell(own))
        return cls({name: own for own in functions for name in assigned & globals_read_by([own])})

    def set(self, name: str, value: Any) -> None:
        self.readers[name].__globals__[name] = value

    def handed_on_in(self, body: list[ast.stmt]) -> list[ast.stmt]:
        """The statements, with a call of ``set`` after each assignment."""
        if not self.readers:
            return body
        _HandingOn(self).visit(module := ast.Module(copy.deepcopy(body), []))
        return module.body


def _is_of_the_cell(value: Any) -> bool:
    return type(value) is types.FunctionType and value.__globals__.get("__name__") == "__main__"


class _HandingOn(ast.NodeTransformer):
    def __init__(self, shared: SharedGlobals) -> None:
        self._shared = shared

    def generic_visit(self, node: Any) -> Any:
        if isinstance(node, ast.expr):
            return node
        super().generic_visit(node)
        if not isinstance(node, (*SIMPLE, ast.For, ast.With)):
            return node
        written = names_written(node) & self._shared.readers.keys()
        names = [name for name in assigned_by([node]) if name in written]  # no comprehension's
        calls = [placed_at(node, f"{SHARE}({name!r}, {name})") for name in names]
        if isinstance(node, ast.For | ast.With):
            node.body[:0] = calls
            return node
        return [node, *calls]
